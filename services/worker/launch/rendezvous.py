"""How a machine finds its group. Machine 0 starts the coordinator, and every machine, that one too, connects to it."""

import contextlib
import dataclasses
import threading
import time
from collections.abc import Callable, Mapping

import xxhash

from ...common.errors import Diagnosis
from ...common.lifecycle.hang_detector import HangDetector
from ...common.lifecycle.heartbeat import HEARTBEAT_SECONDS, Heart
from ...common.net.ports import is_loopback, join_address, rendezvous_address
from ...common.settings.parallel import ParallelSettings
from ...common.settings.worker import WorkerSettings
from ...protocol import group_pb2
from ...version import __version__
from ..parallel.layout import Layout
from ..parallel.membership.coordinator import Coordinator
from ..parallel.membership.failure_attribution import FailureAttribution, explain_loss
from ..parallel.membership.member import Member
from ..parallel.membership.nccl_repair import NcclRepair, cache_file_for, variables_set_by_user
from ..parallel.membership.roster import Roster, Timeouts
from ..startup.description import Description

_SECONDS_TO_ANNOUNCE = 5
# The settings that must be the same on every machine.
_SHARED = (
    *("tensor_parallel_size", "pipeline_parallel_size", "pp_layer_partition", "nnodes", "collectives"),
    *("disable_custom_all_reduce", "enable_expert_parallel", "config_format"),
    *("dtype", "load_format", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "reproducible"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "max_logprobs"),
    *("speculative_config", "spec_method", "spec_model", "spec_tokens"),
)


class GroupConnection:
    """A machine's membership of the group. The coordinator cannot report its own loss, so that is detected here."""

    def __init__(
        self, parallel: ParallelSettings, shared: Mapping[str, str], heart: Heart, on_change: Callable[[], None]
    ) -> None:
        """`on_change` is called, on another thread, when `state` has changed in a way that needs prompt action."""
        self.coordinator, self.parallel = _find_coordinator(parallel, shared)
        self.address = _coordinator_address(self.parallel)
        self.state: group_pb2.GroupState | None = None  # None until the coordinator has answered.
        self.own_failure: Diagnosis | None = None  # The first that this machine has reported in this attempt.
        self._on_change, self._is_closed, self._detector = on_change, False, HangDetector()
        join = group_pb2.Join(
            machine=parallel.node_rank or 0, shared_settings=shared, variables=variables_set_by_user()
        )
        self.member = Member(self.address, join, heart, self._hear)

    def tick(self) -> None:
        """Call this every HEARTBEAT_SECONDS."""
        self._detector.tick()

    def has_ended(self, phase: str) -> bool:
        """Whether the group has ended, cleanly or with `state.diagnosis`. Raises if the coordinator is lost."""
        is_closed, state = self._is_closed, self.state  # In this order, so that a last state is not missed.
        if not state:
            self._check_first_contact(is_closed)
            return False
        if state.ended or (is_closed and state.stopping):
            return True
        if is_closed or self._detector.check(self.parallel.rank_timeout_seconds):
            name, silent_for = Layout.of(self.parallel).machine_name(0), self.parallel.rank_timeout_seconds
            raise self.own_failure or explain_loss("machine", name, phase, None if is_closed else silent_for)
        return False

    def _check_first_contact(self, is_closed: bool) -> None:
        if is_closed or self._detector.check(self.parallel.distributed_timeout_seconds):
            silence = f"nothing answered in {self.parallel.distributed_timeout_seconds:g} s"
            raise Diagnosis(
                f"cannot reach machine 0 at {self.address}",
                where="joining the group",
                because="something else answers there" if is_closed else silence,
                fix="check that it has started, and --master-addr and --master-port; to wait longer, raise "
                "--distributed-timeout-seconds",
            )

    def _hear(self, state: group_pb2.GroupState | None) -> None:
        before = self.state
        self._detector.note_progress()
        self.state, self._is_closed = state or before, state is None
        if not before or not state or state.ended or state.attempt != before.attempt:
            self._on_change()


def shared_settings(described: Description, settings: WorkerSettings, parallel: ParallelSettings) -> dict[str, str]:
    """What the machines compare when they join, under the names that a user knows."""
    values = vars(settings) | vars(parallel)
    flags = {"--" + name.replace("_", "-"): str(values[name]) for name in _SHARED}
    model = xxhash.xxh3_64_hexdigest(repr(described.model).encode())
    return {"Tokenyard's version": __version__, "the digest of config.json": model, **flags}


def announce_failure(diagnosis: Diagnosis, parallel: ParallelSettings) -> None:
    """Tell the other machines that this one has failed its checks, or they would wait ten minutes for it.

    A machine that starts more than a few seconds later does not hear of it.
    """
    with contextlib.suppress(Diagnosis):  # The port may be what is wrong.
        coordinator, parallel = _find_coordinator(parallel, {}, diagnosis)
        join, answered = group_pb2.Join(machine=parallel.node_rank or 0, failure=diagnosis.message), threading.Event()
        Member(_coordinator_address(parallel), join, Heart(), lambda _: answered.set())
        answered.wait(_SECONDS_TO_ANNOUNCE)
        if coordinator:
            coordinator.await_machines(_SECONDS_TO_ANNOUNCE)
            time.sleep(HEARTBEAT_SECONDS)  # Time for the last answer to be sent.


def _find_coordinator(
    parallel: ParallelSettings, shared: Mapping[str, str], failure: Diagnosis | None = None
) -> tuple[Coordinator | None, ParallelSettings]:
    """On machine 0, start the coordinator. Returns it, and settings that say where this machine can reach it."""
    host, port = rendezvous_address(parallel)
    if parallel.node_rank:
        return None, dataclasses.replace(parallel, master_port=port)
    layout = Layout.of(parallel)
    cache_file = cache_file_for(layout, parallel.collectives, parallel.data_parallel_rank, parallel.master_addr)
    timeouts = Timeouts(parallel.rank_timeout_seconds, parallel.distributed_timeout_seconds)
    attribution = FailureAttribution(Roster(layout, shared, timeouts), NcclRepair(layout, cache_file))
    if failure:
        attribution.end(failure)
    coordinator = Coordinator(attribution, layout.ranks + layout.machines, host, port)
    local_host = host if is_loopback(host) else "127.0.0.1"
    return coordinator, dataclasses.replace(parallel, master_addr=local_host, master_port=coordinator.port)


def _coordinator_address(parallel: ParallelSettings) -> str:
    return join_address(parallel.master_addr or "", parallel.master_port or 0)
