"""Byte ranges, read by several threads into one bounded buffer, and handed out in the order asked.

A loader's order is not the files', so ranges are taken a window at a time, and neighbours within one share a read.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.settings.loader import LoaderOptions
from ...common.sources import Pace, StoredFile
from ...common.units import ceil_div, round_up

_WINDOWS_IN_BUFFER = 4
_ALIGNMENT = 64


class Span(NamedTuple):
    file: StoredFile
    offset: int
    size: int


@dataclass
class _Window:
    runs: list[Span]  # What is read, laid end to end in the buffer.
    places: list[tuple[int, int]]  # The start and size there of each span that was asked for.
    size: int


class _Flight(NamedTuple):
    window: _Window
    start: int  # In the buffer.
    reads: list[Future[None]]


def read_ahead(spans: Sequence[Span], pace: Pace, options: LoaderOptions) -> Iterator[NDArray[np.uint8]]:
    """Each span's bytes, valid until the next are asked for. The buffer passes its limit only to hold one span."""
    threads = options.concurrency or pace.concurrency
    limit = 2 * threads * pace.request_bytes if options.memory_limit is None else options.memory_limit
    waiting = deque(_windows(spans, limit // _WINDOWS_IN_BUFFER, pace.gap_bytes))
    sizes = [round_up(window.size, _ALIGNMENT) for window in waiting]
    buffer = np.empty(max([min(limit, sum(sizes)), *sizes]), np.uint8)
    flights: deque[_Flight] = deque()
    pool = ThreadPoolExecutor(threads, "read")

    def launch(window: _Window, start: int) -> _Flight:
        reads, at = [], start
        for file, offset, size in window.runs:
            step = ceil_div(size, ceil_div(size, pace.request_bytes) or 1) or 1
            for done in range(0, size, step):
                reads.append(
                    pool.submit(file.read_into, offset + done, buffer[at : at + size][done : done + step].data)
                )
            at += size
        return _Flight(window, start, reads)

    try:
        while waiting or flights:
            while waiting and (room := _find_room(flights, waiting[0].size, len(buffer))) is not None:
                flights.append(launch(waiting.popleft(), room))
            window, start, reads = flights.popleft()
            for read in reads:
                read.result()
            for place, size in window.places:
                yield buffer[start + place : start + place + size]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _find_room(flights: deque[_Flight], size: int, capacity: int) -> int | None:
    """The buffer is a ring, in which no window wraps."""
    if not flights:
        return 0
    oldest, newest = flights[0].start, flights[-1].start
    end = round_up(newest + flights[-1].window.size, _ALIGNMENT)
    if newest < oldest:
        return end if end + size <= oldest else None
    return end if end + size <= capacity else 0 if size <= oldest else None


def _windows(spans: Sequence[Span], most: int, gap_bytes: int) -> Iterator[_Window]:
    first = size = 0
    for index, span in enumerate(spans):
        if index > first and size + span.size > most:
            yield _merge(spans[first:index], gap_bytes, most - size)
            first, size = index, 0
        size += span.size
    if spans:
        yield _merge(spans[first:], gap_bytes, most - size)


def _merge(spans: Sequence[Span], gap_bytes: int, spare: int) -> _Window:
    """Join spans that touch, and those with a small gap between them while `spare` bytes last."""
    window = _Window([], [(0, 0)] * len(spans), 0)
    for index in sorted(range(len(spans)), key=lambda index: (id(spans[index].file), spans[index].offset)):
        file, offset, size = spans[index]
        last = window.runs[-1] if window.runs else None
        gap = offset - last.offset - last.size if last else 0
        if last and last.file is file and gap <= max(0, min(gap_bytes, spare)):
            growth, spare = max(0, gap + size), spare - max(0, gap)
            window.runs[-1] = Span(file, last.offset, last.size + growth)
        else:
            gap, growth = 0, size
            window.runs.append(spans[index])
        window.places[index] = window.size + gap, size
        window.size += growth
    window.size = max(window.size, 1)  # In the ring, two windows must not start at one place.
    return window
