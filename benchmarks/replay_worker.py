"""A worker with no model: `replay_worker STREAMS RATE`.

Once it holds STREAMS requests, each step gives every one a token, at RATE tokens a second in all.
"""

import asyncio
import random
import sys
from collections.abc import AsyncIterator
from typing import Any

import grpc
import uvloop

from tokenyard.common.lifecycle.heartbeat import HEARTBEAT_SECONDS
from tokenyard.common.net.rpc import SERVER_OPTIONS
from tokenyard.protocol import worker_pb2_grpc
from tokenyard.protocol.worker_pb2 import RequestBatch, StepFrame, WorkerInfo

from .workloads import MODEL, VOCAB_SIZE

_ROOM = 1 << 20


class _Replayer(worker_pb2_grpc.WorkerServicer):
    def __init__(self, streams: int, rate: int) -> None:
        self._streams, self._seconds_a_step = streams, streams / rate

    async def Stream(self, batches: AsyncIterator[RequestBatch], context: Any) -> None:
        positions: dict[int, int] = {}

        async def listen() -> None:
            async for batch in batches:
                positions.update((request.id, 0) for request in batch.requests)

        model = {"names": [MODEL], "max_model_len": _ROOM, "vocab_size": VOCAB_SIZE, "fingerprint": "replay"}
        frame = StepFrame(info=WorkerInfo(model=model, block_size=16, source=MODEL))
        listener, loop = asyncio.create_task(listen()), asyncio.get_running_loop()
        due = loop.time()
        while not listener.done():
            frame.credit.sequences, frame.credit.blocks, frame.credit.received = _ROOM, _ROOM, len(positions)
            await context.write(frame)
            await asyncio.sleep(min(due - loop.time(), HEARTBEAT_SECONDS))
            frame = StepFrame()
            if loop.time() >= due:
                due = loop.time() + self._seconds_a_step
                frame = _step(positions) if len(positions) == self._streams else frame


def _step(positions: dict[int, int]) -> StepFrame:
    count = len(positions)
    frame = StepFrame(ids=positions, positions=positions.values(), attempts=[0] * count, counts=[1] * count)
    frame.token_ids.extend(random.choices(range(1000, 20000), k=count))
    positions.update([(request_id, position + 1) for request_id, position in positions.items()])
    return frame


async def _serve(streams: int, rate: int) -> None:
    server = grpc.aio.server(options=SERVER_OPTIONS)
    worker_pb2_grpc.add_WorkerServicer_to_server(_Replayer(streams, rate), server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    print(f"listens on 127.0.0.1:{port} ", flush=True)
    await server.wait_for_termination()


if __name__ == "__main__":
    uvloop.run(_serve(*map(int, sys.argv[1:])))
