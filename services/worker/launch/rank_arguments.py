"""What a machine's parent process hands to each of its ranks."""

from dataclasses import dataclass

from ...common.settings.parallel import ParallelSettings
from ...common.settings.worker import WorkerServiceSettings, WorkerSettings


@dataclass(frozen=True)
class RankArguments:
    """They are pickled, and sent over the private socket between the two. They never cross the network."""

    model: str
    description: bytes  # With its load plan: see startup/handover.py.
    where: WorkerServiceSettings
    settings: WorkerSettings
    parallel: ParallelSettings  # With the address and port at which this machine reaches the coordinator.
    rank: int
    attempt: int  # It goes up each time that NCCL fails its probe and the ranks are replaced.
