"""Zeroed memory that is taken from the system only as it is touched, in huge pages where it offers them."""

import contextlib
import ctypes
import mmap

from ....common.units import round_up

_HUGE_PAGE = 2 << 20
_CACHE_LINE = 64
_REGION = 256 << 20
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", 0)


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
