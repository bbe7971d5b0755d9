"""Counts a run's results, and shows them: as a bar on a terminal, and as a line every few seconds in a log."""

import sys
import time

from tqdm import tqdm

from ...supervision.console.display import Display
from .requests import BadLine

_SECONDS_BETWEEN_LINES = 10
_MOST_FAILURES_SHOWN = 10


class Progress:
    def __init__(self, total: int, display: Display, may_draw: bool) -> None:
        self.total, self._display = total, display
        self.answered = self.reused = self.failed = 0
        self.first_failure = ""
        self._started = self._last_line = time.monotonic()
        self._bar = tqdm(total=total, desc="Requests", unit="req", disable=not (may_draw and sys.stderr.isatty()))

    @property
    def done(self) -> int:
        return self.answered + self.reused + self.failed

    def count_answer(self) -> None:
        self.answered += 1
        self._advance()

    def count_reused(self) -> None:
        self.reused += 1
        self._advance()

    def count_failure(self, bad: BadLine) -> None:
        self.failed += 1
        self.first_failure = self.first_failure or f"line {bad.line}: {bad.reason}"
        if self.failed <= _MOST_FAILURES_SHOWN:
            self.warn(f"Line {bad.line} failed: {bad.reason}", line=bad.line)
        elif self.failed == _MOST_FAILURES_SHOWN + 1:
            self.warn("More lines have failed. The output has the error of each.")
        self._advance()

    def warn(self, message: str, **fields: object) -> None:
        self._bar.clear()
        self._display.say(message, "warning", **fields)
        self._display.close()  # The line must be out before the bar is drawn again.

    def close(self) -> None:
        self._bar.close()

    def summarize(self, output: str) -> None:
        seconds = time.monotonic() - self._started
        earlier = f", {self.reused:,} taken from an earlier run" * bool(self.reused)
        self._display.say(
            f"Wrote {self.done:,} result{'s' * (self.done != 1)} to {output}: {self.answered:,} answered in "
            f"{seconds:.1f} s{earlier}, {self.failed:,} failed.",
            answered=self.answered,
            reused=self.reused,
            failed=self.failed,
            seconds=seconds,
        )

    def _advance(self) -> None:
        self._bar.update()
        if self._bar.disable and (now := time.monotonic()) - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line, rate = now, self.answered / (now - self._started)
            message = (
                f"Requests: {self.done:,} of {self.total:,} ({self.done * 100 // self.total}%), {rate:.1f} a second"
            )
            self._display.say(message, done=self.done, total=self.total)
