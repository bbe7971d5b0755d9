"""The rank processes of one machine. They are started and killed together, and may be replaced by a new set."""

import pickle
from collections.abc import Callable, Mapping

from ...protocol import report_pb2
from ...supervision.children.child import Child, Events
from ...supervision.children.launching import spawn
from ..parallel.layout import Layout
from .fork_client import CAN_FORK, ForkClient
from .fork_server import kill_rank
from .rank_arguments import RankArguments


class LocalRanks:
    """Use it from one thread, which must outlive the processes: Linux signals them when their parent thread ends."""

    def __init__(self, layout: Layout, machine: int, events: Events) -> None:
        self._layout, self._machine, self._events = layout, machine, events
        self._fork_client = ForkClient(events) if CAN_FORK else None
        self.fork_server = self._fork_client.server if self._fork_client else None
        self.children: dict[int, Child] = {}  # By rank.
        self.attempt: int | None = None

    @property
    def can_start(self) -> bool:
        return not self.fork_server or (self.fork_server.ready is not None and self.fork_server.status is None)

    @property
    def processes(self) -> list[Child]:
        return [*filter(None, [self.fork_server]), *self.children.values()]

    def start(self, attempt: int, env: Mapping[str, str], arguments: Callable[[int], RankArguments]) -> None:
        self.attempt, self.children = attempt, {}
        for rank in self._layout.on_machine(self._machine):
            name = f"rank {rank}"
            launch = self._fork_client.fork(name, env) if self._fork_client else spawn(f"{__package__}.rank", env=env)
            try:
                child = self.children[rank] = Child(name, self._events, launch)
            except OSError:
                if not self._fork_client:
                    raise
                return  # The fork server has ended, and the event that says so is on its way.
            child.title = self._layout.name(rank)
            child.send_payload(pickle.dumps(arguments(rank)))
            child.permit_loading()  # The machine waits for its own permit before it tells the ranks where the model is.

    def kill(self) -> None:
        for child in self.children.values():
            if child.status is None:
                kill_rank(child.pid)

    def await_end(self) -> list[tuple[str, report_pb2.Report | None]]:
        """Wait until the killed ranks have freed their ports and GPU memory. Returns the queued events."""
        if self._fork_client:
            self._fork_client.wake()
        for child in self.children.values():
            child.await_end()
        events = [self._events.get() for _ in range(self._events.qsize())]
        if self.fork_server and (self.fork_server.name, None) in events:  # Its end concerns the next ranks too.
            self._events.put((self.fork_server.name, None))
        return events

    def close(self) -> None:
        if self.fork_server:
            self.fork_server.kill()
            self.fork_server.await_end()
