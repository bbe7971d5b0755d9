"""Each service can be deployed without the others' code and dependencies."""

import subprocess
import sys

import pytest

NEVER = {
    "router.service": {"torch", "transformers", "numpy", "tokenyard.worker", "tokenyard.tokenizer"},
    "tokenizer.service": {"torch", "boto3", "mistral_common", "aiohttp", "tokenyard.worker", "tokenyard.router"},
    "worker.service": {"transformers", "boto3", "aiohttp", "tokenyard.router", "tokenyard.tokenizer"},
    "worker.engine.engine": {"torch", "llguidance"},
    "cli.supervisor": {"torch", "transformers", "grpc", "numpy"},
}


@pytest.mark.parametrize("module", NEVER)
def test_a_service_imports_only_what_it_may(module):
    code = f"import sys, tokenyard.cli.main, tokenyard.{module}; print(*sys.modules)"
    imported = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not NEVER[module].intersection(imported)
