"""What loading a model needs from the other ranks. `Group` is for a worker with one rank, and `RankGroup` for more."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common.lifecycle.heartbeat import heart
from ...common.lifecycle.reporter import Reporter
from ..backends.interface import Backend
from ..engine.step import Runner
from .layout import Layout

if TYPE_CHECKING:  # It imports torch, which one rank on the CPU does without.
    from .communicator import Communicator


class LocalRank(NamedTuple):
    """Which of the processes on this machine this one is. That decides its GPU."""

    replica: int = 0
    replicas: int = 1
    rank: int = 0  # Among its replica's ranks on this machine.
    ranks: int = 1

    @property
    def gpu(self) -> int:
        return self.replica * self.ranks + self.rank


class Group:
    layout, rank = Layout(), 0
    partition: Sequence[int] = ()  # Each stage's number of layers, if the user gave them.
    expert_parallel = False
    transport = ""  # How the ranks exchange data, for the ready message.
    # Where a rank after the first lends and fetches blocks. The host is empty on machine 0.
    transfer_host, transfer_port = "", 0
    share_tokens: Callable[[Any], None] | None = None  # Within a stage of several ranks, once they are connected.

    def __init__(self, local_rank: LocalRank | None = None) -> None:
        self.local_rank = local_rank or LocalRank()

    def enter(self, phase: str) -> None:
        """Begin a phase of loading, or count progress within the current one."""
        heart.enter(phase)

    def gather(self, value: Any) -> list[Any]:
        """Exchange a JSON value with every rank. Returns them all, in rank order."""
        return [value]

    def connect(self, backend: Backend, reproducible: bool, reporter: Reporter) -> "Communicator | None":
        """Connect to the other ranks and test the links. This also sets the back end's `role`."""
        return None

    def lead(self, runner: Runner) -> Runner:
        """Call this when loading is over. On rank 0 it returns a runner that runs each step on every rank."""
        return runner
