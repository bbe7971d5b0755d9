"""The record of one live request. An API reads the request's stream of deltas from it."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Iterator, Sequence

from ...common.errors import RequestError
from ...protocol import common_pb2, inference_pb2
from ..telemetry.request_telemetry import RequestTelemetry
from .answer import MAX_UNREAD_TOKENS, Answer, Inbox
from .delta import Delta
from .memory import Reservation
from .prompt import Prompt

_MAX_UNREAD_LOGPROBS = 1 << 18  # Over all of a request's answers, alternatives included.
_MIN_UNREAD_TOKENS = 8
# The distance between the seeds of one prompt's answers. With 1, requests with neighbouring seeds would share answers.
_SEED_STRIDE = 0x9E3779B97F4A7C15


class RequestRecord:
    def __init__(self, telemetry: RequestTelemetry, reservation: Reservation) -> None:
        self.telemetry, self.reservation, self.inbox = telemetry, reservation, Inbox(telemetry)
        self.answers = self.inbox.answers  # The first prompt's `n` answers, then the second's, and so on.
        self._unfinished = 0

    @property
    def n(self) -> int:
        return self.inbox.n

    @property
    def is_read(self) -> bool:
        """Whether `deltas` has yielded the last delta of every answer."""
        return not self._unfinished

    @property
    def sampling(self) -> common_pb2.Sampling:
        return self.answers[0].prompt.work.sampling

    @property
    def usage(self) -> inference_pb2.Usage:
        prompt = sum(answer.prompt_usage[0] for answer in self.answers)
        completion = sum(answer.delivered for answer in self.answers)
        return inference_pb2.Usage(
            prompt_tokens=prompt,
            completion_tokens=completion,
            total_tokens=prompt + completion,
            cached_tokens=sum(answer.prompt_usage[1] for answer in self.answers),
            reasoning_tokens=sum(answer.reasoning_tokens for answer in self.answers),
        )

    def begin(self, prompts: Sequence[Prompt], n: int, ids: Iterator[int]) -> list[Answer]:
        """Make `n` answers for each prompt, and return those that can be queued now."""
        self.inbox.n, self.inbox.ids = n, ids
        for prompt, seed in _seeded(prompts, n):
            self.answers.append(Answer(self.inbox, prompt, len(self.answers), seed))
        self._unfinished = len(self.answers)
        if self.sampling.HasField("logprobs"):
            tokens_each = _MAX_UNREAD_LOGPROBS // (len(self.answers) * (self.sampling.logprobs + 1))
            self.inbox.max_unread = min(max(tokens_each, _MIN_UNREAD_TOKENS), MAX_UNREAD_TOKENS)
        if not self.sampling.HasField("prompt_logprobs"):
            return self.answers
        # Only a prompt's first answer computes its logprobs. The others wait, and then share them.
        firsts = self.answers[::n]
        for first in firsts:
            first.siblings = self.answers[first.index + 1 : first.index + n]
        return firsts

    async def deltas(self, are_shown: bool = True) -> AsyncIterator[tuple[Answer, Delta]]:
        """Yield until every answer has had a delta with a finish reason. A failure is raised after earlier deltas.

        An answer whose deltas are not shown to the client as they come may start over, as another `Answer`.
        """
        inbox, loop = self.inbox, asyncio.get_running_loop()
        left_after_failure = len(self.answers)  # The other answers may still be growing, so this needs a bound.
        while self._unfinished:
            if inbox.error is not None:
                if not (inbox.unread and left_after_failure):
                    raise inbox.error
                left_after_failure -= 1
            if inbox.unread:
                answer, delta = pair = inbox.unread.popitem(last=False)
                answer.is_shown = are_shown
                if resume := answer.when_read:
                    answer.when_read = None
                    resume(answer)
                if delta.finish_reason:
                    self._unfinished -= 1
                yield pair
            else:
                inbox.waiter = loop.create_future()
                await inbox.waiter

    def note_failure(self, error: RequestError) -> None:
        """For its telemetry. A copy has no traceback, which would make a reference cycle with the record."""
        self.inbox.error = self.inbox.error or RequestError(error.field, error.reason, error.failure)

    def end(self) -> None:
        """Call it once no answer can get another delta."""
        error, self.inbox.error = self.inbox.error, None
        self.inbox.unread.clear()
        self.inbox.answers = []
        reasons = [answer.finish_reason for answer in self.answers]
        longest = max((answer.delivered for answer in self.answers), default=0)
        self.telemetry.end(self.usage, reasons, longest, error)


def _seeded(prompts: Sequence[Prompt], n: int) -> Iterator[tuple[Prompt, int]]:
    """Yield each answer's prompt and seed. A prompt gets the seeds that it would get alone, and a repeat the next."""
    seeds_used = Counter[tuple[int, ...]]()
    for prompt in prompts:
        tokens = tuple(prompt.work.prompt_ids) if len(prompts) > 1 else ()
        for number in range(seeds_used[tokens], seeds_used[tokens] + n):
            yield prompt, _wrap_to_int64(prompt.work.sampling.seed + number * _SEED_STRIDE)
        seeds_used[tokens] += n


def _wrap_to_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
