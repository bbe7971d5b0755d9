"""Whether the installed packages are all for one CUDA. pip cannot tell: the twins own the same files."""

import importlib.metadata
import importlib.util
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from ....common.errors import Diagnosis
from ....common.packages import need
from .driver import Found

_TWINS = ("cupy-cuda{}x", "nvidia-nccl-cu{}")
_VERSIONS = (11, 12, 13)


def installed() -> dict[str, str]:
    """Each distribution's version."""
    return {(each.name or "").lower().replace("_", "-"): each.version for each in importlib.metadata.distributions()}


def torch_cuda() -> int:
    """The major version that torch was built for, or 0. To import it would take seconds."""
    spec = importlib.util.find_spec("torch")
    text = Path(spec.origin).with_name("version.py").read_text() if spec and spec.origin else ""
    return int(match[1]) if (match := re.search(r"""(?m)^cuda\b.*= ['"](\d+)""", text)) else 0


def can_use_gpu(found: Found, must: bool) -> bool:
    """For an NVIDIA card. If torch was built without CUDA, the CPU serves, unless the flags say that the GPU `must`."""
    need("torch", "the GPU")
    if built_for := torch_cuda():
        check_packages(installed(), built_for, found.cuda, found.extra)
    elif must:
        fix = f"install Tokenyard with its {found.extra} extra"
        raise _fault("cannot use the GPU", "torch was built without support for it", fix)
    return bool(built_for)


def warnings(names: Collection[str], on_rocm: bool) -> Iterator[Diagnosis]:
    nvidias = sorted(name for name in names if re.fullmatch(r"nvidia-.*|cupy-cuda\d+x", name))
    if on_rocm and nvidias:
        because = f"{nvidias[0]} and the like can be loaded in place of ROCm's libraries"
        fix = f"run pip uninstall {' '.join(nvidias)}, then install torch's build for ROCm"
        yield _fault("NVIDIA's packages are installed on a ROCm machine", because, fix)
    elif len(builds := [name for name in names if re.fullmatch(r"(vllm|nvidia)-nccl(-.*)?", name)]) > 1:
        strays = " ".join(sorted(name for name in builds if name != f"nvidia-nccl-cu{torch_cuda()}"))
        because = f"a rank may load either of {' and '.join(sorted(builds))}"
        yield _fault("two builds of NCCL are installed", because, f"run pip uninstall {strays}")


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
