"""The private socket between a parent and its child. Reports go up, and instructions come down: see report.proto."""

import contextlib
import queue
import socket
import struct
import threading
from collections.abc import Iterator
from typing import TypeVar

from google.protobuf.message import Message

from ...protocol import report_pb2

M = TypeVar("M", bound=Message)

_LENGTH = struct.Struct("<I")


class Channel:
    """Either end. Any thread may send, and one may receive."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection, self._sending = connection, threading.Lock()

    def send(self, message: Message) -> None:
        """If the other process has ended, the message is dropped. Each side learns of that in another way."""
        body = message.SerializeToString()
        with self._sending, contextlib.suppress(OSError):
            self.connection.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self, kind: type[M]) -> Iterator[M]:
        """Yield messages until the other process ends, even if it ends in the middle of one."""
        with contextlib.suppress(ConnectionError), self.connection.makefile("rb") as stream:
            while len(header := stream.read(_LENGTH.size)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(header)
                if len(body := stream.read(length)) == length:
                    yield kind.FromString(body)


class Parent:
    """A child's view of the process that started it. A thread receives the parent's instructions."""

    def __init__(self, fd: int) -> None:
        self.load_permit = threading.Event()
        self._channel = Channel(socket.socket(fileno=fd))
        self._payloads: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        threading.Thread(target=self._listen, name="instructions", daemon=True).start()

    def send(self, report: report_pb2.Report) -> None:
        self._channel.send(report)

    def wait_for_payload(self) -> bytes:
        return self._payloads.get()

    def _listen(self) -> None:
        for instruction in self._channel.receive(report_pb2.Instruction):
            if instruction.load_permit:
                self.load_permit.set()
            if instruction.HasField("payload"):
                self._payloads.put(instruction.payload)
