"""Iterators over a call's deltas, which can also join them into whole answers."""

import asyncio
from collections.abc import Iterable
from typing import Any, Self

import grpc

from ..protocol.common_pb2 import ToolCall
from ..protocol.inference_pb2 import GenerateResponse
from .errors import closed, translated


class _Deltas:
    def __init__(self, call: Any, count: int) -> None:
        self._call, self._count = call, count
        self._deltas: list[GenerateResponse] = []

    def answers(self) -> list[GenerateResponse]:
        """What has been read so far, joined: one for each of the `n` answers."""
        answers = [_join(index, [each for each in self._deltas if each.index == index]) for index in range(self._count)]
        if self._deltas and self._deltas[-1].HasField("usage"):
            for answer in answers:
                answer.usage.CopyFrom(self._deltas[-1].usage)
        return answers

    def close(self) -> None:
        """Cancel the request on the server."""
        self._call.cancel()


class Stream(_Deltas):
    def __iter__(self) -> Self:
        return self

    def __next__(self) -> GenerateResponse:
        with translated():
            delta = next(self._call, None)
        if delta is None:
            raise StopIteration
        self._deltas.append(delta)
        return self._deltas[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncStream(_Deltas):
    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> GenerateResponse:
        if (delta := await outcome(self._call.read())) is grpc.aio.EOF:
            raise StopAsyncIteration
        self._deltas.append(delta)
        return self._deltas[-1]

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


def _join(index: int, deltas: list[GenerateResponse]) -> GenerateResponse:
    last = deltas[-1] if deltas else GenerateResponse()
    stop_reason: dict[str, Any] = {kind: getattr(last, kind)} if (kind := last.WhichOneof("stop_reason")) else {}
    return GenerateResponse(
        index=index,
        fingerprint=last.fingerprint,
        **stop_reason,
        text="".join(delta.text for delta in deltas),
        reasoning="".join(delta.reasoning for delta in deltas),
        finish_reason="".join(delta.finish_reason for delta in deltas),
        token_ids=[token for delta in deltas for token in delta.token_ids],
        logprobs=[entry for delta in deltas for entry in delta.logprobs],
        prompt_logprobs=[entry for delta in deltas for entry in delta.prompt_logprobs],
        tool_calls=_join_calls(part for delta in deltas for part in delta.tool_calls),
    )


def _join_calls(parts: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, list[ToolCall]] = {}
    for part in parts:
        calls.setdefault(part.index, []).append(part)
    return [
        ToolCall(index=index, id=own[0].id, name=own[0].name, arguments="".join(part.arguments for part in own))
        for index, own in sorted(calls.items())
    ]
