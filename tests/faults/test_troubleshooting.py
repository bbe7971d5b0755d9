"""Each diagnosis in the source has its entry in the troubleshooting pages."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[2]


def first_lines():
    """The longest fixed part of each `error` that is written where a diagnosis is made."""
    trees = [ast.parse(path.read_text()) for path in (ROOT / "services").rglob("*.py")]
    for tree in trees:
        functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef) and node.args.args]
        makers = {"Diagnosis", "checkpoint_fault", "refusal"} - {each.name for each in functions}
        makers |= {each.name for each in functions if ast.unparse(each.args.args[0]) == "error: str"}
        for call in ast.walk(tree):
            if isinstance(call, ast.Call) and ast.unparse(call.func) in makers and call.args:
                parts = call.args[0].values if isinstance(call.args[0], ast.JoinedStr) else call.args[:1]
                if texts := [part.value.strip(" `=") for part in parts if isinstance(part, ast.Constant)]:
                    yield max(texts, key=len)


def test_each_diagnosis_has_an_entry():
    pages = "".join(path.read_text() for path in (ROOT / "docs").glob("troubleshooting*.md")).replace("`", "")
    lines = set(first_lines())
    assert len(lines) > 70 and not [line for line in lines if line not in pages]
