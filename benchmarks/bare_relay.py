"""The least that aiohttp and grpc.aio can do to pass a worker's tokens on: a queue for each stream, and a write.

It has the router's event loop and JSON encoder. It has no tokenizer, checks, metrics or failover.
"""

import asyncio
import itertools
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
import msgspec
import uvloop
from aiohttp import web

from tokenyard.common.net.ports import allow_many_connections
from tokenyard.protocol import inference_pb2, inference_pb2_grpc, worker_pb2, worker_pb2_grpc
from tokenyard.router.grpc.server import ROOM_FOR_BURSTS


class _Relay(inference_pb2_grpc.InferenceServicer):
    def __init__(self, call: Any) -> None:
        self._call, self._ids, self._writing = call, itertools.count(), asyncio.Lock()
        self._queues: dict[int, asyncio.Queue[int]] = {}

    async def hand_out(self) -> None:
        async for frame in self._call:
            for request_id, token in zip(frame.ids, frame.token_ids, strict=True):
                self._queues[request_id].put_nowait(token)

    async def complete(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for token in self._tokens():
            chunk = {"object": "text_completion", "choices": [{"index": 0, "text": str(token), "finish_reason": None}]}
            await response.write(b"data: " + msgspec.json.encode(chunk) + b"\n\n")
        return response

    async def Generate(self, request: inference_pb2.GenerateRequest, context: Any) -> None:
        async for token in self._tokens():
            await context.write(inference_pb2.GenerateResponse(text=str(token), token_ids=[token]))

    async def _tokens(self) -> AsyncIterator[int]:
        queue = self._queues[request_id := next(self._ids)] = asyncio.Queue()
        async with self._writing:
            await self._call.write(worker_pb2.RequestBatch(requests=[{"id": request_id}]))
        while True:
            yield await queue.get()


async def _serve(worker: str) -> None:
    relay = _Relay(worker_pb2_grpc.WorkerStub(grpc.aio.insecure_channel(worker)).Stream())
    server, app = grpc.aio.server(options=ROOM_FOR_BURSTS), web.Application()
    inference_pb2_grpc.add_InferenceServicer_to_server(relay, server)
    grpc_port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    app.router.add_post("/v1/completions", relay.complete)
    await (runner := web.AppRunner(app, access_log=None)).setup()
    await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
    print(f"gRPC on {grpc_port}, HTTP on {runner.addresses[0][1]}.", flush=True)
    await relay.hand_out()


if __name__ == "__main__":
    allow_many_connections()
    uvloop.run(_serve(sys.argv[1]))
