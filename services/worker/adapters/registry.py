"""The adapters that a worker holds in host memory, by name and by content."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ...common.errors import Diagnosis, RequestError
from ...common.requests.adapters import NOT_ALLOWED, is_later
from ...protocol.worker_pb2 import AdapterEntry, AdapterTable
from ..cache.adapter_slots import Adapter
from .allowed_sources import allowed_source

_RETIRED = 4  # So many are kept after they lose their names, for the requests that a router has already admitted.


class Snapshot(NamedTuple):
    table: AdapterTable
    by_digest: Mapping[str, Adapter]


class AdapterRegistry:
    """Any thread may call `put`, or read `snapshot`, which is replaced and never changed."""

    def __init__(self, load: Callable[[str], Adapter], allowed: Sequence[str]) -> None:
        self._load, self._allowed, self._lock = load, allowed, threading.Lock()
        self.snapshot = Snapshot(AdapterTable(), {})

    def add(self, entry: AdapterEntry, adapter: Adapter | None) -> AdapterEntry:
        """For an adapter that is loaded already, or for none."""
        entry.digest = adapter.digest if adapter else ""
        entries = {each.name: each for each in self.snapshot.table.entries} | {entry.name: entry}
        named, held = {each.digest for each in entries.values()}, dict(self.snapshot.by_digest)
        for old in (each.digest for each in self.snapshot.table.entries if each.digest and each.digest not in named):
            held[old] = held.pop(old)  # The last to retire is the last to go.
        if adapter:
            held.setdefault(adapter.digest, adapter)
        for digest in [digest for digest in held if digest not in named][:-_RETIRED]:
            del held[digest]
        self.snapshot = Snapshot(AdapterTable(entries=entries.values(), held=held), held)
        return entry

    def put(self, entry: AdapterEntry) -> AdapterEntry:
        """Do what a router asks. Return what the name then stands for."""
        if not self._allowed:
            raise RequestError("", NOT_ALLOWED)
        with self._lock:
            known = next((each for each in self.snapshot.table.entries if each.name == entry.name), None)
            if known and not is_later(entry, known):
                return known
            return self.add(entry, self._find_or_load(entry) if entry.source else None)

    def _find_or_load(self, entry: AdapterEntry) -> Adapter:
        source = allowed_source(entry.source, self._allowed)
        try:
            adapter = self.snapshot.by_digest.get(entry.digest) or self._load(source)
        except Diagnosis as fault:
            said = fault.message
            raise RequestError("lora_path", f"{said.error}, because {said.because}; {said.fix}") from None
        if entry.digest not in ("", adapter.digest):
            raise RequestError("lora_path", "its files have changed since it was loaded; load it again, in place")
        return adapter
