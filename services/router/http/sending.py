"""What has been written to HTTP clients, and has not reached them."""

import asyncio
import contextlib
import fcntl
import termios

from aiohttp import web

_SECONDS_BETWEEN_LOOKS = 0.02
_NOTHING = bytes(4)


async def await_sent(runner: web.AppRunner, seconds: float) -> None:
    """A response counts as written once it is in a buffer, which would end with the process."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            quiet_looks = 0
            while quiet_looks < 2:  # The kernel's queue may run dry for a moment before it is filled again.
                await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
                transports = [each.transport for each in runner.server.connections] if runner.server else []
                quiet_looks = 0 if any(map(_has_unsent, filter(None, transports))) else quiet_looks + 1


def _has_unsent(transport: asyncio.Transport) -> bool:
    """A TLS transport does not count the buffer beneath it, so the kernel is asked too."""
    with contextlib.suppress(OSError, ValueError):
        connection = transport.get_extra_info("socket")
        if connection and fcntl.ioctl(connection.fileno(), termios.TIOCOUTQ, _NOTHING) != _NOTHING:
            return True
    return transport.get_write_buffer_size() > 0
