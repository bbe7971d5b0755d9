"""The gRPC service that machine 0 runs for its group. It takes the members' heartbeats, and has a key-value store.

The store stands in for torch's TCPStore, which would need torch in this light process, and which tries IPv6 first.
"""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from ....common.errors import Diagnosis
from ....common.lifecycle.heartbeat import HEARTBEAT_SECONDS
from ....common.net.ports import cannot_listen, check_port, join_address
from ....protocol import group_pb2, group_pb2_grpc
from .failure_attribution import FailureAttribution
from .roster import MemberId

_SECONDS_TO_TELL_ALL = 4 * HEARTBEAT_SECONDS


class Coordinator(group_pb2_grpc.GroupServicer):
    def __init__(self, attribution: FailureAttribution, members: int, host: str, port: int) -> None:
        self._attribution, self._changed = attribution, threading.Condition()
        self._values: dict[str, bytes] = {}
        self._connected_machines: set[MemberId] = set()
        # Each member holds one thread for its stream, and another while it waits for a key.
        self._server = grpc.server(ThreadPoolExecutor(2 * members + 8), options=[("grpc.so_reuseport", 0)])
        group_pb2_grpc.add_GroupServicer_to_server(self, self._server)
        check_port(host, port, "--master-port")
        try:
            self.port = self._server.add_insecure_port(join_address(host, port))
        except RuntimeError as error:
            raise cannot_listen(host, port, "--master-port", error) from None
        self._server.start()
        threading.Thread(target=self._tick, name="coordinator", daemon=True).start()

    def close(self) -> None:
        """End the group, if nothing has yet, and give the other machines a moment to hear of it and hang up."""
        with self._changed:
            self._attribution.end(None)
            self._changed.wait_for(lambda: not self._connected_machines, _SECONDS_TO_TELL_ALL)

    def await_machines(self, seconds: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._attribution.state.missing_machines, seconds)

    def Attend(
        self, messages: Iterator[group_pb2.MemberMessage], context: grpc.ServicerContext
    ) -> Iterator[group_pb2.GroupState]:
        join = next(messages).join
        kind = join.WhichOneof("member") or "rank"
        member = MemberId(kind, getattr(join, kind))
        if refusal := self._admit(member, join):
            yield group_pb2.GroupState(ended=True, diagnosis=refusal.message)
            return
        try:
            yield self._copy_state()
            for message in messages:
                with self._changed:
                    self._attribution.hear(member, message)
                yield self._copy_state()
        except grpc.RpcError:
            pass
        finally:
            with self._changed:
                self._attribution.disconnected(member, join.attempt)
                self._connected_machines.discard(member)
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

    def _admit(self, member: MemberId, join: group_pb2.Join) -> Diagnosis | None:
        with self._changed:
            if join.HasField("failure") and member.number in self._attribution.state.missing_machines:
                self._attribution.end(Diagnosis.from_proto(join.failure))
            refusal = self._attribution.join(member, join.shared_settings, join.variables, join.attempt)
            if member.kind == "machine" and not refusal:
                self._connected_machines.add(member)
            self._changed.notify_all()
        return refusal

    def _copy_state(self) -> group_pb2.GroupState:
        copy = group_pb2.GroupState()
        with self._changed:
            copy.CopyFrom(self._attribution.state)
        return copy

    def _tick(self) -> None:
        while not self._attribution.state.ended:
            time.sleep(HEARTBEAT_SECONDS)
            with self._changed:
                self._attribution.tick()
