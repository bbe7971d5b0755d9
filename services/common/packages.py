"""Packages that only some flags and models need, and what to say when one is absent."""

import importlib.util

from .errors import Diagnosis

# Those whose name for pip is not their module's.
_DISTRIBUTIONS = {
    "PIL": "pillow",
    "botocore": "boto3",
    "google": "protobuf",
    "grpc": "grpcio",
    "grpc_health": "grpcio-health-checking",
    "grpc_reflection": "grpcio-reflection",
    "opentelemetry": "opentelemetry-sdk opentelemetry-exporter-otlp",
    "yaml": "pyyaml",
}


def need(module: str, what: str) -> None:
    """Without importing it. Each image holds only its own service's packages, and the CPU worker's has no torch."""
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
