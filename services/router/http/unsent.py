"""Finds bytes that were written to HTTP clients, but have not left this machine yet."""

import asyncio
import contextlib
import fcntl
import termios

from aiohttp import web

_POLL_SECONDS = 0.02
_ZERO_INT = bytes(4)


async def await_sent(runner: web.AppRunner, seconds: float) -> None:
    """Wait for the buffers to empty. A handler ends once its response is buffered, and an exit would lose that."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            empty_polls = 0
            while empty_polls < 2:  # The kernel's queue may run dry for a moment before it is filled again.
                await asyncio.sleep(_POLL_SECONDS)
                transports = [each.transport for each in runner.server.connections] if runner.server else []
                empty_polls = 0 if any(map(has_unsent, filter(None, transports))) else empty_polls + 1


def has_unsent(transport: asyncio.Transport) -> bool:
    """A TLS transport does not count the buffer beneath it, so the kernel is asked too."""
    with contextlib.suppress(OSError, ValueError):
        connection = transport.get_extra_info("socket")
        if connection and fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, _ZERO_INT) != _ZERO_INT:
            return True
    return transport.get_write_buffer_size() > 0
