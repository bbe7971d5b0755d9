"""Gathers a request's answers for a response that is not streamed, in as little memory as they need."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from ..common.errors import RequestError
from ..common.requests.limits import MAX_RESPONSE_BYTES
from ..protocol.inference_pb2 import GenerateResponse, TokenLogprobs
from .answer import Answer, Generation, Piece

_BYTES_A_TOKEN = 64  # Its id, in two of Python's lists.
_BYTES_A_STRING = 64


class _PackedLogprobs:
    """Serialized. As messages, they would keep alive every frame that one of them came in."""

    def __init__(self) -> None:
        self._packs: list[bytes] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for pack in self._packs:
            yield from GenerateResponse.FromString(pack).logprobs

    def add(self, entries: list[TokenLogprobs]) -> int:
        self._packs.append(GenerateResponse(logprobs=entries).SerializeToString())
        self._count += len(entries)
        return len(self._packs[-1]) + _BYTES_A_STRING


class _Whole:
    def __init__(self) -> None:
        self._rest, self._logprobs = Piece(), _PackedLogprobs()
        self._texts, self._thoughts = list[str](), list[str]()

    def add(self, piece: Piece) -> int:
        """Return about how many bytes it takes."""
        size = _BYTES_A_TOKEN * len(piece.token_ids) + _BYTES_A_STRING + len(piece.text) + len(piece.reasoning)
        self._texts.append(piece.text)
        if piece.reasoning:
            self._thoughts.append(piece.reasoning)
        self._rest.extend(Piece(piece.token_ids, finish_reason=piece.finish_reason, tool_calls=piece.tool_calls))
        return size + self._logprobs.add(piece.logprobs) if piece.logprobs else size

    def joined(self) -> Piece:
        """Its logprobs can only be counted and iterated over."""
        text, reasoning = "".join(self._texts), "".join(self._thoughts)
        return replace(self._rest, text=text, reasoning=reasoning, logprobs=cast(Any, self._logprobs))


async def gather_wholes(generation: Generation) -> list[Piece]:
    """One for each answer, in order."""
    wholes, size = defaultdict[Answer, _Whole](_Whole), 0
    async for answer, piece in generation.pieces(are_shown=False):
        added = wholes[answer].add(piece)
        if (size := size + added) > MAX_RESPONSE_BYTES:
            reason = f"these answers pass the {MAX_RESPONSE_BYTES >> 20} MiB that one response may hold; set it to true"
            raise RequestError("stream", reason)
        generation.claim.grow(added)
    return [wholes.pop(answer).joined() for answer in generation.answers]
