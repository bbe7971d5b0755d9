"""What loading a model needs to know of the other ranks. This class is for a worker that has none."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ...common.lifecycle.heartbeat import heart
from ..backends.interface import Backend
from ..engine.step import Runner
from .layout import Layout

if TYPE_CHECKING:  # It imports torch, which one rank on the CPU does without.
    from .communicator import Communicator


class LocalRank(NamedTuple):
    """A process's place among all that share its machine."""

    replica: int = 0
    replicas: int = 1
    rank: int = 0  # Among its replica's ranks on this machine.
    ranks: int = 1

    @property
    def gpu(self) -> int:
        return self.replica * self.ranks + self.rank


class Group:
    layout, rank = Layout(), 0
    partition: Sequence[int] = ()  # As the user gave it.
    whole_experts = False
    way = ""  # How the ranks exchange data, in words.

    def __init__(self, local_rank: LocalRank | None = None) -> None:
        self.local_rank = local_rank or LocalRank()

    def enter(self, phase: str) -> None:
        """Say what this rank now does, or that it is still getting on with it."""
        heart.enter(phase)

    def gather(self, value: Any) -> list[Any]:
        """Wait for every rank's value, which goes as JSON."""
        return [value]

    def connect(self, backend: Backend, reproducible: bool) -> "Communicator | None":
        """Also gives the back end its role."""
        return None

    def lead(self, runner: Runner) -> Runner:
        """Loading is over. On rank 0, return what runs a step on every rank."""
        return runner
