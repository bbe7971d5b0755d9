"""One model's running totals. They are plain numbers, updated once per frame or request, and never per token."""

import bisect
from collections import Counter
from collections.abc import Sequence

from ...protocol.inference_pb2 import WorkerLoad

_STEP_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 0.75, 1, 2.5, 5, 10, 30, 120)
_REQUEST_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2, 3, 5, 10, 15, 20, 30, 60, 120, 300, 600, 1800)
_TOKENS = tuple(digit * 10**power for power in range(6) for digit in (1, 2, 5))


class Histogram:
    """prometheus_client's own takes a lock for each value, and cannot count one value many times."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds, self.counts, self.sum = bounds, [0] * (len(bounds) + 1), 0.0

    def observe(self, value: float, times: int = 1) -> None:
        self.counts[bisect.bisect_left(self.bounds, value)] += times
        self.sum += value * times


class ModelStats:
    def __init__(self) -> None:
        self.prompt_tokens = self.cached_tokens = self.generated_tokens = self.preemptions = 0
        self.drafts = self.draft_tokens = self.accepted_tokens = 0
        self.finished = Counter(stop=0, length=0, abort=0)  # By reason.
        self.moved = Counter(crash=0, drain=0, slow_reader=0, prefill=0)  # By cause.
        self.restored_bytes = self.fetched_bytes = self.failed_fetches = 0
        self.between_tokens, self.per_token = Histogram(_STEP_SECONDS), Histogram(_STEP_SECONDS)
        self.first_token, self.whole_request = Histogram(_REQUEST_SECONDS), Histogram(_REQUEST_SECONDS)
        self.queue_time, self.decode_time = Histogram(_REQUEST_SECONDS), Histogram(_REQUEST_SECONDS)
        self.prefill_time, self.inference_time = Histogram(_REQUEST_SECONDS), Histogram(_REQUEST_SECONDS)
        self.longest_answer = Histogram(_TOKENS)
        self.prompt_length, self.answer_length = Histogram(_TOKENS), Histogram(_TOKENS)

    def count_load(self, before: WorkerLoad, now: WorkerLoad) -> None:
        self.preemptions += now.preemptions - before.preemptions
        self.drafts += now.drafts - before.drafts
        self.draft_tokens += now.draft_tokens - before.draft_tokens
        self.accepted_tokens += now.accepted_tokens - before.accepted_tokens
        self.restored_bytes += now.restored_bytes - before.restored_bytes
        self.fetched_bytes += now.fetched_bytes - before.fetched_bytes
        self.failed_fetches += now.failed_fetches - before.failed_fetches

    def count_frame(self, tokens: int, now: float, previous_token_times: list[float], steps: int = 1) -> None:
        """Each answer in the frame has an entry in the list. Usually all are equal: the time of the frame before."""
        self.generated_tokens += tokens
        times = previous_token_times
        if times and times.count(times[0]) == len(times):
            self.between_tokens.observe((now - times[0]) / steps, len(times) * steps)
        else:
            for then, answers in Counter(times).items():
                self.between_tokens.observe((now - then) / steps, answers * steps)
