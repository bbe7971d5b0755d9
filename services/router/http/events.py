"""Server-sent events, as bytes."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.json import encode

from ..answer import Answer, Piece
from .declarations import Json
from .long_json import fragments
from .responses import Responder


def event(body: Json) -> bytes:
    return b"data: " + encode(body) + b"\n\n"


def long_events(bodies: Iterable[Json]) -> Iterator[bytes]:
    for body in bodies:
        yield b"data: "
        yield from fragments(body)
        yield b"\n\n"


class PieceEvents:
    """Most pieces are only more text. One answer's events then differ in nothing else, so the rest is encoded once."""

    def __init__(self, responder: Responder[Any]) -> None:
        self._responder = responder
        self._around_text: dict[Answer, tuple[bytes, bytes]] = {}

    def of(self, answer: Answer, piece: Piece) -> bytes | Iterator[bytes]:
        around = self._around_text.get(answer)
        if around and not (piece.finish_reason or piece.reasoning or piece.tool_calls):
            return encode(piece.text).join(around)
        is_long = len(answer.prompt_logprobs) + len(piece.logprobs) > 1
        parts = long_events(self._responder.chunks(answer, piece))
        if not (around or self._responder.tells_of_tokens):
            (sample,) = self._responder.chunks(answer, Piece(text="?"))
            before, _, after = event(sample).rpartition(b'"?"')  # No other string follows the text.
            self._around_text[answer] = before, after
        return parts if is_long else b"".join(parts)
