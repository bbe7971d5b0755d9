"""Whether the installed packages are all for one CUDA. pip cannot tell: the twins own the same files."""

from collections.abc import Collection

from ....common.errors import Diagnosis

_TWINS = ("cupy-cuda{}x", "nvidia-nccl-cu{}")
_VERSIONS = (11, 12, 13)


def check_packages(installed: Collection[str], torch_cuda: int, driver_cuda: int, extra: str) -> None:
    """`extra` is the one that suits this machine."""
    if torch_cuda > driver_cuda:
        reinstall = f"install Tokenyard with its {extra} extra, or " if extra != "cpu" else ""
        raise _fault(
            "the GPU driver is too old for this torch",
            f"torch is built for CUDA {torch_cuda}, and the driver runs up to CUDA {driver_cuda}",
            f"{reinstall}update the driver",
        )
    others = [twin.format(version) for twin in _TWINS for version in _VERSIONS if version != torch_cuda]
    if strays := [name for name in others if name in installed]:
        own = " ".join(twin.format(torch_cuda) for twin in _TWINS)
        raise _fault(
            "packages for two versions of CUDA are installed",
            f"torch is built for CUDA {torch_cuda}, and {' and '.join(strays)} for another, whose files replace ours",
            f"run pip uninstall {' '.join(strays)} {own}, then install Tokenyard with its cuda{torch_cuda} extra",
        )


def _fault(error: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(error, where="opening the GPU", because=because, fix=fix)
