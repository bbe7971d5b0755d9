"""Which of NCCL's switches to try when its probe fails, and what to tell the user."""

import contextlib
import json
import os
import re
import resource
import shutil
import sysconfig
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil
import xxhash

from ....common.errors import Diagnosis
from ..layout import Layout


class Switch(NamedTuple):
    variable: str
    value: str
    hint: str  # If the failure or NCCL's warnings match this, the switch is tried early.
    lasting_fix: str
    related: str = ""  # Another variable by which a user decides the same thing.

    def __str__(self) -> str:
        return f"{self.variable}={self.value}"


# From the smallest change to the largest.
SWITCHES = (
    Switch(
        "NCCL_CUMEM_HOST_ENABLE",
        "0",
        r"cumem|signal 11",
        "give the container NUMA support (--cap-add SYS_NICE), or update the driver and NCCL",
    ),
    NVLS := Switch(
        "NCCL_NVLS_ENABLE",
        "0",
        r"nvls|multicast|stalled",
        "check that nvidia-fabricmanager runs and matches the driver; until then large sums are slower",
    ),
    Switch(
        "NCCL_NET_PLUGIN",
        "none",
        r"plugin|ofi\b|gib\b|fastrak",
        "remove the cloud's NCCL network plug-in, or give the container the fabric that it is for",
    ),
    INFINIBAND := Switch(
        "NCCL_IB_DISABLE",
        "1",
        r"ibv_|net/ib|rdma",
        "lift the limit on locked memory (--ulimit memlock=-1), and check the RDMA devices",
    ),
    Switch(
        "NCCL_P2P_DISABLE",
        "1",
        r"p2p|peer access|stalled|wrong values",
        "turn off PCIe ACS, or set the IOMMU to pass-through; until then GPUs exchange data more slowly, by the host",
        related="NCCL_P2P_LEVEL",
    ),
    Switch(
        "NCCL_SHM_DISABLE",
        "1",
        r"shm|shared memory|signal 7",
        "enlarge /dev/shm (--shm-size, or a memory emptyDir); until then GPUs may exchange data slowly, by sockets",
    ),
)
_MOST_FRAMES = 3


def variables_set_by_user() -> list[str]:
    """The NCCL variables in the environment or in NCCL's config files, which our switches would override."""
    names = {name for name in os.environ if name.startswith("NCCL_")}
    own = [os.environ.get("NCCL_CONF_FILE") or os.path.expanduser(f"~/.{each}.conf") for each in ("nccl", "rccl")]
    for file in (*own, "/etc/nccl.conf", "/etc/rccl.conf"):
        with contextlib.suppress(OSError):
            names.update(re.findall(r"(?m)^\s*(NCCL_\w+)\s*=", Path(file).read_text(errors="replace")))
    return sorted(name for name in names if name.isascii())


def cache_file_for(*settings: object) -> Path:
    """Where the switches that worked are saved. Any change that might fix NCCL, even a reboot, gives another file."""
    prefixes = ("NCCL_", "CUDA_VISIBLE", "HIP_VISIBLE", "NVIDIA_VISIBLE", "LD_")
    variables = sorted(each for each in os.environ.items() if each[0].startswith(prefixes))
    packages = sorted(each.name for each in Path(sysconfig.get_path("purelib")).glob("*nccl*"))
    host: list[object] = [resource.getrlimit(resource.RLIMIT_MEMLOCK)]
    try:
        host += [Path("/proc/sys/kernel/random/boot_id").read_text(), shutil.disk_usage("/dev/shm").total]
    except OSError:
        host += [psutil.boot_time()]
    key = xxhash.xxh3_64_hexdigest(ascii((settings, variables, packages, host)).encode())
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tokenyard", "nccl", f"{key}.json")


class NcclRepair:
    """The search for switches. It tries the saved ones, then none, then each alone, then all together.

    If only all together pass, it drops them one at a time, and keeps those that are needed.
    """

    def __init__(self, layout: Layout, cache_file: Path) -> None:
        # Between machines, turning InfiniBand off would cost too much speed to be done unasked.
        self._allowed = [each for each in SWITCHES if each != INFINIBAND or layout.machines == 1]
        self._ranks, self._cache_file = layout.ranks, cache_file
        self._left_alone: list[str] = []
        self._failure: Diagnosis | None = None  # How the probe failed with none of our switches set.
        self._warnings: Sequence[str] = ()
        self._untried: list[list[Switch]] = []
        self._passing: list[Switch] = []  # The smallest combination so far.
        self._droppable: list[Switch] = []
        self._trying = self._read_cache()
        self.notices: list[str] = []

    @property
    def switches(self) -> dict[str, str]:
        return {each.variable: each.value for each in self._trying}

    @property
    def has_failed(self) -> bool:
        return self._failure is not None

    def leave_alone(self, variables: Collection[str]) -> bool:
        """Never change these variables, which a user has set. Returns whether that changes `switches`."""
        theirs = [each for each in self._allowed if each.variable in variables or each.related in variables]
        self._allowed = [each for each in self._allowed if each not in theirs]
        self._left_alone += [each.variable if each.variable in variables else each.related for each in theirs]
        if changes := any(each in theirs for each in self._trying):
            self._trying = []
        return changes

    def fail(self, diagnosis: Diagnosis, warnings: Sequence[str]) -> bool:
        """Record that the probe failed. Returns whether there are other `switches` to try."""
        if not self._failure and self._trying:  # The saved switches no longer help.
            self._trying = []
            with contextlib.suppress(OSError):
                self._cache_file.unlink()
            return True
        if not self._failure:
            self._failure, self._warnings = diagnosis, warnings
            self._untried = self._plan(" ".join([self._symptom, *warnings]))
            self.notices.append(f"NCCL failed its probe: {self._symptom}. Trying its known switches, one at a time.")
        if self._passing:
            if self._trying == self._passing:  # It passed by chance.
                return False
            self._trying = self._smaller()
        elif self._untried:
            self._trying = self._untried.pop(0)
        else:
            return False
        return True

    def succeed(self) -> bool:
        """Record that the probe passed. Returns False if a smaller set of `switches` should be tried first."""
        if self._failure and len(self._trying) > 1:
            if not self._passing:
                self._droppable = list(self._trying)
            self._passing, self._trying = self._trying, []
            if (smaller := self._smaller()) != self._passing:
                self._trying = smaller
                return False
            self._trying = self._passing
        if self._trying:
            self._keep()
        return True

    def explain(self, libraries: Sequence[str]) -> Diagnosis:
        """The diagnosis for when no switch has helped."""
        assert self._failure
        tried = [f"no better, alone or together: {' '.join(map(str, self._allowed))}"] * bool(self._allowed)
        kept = [f"left as you set them: {' '.join(self._left_alone)}"] * bool(self._left_alone)
        return Diagnosis(
            "NCCL does not work between these ranks",
            where=self._failure.message.where,
            because=self._symptom,
            details=[*self._warnings, *self._failure.message.details[:_MOST_FRAMES], *libraries[:2], *tried, *kept],
            fix="start with --collectives gloo, which is slower and needs no NCCL; NCCL_DEBUG=INFO logs more",
        )

    @property
    def _symptom(self) -> str:
        assert self._failure
        return f"{self._failure.message.error} ({self._failure.message.because})"

    def _plan(self, evidence: str) -> list[list[Switch]]:
        def lateness(switch: Switch) -> int:
            """An attempt that hangs costs a minute, so likely switches go first. Two GPUs seldom use NVLS."""
            return 2 if switch == NVLS and self._ranks < 3 else 0 if re.search(switch.hint, evidence, re.I) else 1

        return [[each] for each in sorted(self._allowed, key=lateness)] + [self._allowed] * (len(self._allowed) > 1)

    def _smaller(self) -> list[Switch]:
        """The passing set, less the largest change not yet tested. No single switch passed, so two must stay."""
        if not self._droppable or len(self._passing) == 2:
            return self._passing
        dropped = self._droppable.pop()
        return [each for each in self._passing if each != dropped]

    def _read_cache(self) -> list[Switch]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            cached = json.loads(self._cache_file.read_bytes())
            return [each for each in self._allowed if str(each) in cached]
        return []

    def _keep(self) -> None:
        switches = " ".join(map(str, self._trying))
        if self._failure:
            said = f" NCCL had said, on {self._warnings[0].rstrip('.')}." if self._warnings else ""
            what = f"NCCL passes its probe only with {switches}, so the ranks run with that.{said}"
            with contextlib.suppress(OSError):
                self._cache_file.parent.mkdir(parents=True, exist_ok=True)
                self._cache_file.write_text(json.dumps(list(map(str, self._trying))))
        else:
            what = f"the ranks run with {switches}, which NCCL needed before. Delete {self._cache_file} to try without."
        fixes = "; and ".join(each.lasting_fix for each in self._trying)
        self.notices.append(f"Warning: {what} To fix that for good, {fixes}.")
