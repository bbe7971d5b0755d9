"""What is known to break a start on several GPUs, and can be seen beforehand. These only warn: the probe decides."""

import os
import resource
import shutil
import socket
from collections.abc import Iterator
from pathlib import Path

from ...common import host
from ...common.errors import Diagnosis, quoted
from ...common.settings.parallel import ParallelSettings
from ...common.units import format_bytes
from ..backends.cuda import packages
from .hardware import Hardware

_SHM_FOR_A_RANK = 128 << 20
_HOST_MEMORY_FOR_A_GPU = 2 << 30
_LOCKED_MEMORY_FOR_RDMA = 1 << 30


def warnings(parallel: ParallelSettings, hardware: Hardware, root: Path = Path("/")) -> Iterator[Diagnosis]:
    if not hardware.on_gpu:
        return
    ranks = parallel.ranks // (parallel.nnodes or 1)
    yield from _host_memory(ranks * parallel.data_parallel_size, root)
    yield from packages.warnings(packages.installed(), on_rocm=(root / "dev/kfd").exists() and not hardware.memories)
    if parallel.ranks > 1 and parallel.collectives != "gloo":
        yield from _shared_memory(ranks, root)
        yield from _interfaces()
        yield from _locked_memory(parallel, root)


def _host_memory(ranks: int, root: Path) -> Iterator[Diagnosis]:
    if (limit := host.memory_limit(root / "sys/fs/cgroup")) and limit < (needed := ranks * _HOST_MEMORY_FOR_A_GPU):
        because = f"it is {format_bytes(limit)}, and the kernel kills a rank that passes it"
        yield _warning("the cgroup's memory limit is low", because, f"raise it to {format_bytes(needed)} or more")


def _shared_memory(ranks: int, root: Path) -> Iterator[Diagnosis]:
    if ranks > 1 and os.environ.get("NCCL_SHM_DISABLE") != "1":
        free = shutil.disk_usage(folder).free if (folder := root / "dev/shm").is_dir() else 0
        if free < (needed := ranks * _SHM_FOR_A_RANK):
            because = f"it has {format_bytes(free)} free, and NCCL may need {format_bytes(needed)} for {ranks} ranks"
            fix = "give Docker --shm-size=2g, or on Kubernetes mount an emptyDir with medium: Memory there"
            yield _warning("/dev/shm is small", because, fix)


def _interfaces() -> Iterator[Diagnosis]:
    """NCCL takes a list of prefixes. A leading ^ excludes them, and a leading = makes them whole names."""
    if not (value := os.environ.get("NCCL_SOCKET_IFNAME")):
        return
    excludes, exact = value.startswith("^"), value.removeprefix("^").startswith("=")
    listed = [each.partition(":")[0] for each in value.lstrip("^=").split(",") if each]
    names = [name for _, name in socket.if_nameindex()]
    if all(any(name == each if exact else name.startswith(each) for each in listed) == excludes for name in names):
        because = f"it is {quoted(value)}, and this machine has {', '.join(names)}"
        yield _warning("NCCL_SOCKET_IFNAME matches no interface", because, "name one of those, or unset it")


def _locked_memory(parallel: ParallelSettings, root: Path) -> Iterator[Diagnosis]:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    uses_rdma = any(root.glob("dev/infiniband/uverbs*")) and os.environ.get("NCCL_IB_DISABLE") != "1"
    if uses_rdma and 0 <= limit < _LOCKED_MEMORY_FOR_RDMA:
        fix = "give Docker --ulimit memlock=-1, or run ulimit -l unlimited"
        fix += ", or set NCCL_IB_DISABLE=1" * (parallel.nnodes == 1)
        because = f"it is {format_bytes(limit)}, and NCCL locks its buffers for this machine's RDMA devices"
        yield _warning("the limit on locked memory is low", because, fix)


def _warning(error: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(error, where="checking the host", because=because, fix=fix)
