"""The router's record of one live request."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from ..common.errors import RequestError
from ..protocol import inference_pb2, tokenizer_pb2, worker_pb2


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
    """`work`, `opening` and `generated` are all that another worker and tokenizer would need to go on with it."""

    def __init__(self, work: worker_pb2.WorkRequest, opening: tokenizer_pb2.OpenAnswer, model: str) -> None:
        self.id, self.work, self.opening, self.model = work.id, work, opening, model
        self.generated: list[int] = []  # As the worker sent them, which may be past a stop string.
        self.cached_tokens = 0
        self._delivered = 0
        self._unread: Piece | None = None
        self._error: RequestError | None = None
        self._changed = asyncio.Event()

    @property
    def usage(self) -> inference_pb2.Usage:
        prompt = len(self.work.prompt_ids)
        return inference_pb2.Usage(
            prompt_tokens=prompt,
            completion_tokens=self._delivered,
            total_tokens=prompt + self._delivered,
            cached_tokens=self.cached_tokens,
        )

    def deliver(self, piece: Piece) -> None:
        """Pieces that the client has not read yet are joined, and cost it one write."""
        self._delivered += len(piece.token_ids)
        if self._unread is None:
            self._unread = piece
        else:
            self._unread.extend(piece)
        self._changed.set()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self._changed.set()

    async def pieces(self) -> AsyncIterator[Piece]:
        """The last has a finish reason. A failure is raised after the pieces that came before it."""
        while True:
            if (piece := self._unread) is not None:
                self._unread = None
                yield piece
                if piece.finish_reason:
                    return
            elif self._error is not None:
                raise self._error
            else:
                self._changed.clear()
                await self._changed.wait()
