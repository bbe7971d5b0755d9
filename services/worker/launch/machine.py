"""The parent of one machine's ranks. It speaks for them, and ends them all when the group ends."""

import contextlib
import dataclasses
import queue
import re
import signal
import threading
import time
from collections.abc import Callable

import xxhash

from ... import __version__
from ...cli.arguments.flags import declared, to_arguments
from ...common.errors import Diagnosis
from ...common.lifecycle import clearance, shutdown
from ...common.lifecycle.heartbeat import SERVING, STARTING, heart
from ...common.lifecycle.reporter import Reporter
from ...common.net.ports import is_loopback, join_address, rendezvous_address
from ...common.settings.parallel import ParallelSettings, RankSettings
from ...common.settings.worker import WorkerServiceSettings, WorkerSettings
from ...protocol import group_pb2, report_pb2
from ...supervision.children.child import SECONDS_TO_STOP, Child, Events
from ...supervision.children.postmortem import explain_exception
from ..parallel.layout import Layout
from ..parallel.membership.coordinator import Coordinator
from ..parallel.membership.failure_attribution import Patience, Watch, lost
from ..parallel.membership.member import Member, folder_key
from ..parallel.membership.nccl_repair import Repair, notebook_for, variables_set_by_user
from ..parallel.vitals import IDLE, PULSE_SECONDS, PeerLost
from ..startup.description import Description
from .local_ranks import LocalRanks

_SECONDS_BEFORE_A_NOTICE = 3
_SECONDS_TO_TELL = 5
_NCCL_WARNING = re.compile(r"NCCL WARN .{1,200}")
# The settings that every machine must be given alike.
_SHARED = (
    *("tensor_parallel_size", "pipeline_parallel_size", "pp_layer_partition", "nnodes", "collectives"),
    *("enable_expert_parallel", "config_format"),
    *("dtype", "load_format", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "reproducible"),
    *("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override", "max_logprobs"),
    *("speculative_config", "spec_method", "spec_model", "spec_tokens"),
)


class Machine:
    def __init__(
        self,
        check: Callable[[Reporter], Description],
        where: WorkerServiceSettings,
        settings: WorkerSettings,
        parallel: ParallelSettings,
        reporter: Reporter,
    ) -> None:
        self._where, self._settings, self._reporter = where, settings, reporter
        self._download_reports = 0
        self._layout, self._number = Layout.of(parallel), parallel.node_rank or 0
        try:
            self._described = check(Reporter(self._count_download))
        except Diagnosis as diagnosis:
            if self._layout.machines > 1:
                _tell_the_others(self._on_this_machine(diagnosis), self._layout, parallel)
            raise
        self._events: Events = queue.SimpleQueue()
        self._fetcher, self._is_listening = threading.Thread(target=self._fetch, daemon=True), False
        self._loading: dict[str, report_pb2.Progress] = {}
        self._said: set[str] = set()
        self._own_failure: Diagnosis | None = None
        self._ruling: group_pb2.Ruling | None = None
        self._closed, self._ended = False, threading.Event()
        self._waited = self._unanswered = 0.0  # Counted in pulses, so that a suspension here blames nobody.

        terms = _terms(self._described, settings, parallel)
        self._coordinator, self._parallel = _meet(self._layout, terms, parallel)
        self._address = join_address(self._parallel.master_addr or "", self._parallel.master_port or 0)
        join = group_pb2.Join(machine=self._number, terms=terms, variables=variables_set_by_user())
        self._member = Member(self._address, join, self._hear)
        self._member.vitals.more_progress = lambda: self._download_reports

    def run(self) -> None:
        shutdown.before_exit(self._stop)
        heart.enter("starting the ranks")
        self._ranks = LocalRanks(self._layout, self._number, self._events)
        try:
            with heart.waiting():  # The group's watch has the deadlines.
                while not self._has_ended():
                    self._turn()
        finally:
            self._ranks.kill()
            if self._coordinator:
                self._coordinator.close()
            self._bury_ranks()
            self._ranks.close()
            self._ended.set()

    def _count_download(self, report: report_pb2.Report) -> None:
        self._download_reports += 1
        self._reporter.send(report)

    def _hear(self, ruling: group_pb2.Ruling | None) -> None:
        before = self._ruling
        self._ruling, self._closed, self._unanswered = ruling or before, ruling is None, 0
        if not before or not ruling or ruling.ended or ruling.attempt != before.attempt:
            self._events.put(("", None))

    def _stop(self) -> None:
        if self._ruling:
            self._member.say(group_pb2.Word(stop=True))
            self._ended.wait(self._where.shutdown_timeout + SECONDS_TO_STOP)

    def _has_ended(self) -> bool:
        closed, ruling, parallel = self._closed, self._ruling, self._parallel
        if ruling and ruling.HasField("diagnosis"):
            diagnosis = Diagnosis.from_proto(ruling.diagnosis)
            if ruling.HasField("culprit") and (culprit := self._ranks.children.get(ruling.culprit)):
                if diagnosis.message.where != SERVING:  # Its last pulse may be from the phase before.
                    diagnosis.message.where = culprit.phase
                diagnosis.message.details.extend(culprit.take_stack())
            raise diagnosis
        if ruling and (ruling.ended or (closed and ruling.stopping)):
            return True
        if not ruling and (closed or self._unanswered >= parallel.distributed_timeout_seconds):
            raise Diagnosis(
                f"cannot reach machine 0 at {self._address}",
                where="joining the group",
                because="something else answers there" if closed else f"nothing answered in {self._unanswered:g} s",
                fix="check that it has started, and --master-addr and --master-port; to wait longer, raise "
                "--distributed-timeout-seconds",
            )
        if ruling and (closed or self._unanswered >= parallel.rank_timeout_seconds):
            phase = next((child.phase for child in self._ranks.children.values()), STARTING)
            name, silent_for = self._layout.machine_name(0), None if closed else self._unanswered
            raise self._own_failure or lost("machine", name, phase, silent_for)
        return False

    def _turn(self) -> None:
        if ruling := self._ruling:
            self._obey(ruling)
        if self._waited >= _SECONDS_BEFORE_A_NOTICE and (not ruling or ruling.missing_machines):
            others = ", ".join(map(str, ruling.missing_machines)) if ruling else f"0, at {self._address}"
            self._notice(f"Waiting for machine {others}.")
        for child in self._ranks.everyone:
            why = child.look(self._parallel.rank_timeout_seconds)
            # Until a rank attends the group, nobody else would notice.
            if why and not child.ready and not child.is_waiting and not self._own_failure:
                self._fail(child.explain_hang(why, "--rank-timeout-seconds"))
        try:
            name, report = self._events.get(timeout=PULSE_SECONDS)
        except queue.Empty:
            self._waited, self._unanswered = self._waited + PULSE_SECONDS, self._unanswered + PULSE_SECONDS
        else:
            for child in self._ranks.everyone:
                if child.name == name:
                    self._take(child, report) if report else self._mourn(child)

    def _obey(self, ruling: group_pb2.Ruling) -> None:
        ranks = self._ranks
        if not self._fetcher.ident:  # Meanwhile torch is imported, and rank 0 opens its port.
            self._fetcher.start()
        for notice in ruling.notices:
            self._notice(notice, "warning")
        if ruling.stopping and self._coordinator:
            ranks.children[0].terminate() if ranks.children else self._coordinator.close()
        elif ranks.attempt != ruling.attempt and ranks.can_start:
            ranks.kill()
            self._bury_ranks()
            self._own_failure = None
            if ruling.attempt or ruling.switches:
                switches = " ".join(f"{name}={value}" for name, value in sorted(ruling.switches.items()))
                self._reporter.transcribe(f"starting the ranks with {switches or 'no switch'}")
            ranks.start(ruling.attempt, ruling.switches, self._arguments)

    def _arguments(self, rank: int) -> list[str]:
        settings = (self._where, self._settings, self._parallel, RankSettings(rank))
        return [f"--model={self._described.source.name}", *(each for s in settings for each in to_arguments(s))]

    def _bury_ranks(self) -> None:
        """What they still had to say is only for the log."""
        for name, report in self._ranks.await_end():
            if report and report.WhichOneof("event") in ("transcript", "diagnosis"):
                self._transcribe(name, report.transcript or str(Diagnosis.from_proto(report.diagnosis)))

    def _fetch(self) -> None:
        vitals = self._member.vitals
        vitals.phase = "fetching the checkpoint"
        try:
            with vitals:
                clearance.given.wait()
            if draft := self._described.draft:
                draft.source.fetch()
            self._member.put(folder_key(self._number), self._described.source.pin())
        except PeerLost:
            pass  # `_has_ended` says so.
        except Exception as error:
            self._fail(self._on_this_machine(explain_exception("the worker", vitals.phase, error, self._reporter)))
        vitals.activity = IDLE

    def _mourn(self, child: Child) -> None:
        ranks = self._ranks
        if child is ranks.children.get(0) and self._coordinator and child.status == 0:  # It has handed over.
            return self._coordinator.close()
        if ranks.parent and child.status == -signal.SIGKILL and ranks.parent.ends_within(PULSE_SECONDS):
            child = ranks.parent  # It took the ranks with it.
        death = child.explain_death()
        if child.status == 1 and self._own_failure:  # It has said why.
            return None
        if child is ranks.parent:
            self._fail(self._on_this_machine(death))
        else:
            self._fail(death, "failure" if child.status == -signal.SIGKILL else "crash", ranks.attempt)

    def _take(self, child: Child, report: report_pb2.Report) -> None:
        ranks = self._ranks
        match report.WhichOneof("event"):
            case "diagnosis" if child is ranks.parent:
                self._fail(self._on_this_machine(Diagnosis.from_proto(report.diagnosis)))
            case "diagnosis":
                report.diagnosis.where += f", on {child.title}"
                self._fail(Diagnosis.from_proto(report.diagnosis), attempt=ranks.attempt)
            case "notice":
                self._notice(report.notice, report.level)
            case "transcript":
                self._transcribe(child.name, report.transcript)
                if warning := _NCCL_WARNING.search(report.transcript):
                    self._member.say(group_pb2.Word(warning=f"{child.title}: {warning[0]}", attempt=ranks.attempt))
            case "listening" if self._is_listening:
                pass
            case "listening":  # A router may already be calling there, so a fresh rank 0 takes the same port.
                self._is_listening, self._where = (
                    True,
                    dataclasses.replace(self._where, port=report.listening.grpc_port),
                )
                self._reporter.send(report)
            case "progress":
                self._loading[child.name] = report.progress
                if len(parts := self._loading.values()) == len(ranks.children):
                    done, total = sum(each.done_bytes for each in parts), sum(each.total_bytes for each in parts)
                    self._reporter.progress(report.progress.task, done, total)
            case "ready":
                child.ready = report.ready
                if ranks.children and all(each.ready for each in ranks.children.values()):
                    self._reporter.send(report)
            case _:
                self._reporter.send(report)

    def _fail(self, diagnosis: Diagnosis, kind: str = "failure", attempt: int | None = None) -> None:
        if self._own_failure:
            self._reporter.transcribe(str(diagnosis))
        self._own_failure = self._own_failure or diagnosis
        word = group_pb2.Word(attempt=attempt)
        getattr(word, kind).CopyFrom(diagnosis.message)
        self._member.say(word)

    def _on_this_machine(self, diagnosis: Diagnosis) -> Diagnosis:
        diagnosis.message.where += f", on machine {self._number}" * (self._layout.machines > 1)
        return diagnosis

    def _transcribe(self, name: str, text: str) -> None:
        self._reporter.transcribe("\n".join(f"{name}: {line}" for line in text.splitlines()))

    def _notice(self, text: str, level: str = "info") -> None:
        if text not in self._said:  # Ranks say the same things.
            self._said.add(text)
            self._reporter.notice(text, level)


def _tell_the_others(diagnosis: Diagnosis, layout: Layout, parallel: ParallelSettings) -> None:
    """They would wait ten minutes for a machine that has failed its checks. Those that start much later still do."""
    with contextlib.suppress(Diagnosis):  # The port may be what is wrong.
        coordinator, own = _meet(layout, {}, parallel, diagnosis)
        join, answered = group_pb2.Join(machine=parallel.node_rank or 0, failure=diagnosis.message), threading.Event()
        Member(join_address(own.master_addr or "", own.master_port or 0), join, lambda _: answered.set())
        answered.wait(_SECONDS_TO_TELL)
        if coordinator:
            coordinator.await_machines(_SECONDS_TO_TELL)
            time.sleep(PULSE_SECONDS)  # For the last answer to leave.


def _terms(described: Description, *settings: object) -> dict[str, str]:
    flags = {
        name: str(getattr(s, each.name)) for s in settings for name, each, _ in declared(s) if each.name in _SHARED
    }
    model = xxhash.xxh3_64_hexdigest(repr(described.model).encode())
    return {"Tokenyard's version": __version__, "the digest of config.json": model, **flags}


def _meet(
    layout: Layout, terms: dict[str, str], parallel: ParallelSettings, failure: Diagnosis | None = None
) -> tuple[Coordinator | None, ParallelSettings]:
    """On machine 0, start the coordinator. Return it, and settings that say where this machine finds it."""
    host, port = rendezvous_address(parallel)
    if parallel.node_rank:
        return None, dataclasses.replace(parallel, master_port=port)
    repair = Repair(
        layout, notebook_for(layout, parallel.collectives, parallel.data_parallel_rank, parallel.master_addr)
    )
    patience = Patience(parallel.rank_timeout_seconds, parallel.distributed_timeout_seconds)
    watch = Watch(layout, terms, patience, repair)
    if failure:
        watch.end(failure)
    coordinator = Coordinator(watch, layout.ranks + layout.machines, host, port)
    own = dataclasses.replace(
        parallel, master_addr=host if is_loopback(host) else "127.0.0.1", master_port=coordinator.port
    )
    return coordinator, own
