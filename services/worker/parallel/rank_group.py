"""A rank's side of its group: it meets the others through the coordinator, and then connects to them directly."""

import itertools
import json
import secrets
import socket
import threading
import time
from typing import Any, NoReturn

import torch

from ...common.errors import Diagnosis, brief
from ...common.lifecycle.heartbeat import HEARTBEAT_SECONDS, IDLE, SERVING, heart
from ...common.lifecycle.reporter import Reporter
from ...common.net.ports import join_address
from ...common.settings.parallel import ParallelSettings
from ...protocol import group_pb2
from ..backends.cpu.backend import CpuBackend
from ..backends.cuda.backend import CudaBackend
from ..backends.interface import Backend, Role
from ..backends.peer_sum import PeerSum
from ..engine.step import Runner
from .collectives.interface import Collectives, Muted
from .collectives.nccl import NcclCollectives, mapped_library, open_nccl
from .collectives.torch_distributed import TorchWorld
from .communicator import Communicator
from .group import Group, LocalRank
from .layout import Layout, given_partition
from .membership.member import Member, PeerLost
from .membership.roster import CONNECTING, PROBING
from .peer_probe import open_peer_sum
from .steps import Leader, Wire, follow

_TOKEN_BYTES = 32  # A rank shows rank 0 a random token, so that a stray connection is not taken for it.
_SECONDS_FOR_A_TOKEN = 5


class RankGroup(Group):
    def __init__(self, settings: ParallelSettings, rank: int, attempt: int = 0) -> None:
        """The settings name the coordinator's address and port."""
        self.layout, self.rank, self.partition = Layout.of(settings), rank, given_partition(settings)
        local = self.layout.on_machine(self.layout.machine_of(rank))
        local_rank = LocalRank(
            settings.data_parallel_rank or 0, settings.data_parallel_size, local.index(rank), len(local)
        )
        super().__init__(local_rank)
        self._master, self._attempt = (settings.master_addr or "", settings.master_port or 0), attempt
        self._probe = {state: threading.Event() for state in (group_pb2.PROBE_RUNNING, group_pb2.PROBE_PASSED)}
        self.expert_parallel, self._wanted = settings.enable_expert_parallel, settings.collectives
        self._allows_peers = not settings.disable_custom_all_reduce
        self._leader: Leader | None = None
        self._wires: dict[int, Wire] = {}
        self._communicator: Communicator | None = None
        self._failure: PeerLost | None = None
        self._aborted = False
        self._rounds = itertools.count()
        self._library = ""
        join = group_pb2.Join(rank=rank, attempt=attempt)
        self.member = Member(join_address(*self._master), join, heart, self._hear)

    def gather(self, value: Any) -> list[Any]:
        turn = next(self._rounds)
        self.member.put(f"{turn}/{self.rank}", json.dumps(value).encode())
        return [json.loads(self.member.get(f"{turn}/{rank}")) for rank in range(self.layout.ranks)]

    def connect(self, backend: Backend, reproducible: bool, reporter: Reporter) -> Communicator:
        layout, on_gpu = self.layout, backend.on_gpu
        gpu = backend.gpu if isinstance(backend, CudaBackend) else None
        if not on_gpu and self._wanted == "nccl":  # There is a GPU, but torch turned out to have no support for it.
            because = f"it is for GPUs, and {layout.name(self.rank)} runs on the CPU"
            raise Diagnosis("cannot use --collectives nccl", where=CONNECTING, because=because, fix="leave it out")
        self._library = "gloo" if self._wanted == "gloo" or not on_gpu else "RCCL" if torch.version.hip else "NCCL"
        if isinstance(backend, CpuBackend):
            torch.set_num_threads(1)  # Its threads would spin on the kernels' cores.
        address = self._own_address()
        self.transfer_host = address if layout.machine_of(self.rank) else ""
        self.enter(CONNECTING)
        self._wires = self._accept_followers(address) if self.rank == 0 else {0: self._reach_leader()}
        if self._library == "NCCL":
            open_nccl()
        self._tell_of_probe(group_pb2.MemberMessage(probing=mapped_library()), group_pb2.PROBE_RUNNING)
        stage, pipeline = self._open_collectives(address, gpu.stream if gpu else 0)
        communicator = Communicator(stage, pipeline, backend, reproducible)
        shares, on_stream = layout.stages == 1, self._library == "NCCL"
        backend.role = Role(
            self.rank == layout.sampler, communicator.share_tokens if shares else None, on_stream, on_stream
        )
        self._communicator, self.share_tokens = communicator, communicator.share_tokens if layout.tp_size > 1 else None
        threading.Thread(target=self._poll, name="errors", daemon=True).start()
        self.enter(PROBING)
        try:
            communicator.probe(gpu.place if gpu else torch.device("cpu"), heart)
        except RuntimeError as error:  # A fault in NCCL's kernel comes to light in torch's next call.
            raise PeerLost(f"a test exchange failed: {brief(error)}") from None
        self.gather(None)
        self._tell_of_probe(group_pb2.MemberMessage(passed=True), group_pb2.PROBE_PASSED)
        self.transport = self._library + " through the host" * (on_gpu and self._library == "gloo")
        communicator.peers = self._open_peers(backend, reporter)
        if communicator.peers:
            self.transport += f", summing over {'peer' if on_gpu else 'shared'} memory"
        elif layout.tp_size > 1:
            self.transport += ", summing in rank order" if communicator.in_rank_order else ", with its own all-reduce"
        return communicator

    def lead(self, runner: Runner) -> Runner:
        heart.activity, heart.other_progress = IDLE, lambda: runner.progress
        self.enter(SERVING)
        if self.rank == 0:
            self._leader = Leader(runner, self.layout, self._wires, heart, self._check)
        return self._leader or runner

    def follow(self, runner: Runner) -> NoReturn:
        follow(runner, self._wires[0], self.rank == self.layout.sampler, heart, self._check)

    def report_exchange_failure(self, error: PeerLost) -> None:
        """Tell the coordinator. From now on, this rank accepts no step's result."""
        self._failure = self._failure or error
        fix = "check the network between the machines, and start again"
        if self._library in ("NCCL", "RCCL"):
            fix = "start again; if it recurs, NCCL_DEBUG=INFO says more, or use the slower --collectives gloo"
        name, where = self.layout.name(self.rank), heart.phase
        diagnosis = Diagnosis(f"{name} cannot exchange data with the others", where=where, because=str(error), fix=fix)
        self.member.send(group_pb2.MemberMessage(exchange_failure=diagnosis.message))

    def _tell_of_probe(self, message: group_pb2.MemberMessage, answer: group_pb2.Probe) -> None:
        """Wait for `answer`. If the coordinator decides on another attempt, this rank is killed while it waits."""
        if self._library != "gloo":
            self.member.send(message)
            with heart.waiting():
                self._probe[answer].wait()

    def _hear(self, state: group_pb2.GroupState | None) -> None:
        if not state or state.attempt != self._attempt:
            return
        if state.probe:
            self._probe[state.probe].set()
        if self._leader:
            self._leader.group_progress = state.progress
        if state.failing and self.rank == 0 and not self._failure:
            self.report_exchange_failure(PeerLost("another rank's exchange failed"))
        if state.halted and self._communicator and not self._aborted:
            self._aborted = True
            self._communicator.abort()

    def _check(self) -> None:
        if self._failure:
            raise self._failure
        if self._communicator:
            self._communicator.check()

    def _poll(self) -> None:
        """Look for NCCL's errors. The step's thread cannot, if it waits for a GPU that waits for a dead rank."""
        try:
            while True:
                time.sleep(HEARTBEAT_SECONDS)
                self._check()
        except PeerLost as error:
            self.report_exchange_failure(error)

    def _open_collectives(self, address: str, stream: int) -> tuple[Collectives, Collectives]:
        layout = self.layout
        stages = [layout.in_stage(stage) for stage in range(layout.stages)]
        pipelines = [range(tp_rank, layout.ranks, layout.tp_size) for tp_rank in range(layout.tp_size)]
        world = None
        if self._library != "NCCL":
            world = TorchWorld(
                self.member, "gloo" if self._library == "gloo" else "nccl", self.rank, layout.ranks, address
            )

        def open_own(sets: list[range]) -> Collectives:
            own = next(ranks for ranks in sets if self.rank in ranks)
            if len(own) == 1:
                return Muted(0, 1)
            if world:
                return world.split(sets)
            return NcclCollectives(self.member, f"nccl/{own}", own.index(self.rank), len(own), stream)

        return open_own(stages), open_own(pipelines)

    def _open_peers(self, backend: Backend, reporter: Reporter) -> PeerSum | None:
        layout = self.layout
        is_wanted = self._wanted == "peer" or (self._wanted == "auto" and not backend.on_gpu)
        if not (is_wanted and self._allows_peers and layout.tp_size > 1):
            return None
        try:
            if len(layout.on_machine(0)) % layout.tp_size == 0:
                return open_peer_sum(backend, layout, self.rank, self.gather, heart)
            why = "a stage spans several machines" * (self._wanted == "peer")
        except OSError as error:
            why = str(error)
        if why and self.rank == 0:
            message = f"Warning: the ranks sum over {self._library} and not over shared memory, because {why}."
            reporter.notice(f"{message} Answers stay the same, and steps are slower.", "warning")
        return None

    def _own_address(self) -> str:
        """The local address that routes to machine 0. Machine 0 itself uses the address that the others dialled."""
        with socket.create_connection(self._master) as probe:
            own, master = probe.getsockname()[0], probe.getpeername()[0]
        master = self.gather(master)[-1]
        if self.layout.machine_of(self.rank) == 0:
            try:
                _listen(master).close()
            except OSError:  # The others reach this machine through NAT.
                return str(own)
            return str(master)
        return str(own)

    def _accept_followers(self, address: str) -> dict[int, Wire]:
        tokens = {secrets.token_bytes(_TOKEN_BYTES): rank for rank in range(1, self.layout.ranks)}
        wires = {}
        with _listen(address) as server:
            for token, rank in tokens.items():
                self.member.put(f"steps/{rank}", json.dumps([address, server.getsockname()[1], token.hex()]).encode())
            while tokens:
                with heart.waiting():
                    connection, _ = server.accept()
                connection.settimeout(_SECONDS_FOR_A_TOKEN)
                try:
                    rank = tokens.pop(connection.recv(_TOKEN_BYTES, socket.MSG_WAITALL))
                except (OSError, KeyError):  # Not one of ours.
                    connection.close()
                else:
                    wires[rank] = Wire(connection, self.layout.name(rank))
        return wires

    def _reach_leader(self) -> Wire:
        address, port, token = json.loads(self.member.get(f"steps/{self.rank}"))
        try:
            connection = socket.create_connection((address, port), timeout=4 * _SECONDS_FOR_A_TOKEN)
            connection.sendall(bytes.fromhex(token))
        except OSError as error:
            raise Diagnosis(
                f"cannot reach rank 0 at {join_address(address, port)}",
                where=CONNECTING,
                because=brief(error),
                fix="allow every TCP port between the group's machines, with no address translation",
            ) from None
        return Wire(connection, self.layout.name(0))


def _listen(address: str) -> socket.socket:
    return socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET)
