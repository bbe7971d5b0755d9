"""Bounds the memory that a router spends on requests, their images and their unstreamed responses."""

from collections import Counter
from collections.abc import Callable

from ...common.errors import Failure, RequestError
from ...common.units import format_bytes


class MemoryBudget:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._kept: dict[bytes, bytes] = {}
        self._references = Counter[bytes]()

    def take(self, size: int) -> None:
        if self.used + size > self.limit:
            reason = f"requests and their images fill this router's {format_bytes(self.limit)}; try again in 1 s"
            raise RequestError("", reason, Failure.OVERLOADED, retry_after=1)
        self.used += size

    def keep(self, name: bytes, make: Callable[[], bytes]) -> bytes:
        """Hold a value under a name, such as an image under its hash. Requests that keep the same name share it."""
        if name not in self._kept:
            self.take(len(value := make()))
            self._kept[name] = value
        self._references[name] += 1
        return self._kept[name]

    def drop(self, name: bytes) -> None:
        self._references[name] -= 1
        if not self._references[name]:
            self.used -= len(self._kept.pop(name))
            del self._references[name]


class Reservation:
    """One request's share of the budget. Growing it refuses the request if the budget is used up."""

    def __init__(self, memory: MemoryBudget) -> None:
        self._memory, self.size = memory, 0
        self._names: list[bytes] = []

    def grow(self, size: int) -> None:
        self._memory.take(size)
        self.size += size

    def keep(self, name: bytes, make: Callable[[], bytes]) -> bytes:
        value = self._memory.keep(name, make)
        self._names.append(name)
        return value

    def release(self) -> None:
        self._memory.used -= self.size
        self.size = 0
        while self._names:
            self._memory.drop(self._names.pop())
