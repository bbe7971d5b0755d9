"""Runs many requests at once for a caller that is not asynchronous, also in a notebook, whose event loop is running."""

import asyncio
import concurrent.futures
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from ...common.errors import Diagnosis
from ..server.connection import Connection
from ..server.private_server import PrivateServer

T = TypeVar("T")
R = TypeVar("R")
Json = dict[str, Any]


def run_all(
    server: PrivateServer,
    call: Callable[[Connection, T], Awaitable[R]],
    items: Sequence[T],
    name: str = "",
    on_result: Callable[[], object] = lambda: None,
    at_once: int = 0,
) -> list[R]:
    """Call `call` for each item. The first failure, or Ctrl-C, cancels the rest. An error names its item as name[N]."""
    results: dict[int, R] = {}
    waiting = enumerate(items)

    async def work(connection: Connection) -> None:
        for index, item in waiting:
            try:
                results[index] = await call(connection, item)
            except ValueError as error:
                raise ValueError(f"{name}[{index}]: {error}" if name else str(error)) from None
            on_result()

    async def run() -> None:
        try:
            async with Connection(server) as connection, asyncio.TaskGroup() as group:
                for _ in range(min(len(items), at_once or server.usual_requests_in_flight)):
                    group.create_task(work(connection))
        except ExceptionGroup as failures:
            first = failures.exceptions[0]
            raise (RuntimeError(str(first)) if isinstance(first, Diagnosis) else first) from None

    _run_on_a_thread(run())
    return [results[index] for index in range(len(items))]


async def post(connection: Connection, path: str, body: Json) -> Json:
    """Raises ValueError if the request is at fault, and RuntimeError if the server is."""
    reply = await connection.post(path, msgspec.json.encode(body, enc_hook=_as_json))
    if reply.status != 200:
        raise (ValueError if reply.status < 500 else RuntimeError)(reply.error()[1])
    answer: Json = msgspec.json.decode(reply.body)
    return answer


def _as_json(value: Any) -> Any:
    """Numbers and ids often come from numpy or torch."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    raise ValueError(f"a value of the type {type(value).__name__} cannot be sent to the model")


def _run_on_a_thread(work: Coroutine[Any, Any, None]) -> None:
    stop = concurrent.futures.Future[None]()

    async def run_until_stopped() -> None:
        task = asyncio.create_task(work)
        await asyncio.wait([task, asyncio.wrap_future(stop)], return_when=asyncio.FIRST_COMPLETED)
        task.cancel()
        await task

    with concurrent.futures.ThreadPoolExecutor(1, "tokenyard requests") as pool:
        try:
            pool.submit(asyncio.run, run_until_stopped()).result()
        finally:
            stop.set_result(None)
