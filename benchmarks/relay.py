"""The router's processor time for each token, against a bare relay's: `python -m benchmarks.relay`.

Both read from workers that replay tokens, slowly enough that each token is a message of its own. The router also has a
real tokenizer. Both run at once, so the machine's noise hits both. Only the time with all streams open counts.
"""

import argparse
import asyncio
import contextlib
import json
import sys
from collections.abc import AsyncIterator, Callable

import grpc
import psutil
import uvloop

from tests.support.servers import Front, Processes
from tokenyard.common.net.ports import allow_many_connections
from tokenyard.protocol.inference_pb2 import GenerateRequest

from .table import Row, at_most
from .workloads import MODEL, model_folder

_STREAMS, _TOKENS_PER_SECOND, _MOST_TOKENS, _TARGET = 512, 4000, 100_000, 1.5

Stream = Callable[[Front, grpc.aio.Channel], AsyncIterator[int]]  # How many messages each read brought.


async def _http_stream(front: Front, _: grpc.aio.Channel) -> AsyncIterator[int]:
    body = json.dumps({"prompt": "Hello", "stream": True, "max_tokens": _MOST_TOKENS})
    reader, writer = await asyncio.open_connection("127.0.0.1", front.http_port)
    with contextlib.closing(writer):
        head = f"POST /v1/completions HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write((head + body).encode())
        if b" 200 " not in (status := await reader.readline()):
            raise RuntimeError(f"a request got {status!r}")
        while data := await reader.read(1 << 16):
            yield data.count(b"data: ")


async def _grpc_stream(_: Front, channel: grpc.aio.Channel) -> AsyncIterator[int]:
    request = GenerateRequest(prompt="Hello", sampling={"max_tokens": _MOST_TOKENS})
    call = channel.unary_stream("/tokenyard.v1.Inference/Generate")(request.SerializeToString())
    while await call.read() is not grpc.aio.EOF:
        yield 1


async def _microseconds(fronts: list[Front], stream: Stream, streams: int, seconds: float) -> list[float]:
    messages, channels = dict.fromkeys(fronts, 0), [grpc.aio.insecure_channel(each.grpc_address) for each in fronts]

    async def read(front: Front, channel: grpc.aio.Channel) -> None:
        async for count in stream(front, channel):
            messages[front] += count
        raise RuntimeError("a stream ended early")

    def look() -> list[tuple[float, int]]:
        return [(sum(psutil.Process(each.process.popen.pid).cpu_times()[:2]), messages[each]) for each in fronts]

    async with asyncio.TaskGroup() as group:
        readers = [group.create_task(read(*own)) for own in zip(fronts, channels, strict=True) for _ in range(streams)]
        while min(messages.values()) < 2 * streams:  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        before = look()
        await asyncio.sleep(seconds)
        after = look()
        for reader in readers:
            reader.cancel()
    await asyncio.gather(*(channel.close() for channel in channels))
    return [1e6 * (end[0] - start[0]) / (end[1] - start[1]) for start, end in zip(before, after, strict=True)]


def _measure(stream: Stream, streams: int, seconds: float) -> list[float]:
    """The router's microseconds, and the bare relay's."""
    with Processes() as processes:
        program = (sys.executable, "-m", "benchmarks.replay_worker")
        workers = [processes.start(streams, _TOKENS_PER_SECOND, program=program) for _ in range(2)]
        ours, theirs = (worker.expect(r"listens on (\S+) ")[1] for worker in workers)
        router = processes.router(processes.service("tokenizer", MODEL, "--port=0").address, ours)
        bare = processes.start(theirs, program=(sys.executable, "-m", "benchmarks.bare_relay"))
        grpc_port, http_port = bare.expect(r"gRPC on (\d+), HTTP on (\d+)\.").groups()
        router.await_health(200)
        return uvloop.run(_microseconds([router, Front(bare, http_port, grpc_port)], stream, streams, seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=15, help="for each figure")
    seconds = parser.parse_args().seconds
    model_folder()
    allow_many_connections()
    for api, library, stream in (("HTTP", "aiohttp", _http_stream), ("gRPC", "grpc.aio", _grpc_stream)):
        (ours, bare), (many, _) = (_measure(stream, streams, seconds) for streams in (_STREAMS, 10 * _STREAMS))
        what = f"The router's time a token, {api}, {_STREAMS} streams"
        print(Row(what, f"{ours:.1f} µs", f"bare {library}: {bare:.1f} µs", "", *at_most(ours / bare, _TARGET)))
        what = f"The same with {10 * _STREAMS:,} streams"
        print(Row(what, f"{many:.1f} µs", "the row above", "", *at_most(many / ours, _TARGET)), flush=True)


if __name__ == "__main__":
    main()
