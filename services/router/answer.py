"""The router's record of one live request."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from ..common.errors import Failure, RequestError
from ..protocol import inference_pb2, tokenizer_pb2, worker_pb2
from .observation import Observation

MAX_UNREAD_TOKENS = 1024  # An answer whose reader is further behind is paused.


@dataclass(slots=True)
class Piece:
    """A stretch of an answer."""

    token_ids: list[int] = field(default_factory=list)
    logprobs: list[inference_pb2.TokenLogprobs] = field(default_factory=list)
    text: str = ""
    finish_reason: str = ""

    def extend(self, later: "Piece") -> None:
        self.token_ids += later.token_ids
        self.logprobs += later.logprobs
        self.text += later.text
        self.finish_reason = later.finish_reason

    def each_logprob(self) -> list[inference_pb2.Logprob]:
        return [logprob for entry in self.logprobs for logprob in (entry.chosen, *entry.top)]


class Answer:
    """`work`, `opening` and `generated` are all that another worker and tokenizer need to go on with it."""

    def __init__(
        self,
        work: worker_pb2.WorkRequest,
        opening: tokenizer_pb2.OpenAnswer,
        model: str,
        text_rules: str,
        observation: Observation,
    ) -> None:
        self.id, self.work, self.opening, self.model = work.id, work, opening, model
        self.text_rules = text_rules  # Those of the tokenizer that encoded the prompt. Only the same can decode.
        self.observation = observation
        self.rank = (work.priority, work.id)  # The lowest goes first.
        self.generated: list[int] = []  # As the workers sent them, which may be past a stop string.
        self.delivered = 0  # How many of them have their text.
        self.finish_reason = ""
        self.cached_tokens = 0
        self.block_hashes: list[bytes] = []

        self.attempt = 0  # How many times it has been sent to a worker.
        self.fingerprint = ""  # The last of those workers'.
        self.crashes = 0  # Of workers that held it, since it last proved harmless.
        self.trial_from: int | None = None  # Its length when its worker began to run it alone.
        self.heard_at = 0.0  # When its last token came.
        self.when_read: Callable[[Answer], None] | None = None  # Called once, when the reader has caught up.

        self._unread: Piece | None = None
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    @property
    def needs(self) -> str:
        """The fingerprint that a worker must have to take it. Empty for any."""
        return self.fingerprint if self.generated else ""

    @property
    def failure(self) -> Failure | None:
        return self._error.failure if self._error and not self.finish_reason else None

    @property
    def usage(self) -> inference_pb2.Usage:
        prompt = len(self.work.prompt_ids)
        return inference_pb2.Usage(
            prompt_tokens=prompt,
            completion_tokens=self.delivered,
            total_tokens=prompt + self.delivered,
            cached_tokens=self.cached_tokens,
        )

    def deliver(self, piece: Piece) -> bool:
        """Pieces that the client has not read yet are joined, and cost it one write.

        True means that the worker should stop: the answer is whole, or its reader is too far behind.
        """
        self.delivered += len(piece.token_ids)
        self.finish_reason = piece.finish_reason
        self._changed.set()
        if self._unread is None:
            self._unread = piece
            return bool(piece.finish_reason)
        self._unread.extend(piece)
        return bool(piece.finish_reason) or len(self._unread.token_ids) > MAX_UNREAD_TOKENS

    def fail(self, error: RequestError) -> None:
        self._error = self._error or error
        self._changed.set()

    async def pieces(self) -> AsyncIterator[Piece]:
        """The last has a finish reason. A failure is raised after the pieces that came before it."""
        while True:
            if (piece := self._unread) is not None:
                self._unread = None
                if resume := self.when_read:
                    self.when_read = None
                    resume(self)
                yield piece
                if piece.finish_reason:
                    return
            elif self._error is not None:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()
