"""Machine 0's gRPC service for its group: the watch, and a store.

It stands in for torch's TCPStore, which would need torch in this light process, and tries IPv6 first.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from ....common.errors import Diagnosis
from ....common.net.ports import cannot_listen, check_port, join_address
from ....protocol import group_pb2, group_pb2_grpc
from ..vitals import PULSE_SECONDS
from .failure_attribution import Watch, Who

_SECONDS_TO_TELL_ALL = 4 * PULSE_SECONDS


class Coordinator(group_pb2_grpc.GroupServicer):
    def __init__(self, watch: Watch, members: int, host: str, port: int) -> None:
        self._watch, self._changed = watch, threading.Condition()
        self._values: dict[str, bytes] = {}
        self._untold: set[Who] = set()  # Machines that do not know of the end.
        # A member holds a thread while it attends, and another while it waits for a key.
        self._server = grpc.server(ThreadPoolExecutor(2 * members + 8), options=[("grpc.so_reuseport", 0)])
        group_pb2_grpc.add_GroupServicer_to_server(self, self._server)
        check_port(host, port, "--master-port")
        try:
            self.port = self._server.add_insecure_port(join_address(host, port))
        except RuntimeError as error:
            raise cannot_listen(host, port, "--master-port", error) from None
        self._server.start()
        threading.Thread(target=self._keep_time, name="watch", daemon=True).start()

    def close(self) -> None:
        """End the group, if nothing has yet, and give the other machines a moment to hear of it."""
        with self._changed:
            self._watch.end(None)
            self._changed.wait_for(lambda: not self._untold, _SECONDS_TO_TELL_ALL)

    def await_machines(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._watch.ruling.missing_machines, seconds)

    def Attend(self, words: Iterator[group_pb2.Word], context: grpc.ServicerContext) -> Iterator[group_pb2.Ruling]:
        join = next(words).join
        kind = join.WhichOneof("member") or "rank"
        who = Who(kind, getattr(join, kind))
        with self._changed:
            if join.HasField("failure") and who.number in self._watch.ruling.missing_machines:
                self._watch.end(Diagnosis.from_proto(join.failure))
            refusal = self._watch.join(who, join.terms, join.variables, join.attempt)
            if kind == "machine" and not refusal:
                self._untold.add(who)
            self._changed.notify_all()
        if refusal:
            yield group_pb2.Ruling(ended=True, diagnosis=refusal.message)
            return
        try:
            yield self._ruling()
            for word in words:
                with self._changed:
                    self._watch.hear(who, word)
                yield self._ruling()
        except grpc.RpcError:
            pass
        finally:
            with self._changed:
                self._watch.lose(who, join.attempt)
                self._untold.discard(who)
                self._changed.notify_all()

    def Put(self, entry: group_pb2.Entry, context: grpc.ServicerContext) -> group_pb2.Entry:
        with self._changed:
            self._values[entry.key] = entry.value
            self._changed.notify_all()
        return group_pb2.Entry()

    def Get(self, entry: group_pb2.Entry, context: grpc.ServicerContext) -> group_pb2.Entry:
        with self._changed:
            while entry.key not in self._values and context.is_active():
                self._changed.wait(1)
            return group_pb2.Entry(value=self._values.get(entry.key))

    def _ruling(self) -> group_pb2.Ruling:
        copy = group_pb2.Ruling()
        with self._changed:
            copy.CopyFrom(self._watch.ruling)
        return copy

    def _keep_time(self) -> None:
        while not self._watch.ruling.ended:
            time.sleep(PULSE_SECONDS)
            with self._changed:
                self._watch.tick()
