"""`tokenyard env`: what a bug report needs, without secrets."""

import os
import platform
import re
import resource
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from ...common import host
from ...common.errors import printable
from ...common.units import format_bytes
from ...version import __version__
from ...worker.backends.cpu import native
from ...worker.backends.cuda import driver, packages

_PACKAGES = re.compile(
    r"torch|transformers|tokenizers|mistral-common|huggingface-hub|llguidance|numpy|pillow|grpcio|protobuf|aiohttp|"
    r"boto3|cupy.*|.*nccl.*|.*nvrtc.*|nvidia-cuda-runtime.*"
)
_LIBRARIES = "NCCL|RCCL|GLOO|CUDA|CUPY|HIP|ROCR|NVIDIA|PYTORCH|TORCH|OMP|LD"
_OF_INTEREST = re.compile(rf"({_LIBRARIES}|VLLM|TOKENYARD|LWS|HF|AWS|OTEL|GRPC)_.*|\w+_PROXY", re.IGNORECASE)
# Only these are shown. Of any other that is of interest, the report says just that it is set.
_HARMLESS = re.compile(
    rf"({_LIBRARIES})_.*|VLLM_PP_LAYER_PARTITION|LWS_(GROUP_SIZE|WORKER_INDEX)|"
    r"HF_(HOME|HUB_CACHE|HUB_OFFLINE)|AWS_(DEFAULT_)?REGION"
)
_SECRET = re.compile(r"KEY|TOKEN|SECRET|PASS|AUTH|CREDENTIAL")


def print_environment() -> None:
    facts = list(_facts())
    width = max(len(name) for name, _ in facts)
    print("\n".join(printable(f"{name:<{width}}  {value}") for name, value in facts))


def _facts() -> Iterator[tuple[str, object]]:
    yield "tokenyard", __version__
    yield "python", f"{platform.python_version()} on {platform.platform()}"
    built = [name for name in native.supported_instruction_sets() if native.find_library(name)]
    yield "processor", f"{_processor()}, {host.usable_cores()} usable cores, kernels for {', '.join(built) or 'none'}"
    limit = " (the cgroup's limit)" * bool(host.memory_limit())
    yield "memory", f"{format_bytes(host.available_memory())} available of {format_bytes(host.total_memory())}{limit}"
    yield (
        "/dev/shm",
        f"{format_bytes(shutil.disk_usage('/dev/shm').free)} free" if os.path.isdir("/dev/shm") else "none",
    )
    locked, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    yield "locked memory", "unlimited" if locked == resource.RLIM_INFINITY else format_bytes(locked)
    yield "interfaces", ", ".join(name for _, name in socket.if_nameindex())
    yield "RDMA devices", ", ".join(sorted(path.name for path in Path("/sys/class/infiniband").glob("*"))) or "none"
    found = driver.look_for_gpu()
    yield "GPU driver", (f"runs up to CUDA {found.cuda}" if found.cuda else "ROCm") if found.present else found.why_not
    for index, card in enumerate(driver.list_cards()):
        yield f"GPU {index}", f"{card.name}, {format_bytes(card.free)} free of {format_bytes(card.total)}"
    yield from sorted((name, version) for name, version in packages.installed().items() if _PACKAGES.fullmatch(name))
    for name, value in sorted(os.environ.items()):
        if _OF_INTEREST.fullmatch(name):
            yield name, value if _HARMLESS.fullmatch(name) and not _SECRET.search(name) else "(set, and not shown)"


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"(?m)^model name\s*: (.*)", info.read_text()) if info.exists() else None
    return named[1] if named else platform.machine()
