"""What each adapter's name stands for, in one model.

No process owns that list. Workers tell their routers what they have, the later entry for a name wins, and a router
brings every worker up to date. So a load reaches a worker that starts later, and outlasts the router that took it.
"""

import asyncio
import time
from collections import Counter

from ...common.errors import RequestError, quoted, unavailable
from ...common.requests.adapters import NOT_ALLOWED, is_later
from ...protocol.worker_pb2 import AdapterEntry
from ..peers.worker_link import WorkerLink

_FIRST_PAUSE, _LONGEST_PAUSE = 2, 600  # In seconds, before a worker that could not load an adapter is asked again.


class AdapterDirectory:
    def __init__(self) -> None:
        self._entries: dict[str, AdapterEntry] = {}  # They are kept after their workers have gone.
        self._workers: list[WorkerLink] = []
        self._catching_up: dict[WorkerLink, asyncio.Task[None]] = {}

    def digest_of(self, name: str) -> str:
        """Empty if there is no such adapter."""
        return entry.digest if (entry := self._entries.get(name)) else ""

    def names(self) -> list[str]:
        return [name for name, entry in self._entries.items() if entry.digest]

    def follow(self, workers: list[WorkerLink]) -> None:
        """Call it whenever a worker comes or goes, or its adapters change."""
        self._workers = [worker for worker in workers if worker.open]
        offered = [entry for worker in self._workers for entry in worker.adapters.values()]
        # In a rollout, command lines may give one name different weights. It stands for those that most workers have.
        counts = Counter((entry.name, entry.digest) for entry in offered)
        for entry in offered:
            known = self._entries.setdefault(entry.name, entry)
            is_commoner = counts[entry.name, entry.digest] > counts[known.name, known.digest]
            if is_later(entry, known) if entry.changed_at or known.changed_at else is_commoner:
                self._entries[entry.name] = entry
        for gone in self._catching_up.keys() - {*self._workers}:
            self._catching_up.pop(gone).cancel()
        for worker in self._workers:
            if self._news_for(worker) and (worker not in self._catching_up or self._catching_up[worker].done()):
                self._catching_up[worker] = asyncio.create_task(self._catch_up(worker))

    async def put(self, name: str, source: str) -> list[str]:
        """Load an adapter, or with no source unload it. Return a sentence for each other worker that could not."""
        if not (able := [worker for worker in self._workers if worker.info.loads_adapters]):
            raise RequestError("", NOT_ALLOWED) if self._workers else unavailable("no worker is ready")
        earlier = self._entries[name].changed_at if name in self._entries else 0
        asked = AdapterEntry(name=name, source=source, changed_at=max(time.time_ns(), earlier + 1))
        entry = await able[0].put_adapter(asked)
        outcomes = await asyncio.gather(*(each.put_adapter(entry) for each in able[1:]), return_exceptions=True)
        failed = [
            (each, error) for each, error in zip(able[1:], outcomes, strict=True) if isinstance(error, RequestError)
        ]
        return [f"The worker at {worker.address} does not have it yet: {error.reason}." for worker, error in failed]

    def _news_for(self, worker: WorkerLink) -> list[AdapterEntry]:
        if not worker.info.loads_adapters:
            return []
        changed = (entry for entry in self._entries.values() if entry.changed_at)
        return [entry for entry in changed if is_later(entry, worker.adapters.get(entry.name, AdapterEntry()))]

    async def _catch_up(self, worker: WorkerLink) -> None:
        pause = _FIRST_PAUSE
        while news := self._news_for(worker):
            has_failed = False
            for entry in news:
                try:
                    await worker.put_adapter(entry)
                except RequestError as error:
                    has_failed = True
                    if pause == _FIRST_PAUSE:
                        worker.warn(f"The worker at {worker.address} cannot load {quoted(entry.name)}: {error.reason}.")
            if has_failed:
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)
