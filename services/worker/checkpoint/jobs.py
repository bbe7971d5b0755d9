"""Runs the loading of many matrices on a few threads, while the calling thread reports their progress."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")
Progress = Callable[[int], None]  # Given the bytes read so far.

_SECONDS_BETWEEN_REPORTS = 0.1


def run_jobs(jobs: Sequence[Callable[[Progress], T]], threads: int, progress: Progress) -> list[T]:
    """If one fails, the others end when they next report."""
    done, results, is_over = [0] * len(jobs), dict[int, T](), False
    waiting = iter(range(len(jobs)))

    def note(index: int, size: int) -> None:
        if is_over:
            raise CancelledError
        done[index] = size

    def work() -> None:
        for index in waiting:
            results[index] = jobs[index](functools.partial(note, index))

    with ThreadPoolExecutor(threads, "load") as pool:
        working, reported = {pool.submit(work) for _ in range(threads)}, 0
        try:
            while working:
                ended, working = wait(working, _SECONDS_BETWEEN_REPORTS, FIRST_EXCEPTION)
                for future in ended:
                    future.result()
                if sum(done) > reported:  # A report is a sign of life, which a stalled disk must not give.
                    progress(reported := sum(done))
        finally:
            is_over = True
    return [results[index] for index in range(len(jobs))]
