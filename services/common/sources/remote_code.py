"""Classes from the Python files that come with a model. They are read through its source, like its other files."""

import ast
import re
import tempfile
from pathlib import Path
from typing import Any

from ..errors import Diagnosis, brief, quoted
from . import ModelSource

_WHERE = "loading the model's own code"


def remote_class(source: ModelSource, reference: str, trusted: bool) -> Any:
    """`reference` is a value of `auto_map`, such as modeling_x.XForCausalLM. Nothing is read unless it is `trusted`."""
    repository, _, local = reference.rpartition("--")
    if not re.fullmatch(r"[\w-]+\.\w+", local):
        raise _failure(reference, "`auto_map` must name a class as MODULE.CLASS", "correct it")
    module, name = local.split(".")
    if not trusted:
        raise Diagnosis(
            f"{source.name} needs its own code, and --trust-remote-code was not given",
            where=_WHERE,
            because=f"neither Tokenyard nor transformers has {name}, which is in the model's {module}.py",
            fix="read that file and those that it imports, and add --trust-remote-code if you would run them yourself",
        )
    if repository and source.open(f"{module}.py") is None:
        because = f"it is in another repository, {quoted(repository)}, and only the model's own files are run"
        raise _failure(reference, because, "copy that repository's Python files into a folder with the model")

    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "model")).mkdir()  # transformers keeps a copy, under this name and a digest.
        try:
            _copy_module(source, module, folder)
            return get_class_from_dynamic_module(local, folder, local_files_only=True)
        except Diagnosis:
            raise
        except Exception as error:
            fix = "install what it imports, or take a revision that was written for this version of transformers"
            raise _failure(reference, f"{type(error).__name__}: {brief(error)}", fix) from None


def _copy_module(source: ModelSource, module: str, folder: Path) -> None:
    """With the neighbours that it imports."""
    if (target := folder / f"{module}.py").exists():
        return
    if (file := source.open(target.name)) is None:
        raise _failure(module, f"there is no {target.name} in {source.place}", "download the model's Python files too")
    target.write_bytes(code := file.read())
    for node in ast.walk(ast.parse(code, target.name)):
        if isinstance(node, ast.ImportFrom) and node.level == 1 and node.module:
            _copy_module(source, node.module, folder)


def _failure(what: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(f"cannot load {quoted(what)}", where=_WHERE, because=because, fix=fix)
