"""Packages that only some flags and models need, and what to say when one is absent."""

import importlib.util

from .errors import Diagnosis

# The packages whose name on PyPI differs from their module's.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "botocore": "boto3",
    "google": "protobuf",
    "grpc": "grpcio",
    "grpc_health": "grpcio-health-checking",
    "grpc_reflection": "grpcio-reflection",
    "opentelemetry": "opentelemetry-sdk opentelemetry-exporter-otlp",
    "ruamel": "ruamel.yaml",
}


def need(module: str, what: str) -> None:
    """Raise a diagnosis if the package is missing, without importing it. Each image has only its service's packages."""
    if importlib.util.find_spec(module) is None:
        raise _absent(module, f"{what} needs it, and it is not installed")


def explain_import(error: ModuleNotFoundError) -> Diagnosis:
    return _absent((error.name or "").partition(".")[0], f"Python cannot import {error.name}")


def _absent(module: str, because: str) -> Diagnosis:
    name = _DISTRIBUTIONS.get(module, module.replace("_", "-"))
    fix = f"run pip install {name}" + ", or use the worker-cuda image" * (module == "torch")
    if module == "cupy":
        fix = "install Tokenyard with its cuda12 or cuda13 extra"
    return Diagnosis(f"the package {name} is missing", where="looking for packages", because=because, fix=fix)
