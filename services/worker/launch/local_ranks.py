"""One machine's rank processes, as a set that can be replaced by a fresh one."""

import functools
from collections.abc import Callable, Mapping, Sequence

from ...protocol import report_pb2
from ...supervision.children.child import Child, Events, Launch, spawn
from ..parallel.layout import Layout
from . import forker

ATTEMPT_VARIABLE = "TOKENYARD_RANK_ATTEMPT"


class LocalRanks:
    """Belongs to one thread, which must live as long as they do."""

    def __init__(self, layout: Layout, machine: int, events: Events) -> None:
        self._layout, self._machine, self._events = layout, machine, events
        self._forker = forker.Forker(events) if forker.CAN_FORK else None
        self.parent = self._forker.child if self._forker else None
        self.children: dict[int, Child] = {}
        self.attempt: int | None = None

    @property
    def can_start(self) -> bool:
        return not self.parent or (self.parent.ready is not None and self.parent.status is None)

    @property
    def everyone(self) -> list[Child]:
        return [*filter(None, [self.parent]), *self.children.values()]

    def start(self, attempt: int, switches: Mapping[str, str], arguments: Callable[[int], Sequence[str]]) -> None:
        self.attempt, self.children = attempt, {}
        for rank in self._layout.on_machine(self._machine):
            name, env = f"rank {rank}", {**switches, ATTEMPT_VARIABLE: str(attempt)}
            launch: Launch = functools.partial(spawn, env=env)
            if self._forker:
                launch = functools.partial(self._forker.launch, name, env)
            try:
                self.children[rank] = Child(name, arguments(rank), self._events, launch)
            except OSError:
                if not self._forker:
                    raise
                return  # Its end is among the events.
            self.children[rank].title = self._layout.name(rank)

    def kill(self) -> None:
        for child in self.children.values():
            if child.status is None:
                forker.kill_rank(child.pid)

    def await_end(self) -> list[tuple[str, report_pb2.Report | None]]:
        """Their ports and GPU memory must be free for the next start. Returns the events that nobody has taken."""
        if self._forker:
            self._forker.wake()
        for child in self.children.values():
            child.await_end()
        events = [self._events.get() for _ in range(self._events.qsize())]
        for event in events:
            if event[0] == forker.NAME and not event[1]:  # That one still counts.
                self._events.put(event)
        return events

    def close(self) -> None:
        if self.parent:
            self.parent.kill()
            self.parent.await_end()
