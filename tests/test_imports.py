"""Each service can be deployed without the others' code and dependencies."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "services"
SERVICES = {"router", "tokenizer", "worker"}
TENSORS = {"torch", "transformers", "numpy", "cupy"}

# What a folder's source never names, not even inside a function.
NEVER_NAMED = {
    "router": {"tokenizer", "worker", "cli", "client", *TENSORS},
    "tokenizer": {"router", "worker", "cli", "client", "torch", "cupy", "aiohttp"},
    "worker": {"router", "tokenizer", "cli", "client", "aiohttp"},
    "worker/engine": {*TENSORS, "llguidance", "grpc"},
    "worker/models": {"torch", "transformers", "cupy"},
    "common": {*SERVICES, "cli", "client", "torch", "numpy", "cupy"},
    "client": {*SERVICES, "cli", "common", *TENSORS},
}
# What a start does not load, by way of any module.
NEVER_LOADED = {
    "router.service": {"torch", "transformers", "numpy", "tokenyard.worker", "tokenyard.tokenizer"},
    "tokenizer.service": {"torch", "boto3", "mistral_common", "aiohttp", "tokenyard.worker", "tokenyard.router"},
    "worker.serving.service": {"torch", "transformers", "boto3", "aiohttp", "tokenyard.router", "tokenyard.tokenizer"},
    "worker.engine.engine": {"torch", "numpy", "llguidance"},
    "supervision.supervisor": {"torch", "transformers", "grpc", "numpy"},
}


def imports_in(node, folders):
    """Top-level packages, ours without `tokenyard.`. Those that only annotations need are never run."""
    if isinstance(node, ast.Import):
        yield from (each.name.split(".")[0] for each in node.names)
    elif isinstance(node, ast.ImportFrom):
        base = [*(folders[: len(folders) + 1 - node.level] if node.level else ()), *filter(None, [node.module])]
        yield from ([*base, each.name][0].split(".")[0] for each in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports_in(child, folders)


@pytest.mark.parametrize("folder", NEVER_NAMED)
def test_a_folder_names_only_what_it_may(folder):
    found = {
        (str(path.relative_to(SOURCE)), name)
        for path in (SOURCE / folder).rglob("*.py")
        for name in imports_in(ast.parse(path.read_text()), path.relative_to(SOURCE).parts[:-1])
    }
    assert "protocol" in {name for _, name in found}
    assert not {(path, name) for path, name in found if name in NEVER_NAMED[folder]}


@pytest.mark.parametrize("module", NEVER_LOADED)
def test_a_service_loads_only_what_it_may(module):
    code = f"import sys, tokenyard.cli.main, tokenyard.{module}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not NEVER_LOADED[module].intersection(imported)
