"""A rank's or a machine's connection to the coordinator. It sends heartbeats, and is a client of the store."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

import grpc

from ....common.lifecycle.heartbeat import HEARTBEAT_SECONDS, Heart
from ....protocol import group_pb2, group_pb2_grpc

_FOLDER = "folder/"
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # A pod's name resolves only once it runs.
]

# Called on the member's own thread with each answer of the coordinator's, and with None when the connection closes.
OnState = Callable[[group_pb2.GroupState | None], None]


class PeerLost(Exception):
    """An exchange with another process failed. The cause is usually in that process, whose machine will report it."""


def folder_key(machine: int) -> str:
    """The key under which a machine gives its ranks the model's location, once it has fetched the checkpoint."""
    return f"{_FOLDER}{machine}"


class Member:
    """Any thread may use it."""

    def __init__(self, address: str, join: group_pb2.Join, heart: Heart, on_state: OnState = lambda _: None) -> None:
        self.heart = heart
        self._stub = group_pb2_grpc.GroupStub(grpc.insecure_channel(address, _OPTIONS))
        self._outbox: queue.Queue[group_pb2.MemberMessage] = queue.Queue()
        self._ended = False
        self._attempt = join.attempt if join.HasField("rank") else None
        self.send(group_pb2.MemberMessage(join=join))
        threading.Thread(target=self._attend, args=(on_state,), name="member", daemon=True).start()

    def send(self, message: group_pb2.MemberMessage) -> None:
        if self._attempt is not None:
            message.attempt = self._attempt
        self._outbox.put(message)

    def put(self, key: str, value: bytes) -> None:
        self._call(self._stub.Put, group_pb2.Entry(key=self._scoped(key), value=value))

    def get(self, key: str) -> bytes:
        """Wait until the key has a value."""
        with self.heart.waiting():
            return self._call(self._stub.Get, group_pb2.Entry(key=self._scoped(key)))

    def _scoped(self, key: str) -> str:
        """The ranks of a new attempt must not find the values of an earlier one."""
        return key if key.startswith(_FOLDER) else f"{self._attempt}/{key}"

    def _call(self, method: Callable[..., group_pb2.Entry], entry: group_pb2.Entry) -> bytes:
        try:
            return method(entry, wait_for_ready=True).value
        except grpc.RpcError:
            raise PeerLost("its connection to machine 0 broke") from None

    def _attend(self, on_state: OnState) -> None:
        with contextlib.suppress(grpc.RpcError):
            for state in self._stub.Attend(self._messages(), wait_for_ready=True):
                self._ended = state.ended
                on_state(state)
        on_state(None)

    def _messages(self) -> Iterator[group_pb2.MemberMessage]:
        while not self._ended:
            try:
                yield self._outbox.get(timeout=HEARTBEAT_SECONDS)
            except queue.Empty:
                yield group_pb2.MemberMessage(heartbeat=self.heart.read(), attempt=self._attempt)
