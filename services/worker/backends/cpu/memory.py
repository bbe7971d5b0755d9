"""Zeroed memory that is taken from the system only as it is touched, in huge pages where it offers them.

Also memory that ranks share.
"""

import contextlib
import ctypes
import mmap
import os

from ....common.units import round_up

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_REGION = 256 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0)
_shared: list[mmap.mmap] = []


class Arena:
    """Hands out addresses, back to back, which stay valid for as long as it lives.

    Matrices are loaded in the order that a step reads them, so reading ahead past one's end fetches the next.
    """

    def __init__(self) -> None:
        self._regions: list[mmap.mmap] = []
        self._next = self._end = 0

    def allocate(self, size: int) -> int:
        size = round_up(size, _CACHE_LINE)
        if self._next + size > self._end:
            length = max(size, _REGION) + _HUGE_PAGE
            region = mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE)
            with contextlib.suppress(AttributeError, OSError):  # Not Linux, or a kernel built without them.
                region.madvise(mmap.MADV_HUGEPAGE)
            self._regions.append(region)
            start = ctypes.addressof(ctypes.c_char.from_buffer(region))
            self._next, self._end = round_up(start, _HUGE_PAGE), start + length
        self._next += size
        return self._next - size


def new_shared_memory(size: int) -> str:
    """Return a path by which this user's processes can open it, for as long as this one lives.

    It has no name in /dev/shm, so it needs no room there, and a crash leaves nothing behind.
    """
    if not hasattr(os, "memfd_create"):
        raise OSError("it needs Linux")
    os.ftruncate(descriptor := os.memfd_create("tokenyard"), size)
    return f"/proc/{os.getpid()}/fd/{descriptor}"


def open_shared_memory(path: str) -> int:
    """Return its address. It stays mapped."""
    with open(path, "r+b") as file:
        _shared.append(region := mmap.mmap(file.fileno(), 0))
    return ctypes.addressof(ctypes.c_char.from_buffer(region))
