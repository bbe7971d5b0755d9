"""The router's record of one live request: its prompts, and the answers to each."""

import asyncio
import itertools
import secrets
from collections import Counter, OrderedDict
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ..common.errors import RequestError
from ..protocol import common_pb2, grammar_pb2, inference_pb2, tokenizer_pb2, worker_pb2
from .media.memory import Claim
from .observation import Observation
from .suspects import Suspicion

MAX_UNREAD_TOKENS = 1024  # An answer whose reader is further behind is paused.
_MOST_UNREAD_LOGPROBS = 1 << 18  # Of all of a request's answers, alternatives included.
_LEAST_UNREAD_TOKENS = 8

# Between the seeds of one prompt's answers. With 1, requests with neighbouring seeds would share answers.
_SEED_STRIDE = 0x9E3779B97F4A7C15


@dataclass(slots=True)
class Piece:
    """A stretch of an answer."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[inference_pb2.TokenLogprobs] = field(default_factory=list)
    text: str = ""
    finish_reason: str = ""
    reasoning: str = ""
    tool_calls: list[common_pb2.ToolCall] | None = None  # One call may have several entries.

    def extend(self, later: "Piece") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.text += later.text
        self.finish_reason = later.finish_reason
        if later.reasoning:
            self.reasoning += later.reasoning
        if later.tool_calls:
            self.tool_calls = self.tool_calls or []
            self.tool_calls += later.tool_calls


def join_calls(entries: Iterable[common_pb2.ToolCall] | None) -> list[common_pb2.ToolCall]:
    """One entry for each call."""
    calls: dict[int, list[common_pb2.ToolCall]] = {}
    for entry in entries or ():
        calls.setdefault(entry.index, []).append(entry)
    return [
        common_pb2.ToolCall(index=index, id=own[0].id, name=own[0].name, arguments="".join(e.arguments for e in own))
        for index, own in calls.items()
    ]


@dataclass(frozen=True, eq=False)
class SharedConstraints:
    """A worker gets them once, for all the answers of a request."""

    message: grammar_pb2.Constraints
    id: int = field(default_factory=itertools.count(1).__next__)


@dataclass(frozen=True, eq=False)
class Prompt:
    """What the answers to one prompt share."""

    work: worker_pb2.WorkRequest
    opening: tokenizer_pb2.OpenAnswer
    model: str = ""
    text_rules: str = ""  # Those of the tokenizer that encoded it. Only the same can decode.
    images: Mapping[bytes, bytes] = field(default_factory=dict)  # Serialized, by hash.
    vocabulary: grammar_pb2.TokenBytes | None = None  # If it has a grammar, or logprobs of its own.
    is_cut: bool = False  # It may have lost tokens to `truncate_prompt_tokens`.
    named_stop_ids: frozenset[int] = frozenset()  # Those that are given as an answer's stop_reason.
    constraints: SharedConstraints | None = None
    stops: tokenizer_pb2.OpenAnswer | None = None  # The rest of `opening`, which all prompts of a request share.

    @property
    def token_bytes(self) -> Sequence[bytes] | None:
        return self.vocabulary.tokens if self.vocabulary else None


class Answer:
    """Its prompt, its seeds and `generated` are all that another worker and tokenizer need to go on with it."""

    def __init__(self, inbox: "_Inbox", prompt: Prompt, index: int, seed: int) -> None:
        self.prompt, self.index = prompt, index
        self.id = id = next(inbox.ids)
        self.observation = inbox.observation
        self.rank = (prompt.work.priority, id)  # The lowest goes first.
        self.generated: list[int] = []  # As the workers sent them, which may be past a stop string.
        self.delivered = 0  # How many of them have their text.
        self.finish_reason = ""
        self.stop_reason: str | int | None = None  # The stop string or the token that ended it.
        self.cached_tokens = self.reasoning_tokens = 0
        self.prompt_logprobs: Sequence[inference_pb2.TokenLogprobs] = ()  # Unspelled. Set before its first piece.
        self.block_hashes: list[bytes] = []
        self.followers: list[Answer] = []  # The prompt's other answers, while they wait for this one to score it.
        self.is_shown = False  # The client may have seen some of it.

        self.attempt = 0  # How many times it has been sent to a worker.
        self.fingerprint = ""  # The last of those workers'.
        self.suspicion = Suspicion()
        self.text_crashes = 0  # Of tokenizers that were reading it, since it last proved harmless.
        self.heard_at = 0.0  # When its last token came.
        self.when_read: Callable[[Answer], None] | None = None  # Called once, when the reader has caught up.

        self._inbox, self._is_first = inbox, index % inbox.n == 0
        self._seed = seed
        self._call_id_seed = secrets.randbits(64) if prompt.opening.HasField("parsing") else 0

    @property
    def needs(self) -> str:
        """The fingerprint that a worker must have to take it. Empty for any."""
        return self.fingerprint if self.generated or self.prompt_logprobs else ""

    @property
    def prompt_usage(self) -> tuple[int, int]:
        """Tokens, and cached tokens. A prompt counts once, with its first answer."""
        return (len(self.prompt.work.prompt_ids), self.cached_tokens) if self._is_first else (0, 0)

    @property
    def length(self) -> int:
        return len(self.prompt.work.prompt_ids) + len(self.generated)

    @property
    def max_length(self) -> int:
        return len(self.prompt.work.prompt_ids) + self.prompt.work.sampling.max_tokens

    def start_over(self) -> "Answer":
        """Put a new answer in its place. It has a new id, so that nothing still on its way is taken for its own."""
        new = self._inbox.answers[self.index] = Answer(self._inbox, self.prompt, self.index, self._seed)
        new.rank, new.suspicion = self.rank, self.suspicion
        self._inbox.unread.pop(self, None)
        return new

    def start_in(self, batch: worker_pb2.RequestBatch) -> worker_pb2.WorkRequest:
        request = batch.requests.add()
        request.CopyFrom(self.prompt.work)
        request.id, request.attempt, request.sampling.seed = self.id, self.attempt, self._seed
        request.generated_ids.extend(self.generated)
        if self.generated or self.prompt_logprobs:
            request.sampling.ClearField("prompt_logprobs")
        return request

    def open_in(self, frame: tokenizer_pb2.TokenFrame, repeats_stops: bool = False) -> None:
        opening = frame.opened.add()
        opening.CopyFrom(self.prompt.opening)
        if repeats_stops:
            opening.repeats_stops = True
        elif self.prompt.stops:
            opening.MergeFrom(self.prompt.stops)
        opening.id, opening.call_id_seed = self.id, self._call_id_seed
        opening.replayed_ids.extend(self.generated[: self.delivered])

    def deliver(self, piece: Piece) -> bool:
        """Pieces that the client has not read yet are joined, and cost it one write.

        True means that the worker should stop: the answer is whole, or its reader is too far behind.
        """
        self.delivered += len(piece.token_ids)
        self.finish_reason = piece.finish_reason
        if piece.finish_reason and self.stop_reason is None:
            self.stop_reason = next(iter(self.prompt.named_stop_ids.intersection(piece.token_ids[-1:])), None)
        self._inbox.wake()
        if (unread := self._inbox.unread.setdefault(self, piece)) is piece:
            return bool(piece.finish_reason)
        unread.extend(piece)
        return bool(piece.finish_reason) or len(unread.token_ids) > self._inbox.most_unread

    def fail(self, error: RequestError) -> None:
        """And its request with it."""
        if not self.finish_reason:
            self._inbox.error = self._inbox.error or error
            self._inbox.wake()


@dataclass(slots=True)
class _Inbox:
    """Between a request's answers and its reader. Once it has ended, no cycle keeps its images."""

    observation: Observation
    ids: Iterator[int] = field(default_factory=itertools.count)
    n: int = 1
    answers: list[Answer] = field(default_factory=list)  # Emptied at the end.
    most_unread: int = MAX_UNREAD_TOKENS
    unread: OrderedDict[Answer, Piece] = field(default_factory=OrderedDict)
    error: RequestError | None = None
    news: asyncio.Future[None] | None = None  # What the reader waits for. An Event costs more for each token.

    def wake(self) -> None:
        if self.news and not self.news.done():
            self.news.set_result(None)


class Generation:
    """All the answers of one request, which have one reader."""

    def __init__(self, observation: Observation, claim: Claim) -> None:
        self.observation, self.claim, self.inbox = observation, claim, _Inbox(observation)
        self.answers = self.inbox.answers  # `n` for each prompt in turn.
        self._unfinished = 0

    @property
    def n(self) -> int:
        return self.inbox.n

    @property
    def is_read(self) -> bool:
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
        """Return the answers that can start. A prompt gets those that it would get alone, and if given again, more."""
        self.inbox.n, self.inbox.ids, earlier = n, ids, Counter[tuple[int, ...]]()
        for prompt in prompts:
            tokens = tuple(prompt.work.prompt_ids) if len(prompts) > 1 else ()
            for turn in range(earlier[tokens], earlier[tokens] + n):
                seed = (prompt.work.sampling.seed + turn * _SEED_STRIDE + 2**63) % 2**64 - 2**63
                self.answers.append(Answer(self.inbox, prompt, len(self.answers), seed))
            earlier[tokens] += n
        self._unfinished = len(self.answers)
        if self.sampling.HasField("logprobs"):
            share = _MOST_UNREAD_LOGPROBS // (len(self.answers) * (self.sampling.logprobs + 1))
            self.inbox.most_unread = min(max(share, _LEAST_UNREAD_TOKENS), MAX_UNREAD_TOKENS)
        if not self.sampling.HasField("prompt_logprobs"):
            return self.answers
        for first in self.answers[::n]:
            first.followers = self.answers[first.index + 1 : first.index + n]
        return self.answers[::n]

    async def pieces(self, are_shown: bool = True) -> AsyncIterator[tuple[Answer, Piece]]:
        """Each answer's last has a finish reason. A failure is raised after the pieces that came before it."""
        inbox, left_after_failure, loop = self.inbox, len(self.answers), asyncio.get_running_loop()
        while self._unfinished:
            if inbox.error is not None:
                if not (inbox.unread and left_after_failure):  # The other answers may still be growing.
                    raise inbox.error
                left_after_failure -= 1
            if inbox.unread:
                answer, piece = both = inbox.unread.popitem(last=False)
                answer.is_shown = are_shown
                if resume := answer.when_read:
                    answer.when_read = None
                    resume(answer)
                if piece.finish_reason:
                    self._unfinished -= 1
                yield both
            else:
                inbox.news = loop.create_future()
                await inbox.news

    def end(self) -> None:
        """Call it once no answer can get another piece."""
        error, self.inbox.error = self.inbox.error, None
        self.inbox.unread.clear()
        self.inbox.answers = []
        reasons = [answer.finish_reason for answer in self.answers]
        longest = max((answer.delivered for answer in self.answers), default=0)
        self.observation.end(self.usage, reasons, longest, error)
