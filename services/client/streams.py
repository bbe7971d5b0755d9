"""Answers as they arrive, and joined."""

import asyncio
from collections.abc import Iterable
from typing import Any, Self

import grpc

from ..protocol.common_pb2 import ToolCall
from ..protocol.inference_pb2 import GenerateResponse
from .errors import closed, translated


class _Pieces:
    def __init__(self, call: Any, count: int) -> None:
        self._call, self._count = call, count
        self._pieces: list[GenerateResponse] = []

    def answers(self) -> list[GenerateResponse]:
        """What has been read so far, joined: one for each of the `n` answers."""
        answers = [_join(index, [each for each in self._pieces if each.index == index]) for index in range(self._count)]
        if self._pieces and self._pieces[-1].HasField("usage"):
            for answer in answers:
                answer.usage.CopyFrom(self._pieces[-1].usage)
        return answers

    def close(self) -> None:
        """Stop the server's work on it."""
        self._call.cancel()


class Stream(_Pieces):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> GenerateResponse:
        with translated():
            piece = next(self._call, None)
        if piece is None:
            raise StopIteration
        self._pieces.append(piece)
        return self._pieces[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Pieces):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> GenerateResponse:
        if (piece := await outcome(self._call.read())) is grpc.aio.EOF:
            raise StopAsyncIteration
        self._pieces.append(piece)
        return self._pieces[-1]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()


async def outcome(call: Any) -> Any:
    """gRPC reports a closed call as if the task that awaits it had been cancelled."""
    try:
        with translated():
            return await call
    except asyncio.CancelledError:
        if (task := asyncio.current_task()) and task.cancelling():
            raise
        raise closed() from None


def _join(index: int, pieces: list[GenerateResponse]) -> GenerateResponse:
    last = pieces[-1] if pieces else GenerateResponse()
    stop_reason: dict[str, Any] = {kind: getattr(last, kind)} if (kind := last.WhichOneof("stop_reason")) else {}
    return GenerateResponse(
        index=index,
        fingerprint=last.fingerprint,
        **stop_reason,
        text="".join(piece.text for piece in pieces),
        reasoning="".join(piece.reasoning for piece in pieces),
        finish_reason="".join(piece.finish_reason for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=[entry for piece in pieces for entry in piece.logprobs],
        prompt_logprobs=[entry for piece in pieces for entry in piece.prompt_logprobs],
        tool_calls=_join_calls(part for piece in pieces for part in piece.tool_calls),
    )


def _join_calls(parts: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = {}
    for part in parts:
        calls.setdefault(part.index, []).append(part)
    return [
        ToolCall(index=index, id=own[0].id, name=own[0].name, arguments="".join(part.arguments for part in own))
        for index, own in sorted(calls.items())
    ]
