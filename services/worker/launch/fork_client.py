"""Starts the fork server, and asks it for ranks. fork_server.py describes the requests."""

import json
import os
import signal
import socket
import sys
from collections.abc import Mapping

from ...supervision.children.child import Child, Events
from ...supervision.children.launching import Launch, Launched, Streams, spawn
from . import fork_server
from .fork_server import NUMBER

CAN_FORK = sys.platform == "linux"  # macOS's system libraries do not survive a fork.


class ForkClient:
    """The server can fork once `server` has reported that it is ready."""

    def __init__(self, events: Events) -> None:
        self.server = Child("parent of the ranks", events, spawn(fork_server.__name__))

    def fork(self, name: str, env: Mapping[str, str]) -> Launch:
        """The launch raises OSError if the server has ended."""
        request = json.dumps([name, dict(env)]).encode()
        return lambda streams: self._request(request, streams)

    def wake(self) -> None:
        """Call this before waiting for the server, in case it was suspended."""
        self.server.send_signal(signal.SIGCONT)

    def _request(self, request: bytes, streams: Streams) -> Launched:
        connection, (status_pipe, its_end) = self.server.channel.connection, os.pipe()
        self.wake()
        socket.send_fds(connection, [NUMBER.pack(len(request))], [streams.output, streams.channel, its_end])
        os.close(its_end)
        connection.sendall(request)
        if not (pid := os.read(status_pipe, NUMBER.size)):
            raise OSError("the fork server has ended")

        def wait() -> int:
            with os.fdopen(status_pipe, "rb") as pipe:
                status = pipe.read(NUMBER.size)
            return NUMBER.unpack(status)[0] if status else -signal.SIGKILL  # The rank died with the server.

        return Launched(NUMBER.unpack(pid)[0], wait)
