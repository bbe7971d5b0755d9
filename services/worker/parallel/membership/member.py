"""A rank's or a machine's connection to the coordinator."""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator

import grpc

from ....protocol import group_pb2, group_pb2_grpc
from ..vitals import PULSE_SECONDS, PeerLost, Vitals

_FOLDER = "folder/"
_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # A pod's name resolves only once it runs.
]


def folder_key(machine: int) -> str:
    """Where a machine tells its ranks the model's folder, once the checkpoint there is whole."""
    return f"{_FOLDER}{machine}"


class Member:
    """Any thread may use it. `on_ruling` gets None when the connection has closed."""

    def __init__(
        self, address: str, join: group_pb2.Join, on_ruling: Callable[[group_pb2.Ruling | None], None] = lambda _: None
    ) -> None:
        self.vitals = Vitals()
        self._stub = group_pb2_grpc.GroupStub(grpc.insecure_channel(address, _OPTIONS))
        self._words: queue.SimpleQueue[group_pb2.Word] = queue.SimpleQueue()
        self._ended = False
        self._attempt = join.attempt if join.HasField("rank") else None
        self.say(group_pb2.Word(join=join))
        threading.Thread(target=self._attend, args=(on_ruling,), name="pulse", daemon=True).start()

    def say(self, word: group_pb2.Word) -> None:
        if self._attempt is not None:
            word.attempt = self._attempt
        self._words.put(word)

    def put(self, key: str, value: bytes) -> None:
        self._call(self._stub.Put, group_pb2.Entry(key=self._scoped(key), value=value))

    def get(self, key: str) -> bytes:
        with self.vitals:
            return self._call(self._stub.Get, group_pb2.Entry(key=self._scoped(key)))

    def _scoped(self, key: str) -> str:
        """Fresh ranks must not find what those before them left."""
        return key if key.startswith(_FOLDER) else f"{self._attempt}/{key}"

    def _call(self, method: Callable[..., group_pb2.Entry], entry: group_pb2.Entry) -> bytes:
        try:
            return method(entry, wait_for_ready=True).value
        except grpc.RpcError:
            raise PeerLost("its connection to machine 0 broke") from None

    def _attend(self, on_ruling: Callable[[group_pb2.Ruling | None], None]) -> None:
        with contextlib.suppress(grpc.RpcError):
            for ruling in self._stub.Attend(self._speak(), wait_for_ready=True):
                self._ended = ruling.ended
                on_ruling(ruling)
        on_ruling(None)

    def _speak(self) -> Iterator[group_pb2.Word]:
        while not self._ended:
            try:
                yield self._words.get(timeout=PULSE_SECONDS)
            except queue.Empty:
                yield group_pb2.Word(pulse=self.vitals.pulse(), attempt=self._attempt)
