"""Sends a worker the images that it asks for. They go beside its stream, so that they hold up no request."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import grpc

from ...common.errors import RequestError, internal
from ..records.answer import Answer
from .link import CONNECTION_CODES


class ImageSender:
    """It lasts for one stream."""

    def __init__(self, channel: grpc.aio.Channel, metadata: tuple[tuple[str, str], ...]) -> None:
        self._put_image: Any = channel.unary_unary("/tokenyard.v1.Worker/PutImage")  # It takes serialized images.
        self._metadata = metadata
        self._wanted: dict[bytes, None] = {}  # The hashes of the images to send, in order.
        self._wake = asyncio.Event()

    def want(self, hashes: Iterable[bytes]) -> None:
        self._wanted |= dict.fromkeys(hashes)
        self._wake.set()

    async def run(self, answers: Mapping[int, Answer], fail: Callable[[Answer, RequestError], None]) -> None:
        """Send one at a time, since gRPC copies each. Skip those that none of the worker's `answers` has by then."""
        while await self._wake.wait():
            self._wake.clear()
            while self._wanted:
                del self._wanted[name := next(iter(self._wanted))]
                if not (users := [answer for answer in answers.values() if name in answer.prompt.images]):
                    continue
                try:
                    await self._put_image(users[0].prompt.images[name], metadata=self._metadata)
                except grpc.aio.AioRpcError as error:
                    if error.code() in CONNECTION_CODES:
                        raise
                    reason = f"the worker did not take an image ({error.code().name})"
                    for answer in users:
                        fail(answer, internal(reason))
