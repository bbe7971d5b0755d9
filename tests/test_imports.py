"""Imports run one way, and each service can be deployed without the others' code and dependencies."""

import ast
import functools
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "services"
TENSORS = {"torch", "transformers", "numpy", "cupy"}

# Each folder's subfolders. One may import only from those on later rows, and not from those beside it.
ORDER = {
    "": ["offline", "cli", "router tokenizer worker client", "supervision", "common", "protocol"],
    "router": ["http grpc", "requests", "scheduling", "peers", "records", "telemetry"],
    "tokenizer": ["prompts detokenizing", "images parsing loading", "grammars", "messages"],
    "worker": [
        *("launch", "serving", "startup transfer", "speculation guidance models", "adapters", "layers"),
        *("checkpoint parallel", "backends", "engine", "cache"),
    ],
    "common": ["sources net", "lifecycle settings", "requests"],
    "supervision": ["children console"],
    "cli": ["commands", "arguments"],
    "offline": ["api batch", "server"],
}
MOST_ENTRY_FILES = 3
# Libraries that a folder's source never imports, not even inside a function.
NEVER_IMPORTED = {
    "router": TENSORS,
    "tokenizer": {"torch", "cupy", "aiohttp"},
    "worker": {"aiohttp"},
    "worker/cache": {*TENSORS, "llguidance", "grpc"},
    "worker/engine": {*TENSORS, "llguidance", "grpc"},
    "worker/layers": {"torch", "transformers", "cupy"},
    "worker/models/families": {"torch", "transformers", "cupy"},
    "supervision": TENSORS,
    "common": {"torch", "numpy", "cupy"},
    "client": TENSORS,
    "offline": {"torch", "numpy", "cupy"},
}
# What a start does not load, by way of any module.
NEVER_LOADED = {
    "router.service": {"torch", "transformers", "numpy", "tokenyard.worker", "tokenyard.tokenizer"},
    "tokenizer.service": {"torch", "boto3", "mistral_common", "aiohttp", "tokenyard.worker", "tokenyard.router"},
    "worker.launch.main": {"torch", "transformers", "boto3", "aiohttp", "tokenyard.router", "tokenyard.tokenizer"},
    "worker.engine.engine": {"torch", "numpy", "llguidance"},
    "cli.commands.serve": {"torch", "transformers", "grpc", "numpy"},
    "offline.api.llm": {"torch", "transformers", "grpc", "numpy"},
}


def modules(folder=""):
    for path in sorted((SOURCE / folder).rglob("*.py")):
        yield path.relative_to(SOURCE).with_suffix("").parts, ast.parse(path.read_text())


@functools.cache
def own_imports():
    """Pairs of our modules, as the parts of their paths. Imports that only annotations need count too."""
    pairs = set()
    for module, tree in modules():
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and (node.level or node.module.startswith("tokenyard.")):
                named = node.module.split(".") if node.module else []
                base = (*module[: -node.level], *named) if node.level else tuple(named[1:])
                pairs |= {(module, resolved(base, each.name)) for each in node.names}
    return pairs


def resolved(base, name):
    path = SOURCE.joinpath(*base, name)
    if path.is_dir() or path.with_suffix(".py").exists():
        return (*base, name)
    return (*base, "__init__") if path.parent.is_dir() else base


def edges_within(folder):
    """Which of the folder's files and subfolders import which others, with one example of each."""
    depth, edges = len(folder), {}
    for importer, imported in sorted(own_imports()):
        if importer[:depth] == imported[:depth] == folder and depth < min(len(importer), len(imported)):
            edges.setdefault((importer[depth], imported[depth]), f"{'/'.join(importer)} imports {'/'.join(imported)}")
    return {pair: example for pair, example in edges.items() if pair[0] != pair[1]}


def libraries_in(node):
    """Those that only annotations need are never run."""
    if isinstance(node, ast.Import):
        yield from (each.name.split(".")[0] for each in node.names)
    elif isinstance(node, ast.ImportFrom) and not node.level:
        yield node.module.split(".")[0]
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from libraries_in(child)


@pytest.mark.parametrize("folder", ORDER)
def test_imports_between_folders_run_downwards(folder):
    rows = {name: row for row, names in enumerate(ORDER[folder]) for name in names.split()}
    assert set(rows) == {path.parent.name for path in (SOURCE / folder).glob("*/__init__.py")}
    edges = edges_within(Path(folder).parts)
    assert edges and not [why for (a, b), why in edges.items() if {a, b} <= rows.keys() and rows[a] >= rows[b]]


def test_no_files_or_folders_import_each_other():
    for folder in {module[:-1] for module, _ in own_imports()}:
        graph = defaultdict(set)
        for importer, imported in edges_within(folder):
            graph["/".join((*folder, importer))].add("/".join((*folder, imported)))
        graphlib.TopologicalSorter(graph).prepare()  # It raises an error that lists the cycle.


def test_the_client_needs_only_the_stubs():
    assert {imported[0] for importer, imported in own_imports() if importer[0] == "client"} == {"client", "protocol"}


@pytest.mark.parametrize("service", ["router", "tokenizer", "worker", "cli", "supervision"])
def test_a_services_own_folder_holds_only_its_entry_files(service):
    assert len([path for path in (SOURCE / service).glob("*.py") if path.stem != "__init__"]) <= MOST_ENTRY_FILES


@pytest.mark.parametrize("folder", NEVER_IMPORTED)
def test_a_folder_imports_only_the_libraries_that_it_may(folder):
    found = {(module, name) for module, tree in modules(folder) for name in libraries_in(tree)}
    assert found and not {(module, name) for module, name in found if name in NEVER_IMPORTED[folder]}


@pytest.mark.parametrize("module", NEVER_LOADED)
def test_a_service_loads_only_what_it_may(module):
    code = f"import sys, tokenyard.cli.main, tokenyard.{module}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not NEVER_LOADED[module].intersection(imported)
