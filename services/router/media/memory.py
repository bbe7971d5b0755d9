"""A bound on the memory that requests, their images and their whole responses take in a router."""

from collections import Counter
from collections.abc import Callable

from ...common.errors import Failure, RequestError
from ...common.units import format_bytes


class Memory:
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0
        self._kept: dict[bytes, bytes] = {}
        self._keepers = Counter[bytes]()

    def take(self, size: int) -> None:
        if self.used + size > self.limit:
            reason = f"requests and their images fill this router's {format_bytes(self.limit)}; try again in 1 s"
            raise RequestError("", reason, Failure.OVERLOADED, retry_after=1)
        self.used += size

    def keep(self, name: bytes, make: Callable[[], bytes]) -> bytes:
        """What several requests keep under one name is held once."""
        if name not in self._kept:
            self.take(len(value := make()))
            self._kept[name] = value
        self._keepers[name] += 1
        return self._kept[name]

    def let_go(self, name: bytes) -> None:
        self._keepers[name] -= 1
        if not self._keepers[name]:
            self.used -= len(self._kept.pop(name))
            del self._keepers[name]


class Claim:
    """One request's share. Growing it raises when the memory is full."""

    def __init__(self, memory: Memory) -> None:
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
            self._memory.let_go(self._names.pop())
