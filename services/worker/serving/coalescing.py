"""Several decode steps' tokens in one frame.

A frame wakes the router, the tokenizer and the client. Where they share the kernels' cores, that can cost a sixth of
a small model's speed. So tokens may wait a moment, but never a first or a last one, and never behind a prefill.
"""

import time
from collections.abc import Sequence

from ..engine.engine import Output
from ..engine.scheduler import Scheduler
from .streams import RouterStream

# Of one answer. A crash loses them, and the router's QUARANTINE_TOKENS must still reach the token that caused it.
_MOST_HELD_TOKENS = 7


class Coalescer:
    def __init__(self, scheduler: Scheduler, delay: float) -> None:
        self._scheduler, self._delay = scheduler, delay
        self._sent_at = self._stepped_at = 0.0
        self._held_tokens = 0

    def after_step(self, outputs: Sequence[Output], streams: Sequence[RouterStream], is_urgent: bool) -> None:
        """Send the frames, unless the next step should still end within the delay."""
        now = time.monotonic()
        next_end, self._stepped_at = 2 * now - self._stepped_at, now
        if not is_urgent and next_end < self._sent_at + self._delay and self._only_decodes(outputs, streams):
            self._held_tokens += max(len(output.tokens) for output in outputs)
            if self._held_tokens <= _MOST_HELD_TOKENS:
                return
        self._send(streams)

    def release(self, streams: Sequence[RouterStream]) -> None:
        """Call it before anything that may make the next step a long one."""
        if self._held_tokens:
            self._send(streams)

    def _send(self, streams: Sequence[RouterStream]) -> None:
        self._sent_at, self._held_tokens = time.monotonic(), 0
        for stream in streams:
            stream.flush()

    def _only_decodes(self, outputs: Sequence[Output], streams: Sequence[RouterStream]) -> bool:
        scheduler = self._scheduler
        if scheduler.waiting or scheduler.adapters.waiting or any(stream.is_urgent for stream in streams):
            return False
        return 0 < len(scheduler.running) == len(outputs) and all(output.tokens for output in outputs)
