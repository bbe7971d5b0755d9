"""The parent of one machine's ranks. It speaks for them, and ends them all when the group ends."""

import dataclasses
import queue
import threading
from collections.abc import Callable

import xxhash

from .. import __version__
from ..common import shutdown
from ..common.errors import Diagnosis, brief
from ..common.parallel_settings import DEFAULT_MASTER_PORT, ParallelSettings, RankSettings
from ..common.ports import join_address
from ..common.reporter import Reporter
from ..common.settings import ServiceSettings, WorkerSettings
from ..protocol import group_pb2, report_pb2
from ..worker.description import Description, plan_checkpoint
from ..worker.parallel.coordinator import Coordinator
from ..worker.parallel.layout import Layout
from ..worker.parallel.member import Member, folder_key
from ..worker.parallel.vitals import IDLE, PULSE_SECONDS, PeerLost
from ..worker.parallel.watch import Patience, Watch
from .child import SECONDS_TO_STOP, Child, Events
from .flags import declared, to_arguments

_SECONDS_BEFORE_A_NOTICE = 3
# The settings that every machine must be given alike.
_SHARED = (
    *("tensor_parallel_size", "pipeline_parallel_size", "pp_layer_partition", "nnodes", "collectives"),
    *("enable_expert_parallel", "config_format"),
    *("dtype", "load_format", "max_model_len", "max_num_seqs", "max_num_batched_tokens", "reproducible"),
)


class Machine:
    def __init__(
        self,
        check: Callable[[Reporter], Description],
        where: ServiceSettings,
        settings: WorkerSettings,
        parallel: ParallelSettings,
        reporter: Reporter,
    ) -> None:
        self._where, self._settings, self._reporter = where, settings, reporter
        self._download_reports = 0
        self._described = check(Reporter(self._count_download))
        self._layout, self._number = Layout.of(parallel), parallel.node_rank or 0
        self._events: Events = queue.SimpleQueue()
        self._ranks: dict[str, tuple[int, Child]] = {}
        self._loading: dict[int, report_pb2.Progress] = {}
        self._said: set[str] = set()
        self._own_failure: Diagnosis | None = None
        self._ruling: group_pb2.Ruling | None = None
        self._closed, self._ended = False, threading.Event()
        self._waited = self._unanswered = 0.0  # Counted in pulses, so that a suspension here blames nobody.

        terms = _terms(self._described, settings, parallel)
        self._coordinator, self._parallel = _meet(self._layout, terms, parallel)
        self._address = join_address(self._parallel.master_addr or "", self._parallel.master_port or 0)
        self._member = Member(self._address, group_pb2.Join(machine=self._number, terms=terms), self._hear)
        self._member.vitals.more_progress = lambda: self._download_reports

    def run(self) -> None:
        shutdown.before_exit(self._stop)
        try:
            while not self._has_ended():
                self._turn()
        finally:
            for _, child in self._ranks.values():
                child.process.kill()
            if self._coordinator:
                self._coordinator.close()
            for _, child in self._ranks.values():  # Their ports and GPU memory must be free for the next start.
                child.process.wait()
            self._ended.set()

    def _count_download(self, report: report_pb2.Report) -> None:
        self._download_reports += 1
        self._reporter.send(report)

    def _hear(self, ruling: group_pb2.Ruling | None) -> None:
        first = self._ruling is None
        self._ruling, self._closed, self._unanswered = ruling or self._ruling, ruling is None, 0
        if first or not ruling or ruling.ended:
            self._events.put(("", None))

    def _stop(self) -> None:
        if self._ruling:
            self._member.say(group_pb2.Word(stop=True))
            self._ended.wait(SECONDS_TO_STOP - 1)

    def _has_ended(self) -> bool:
        closed, ruling, parallel = self._closed, self._ruling, self._parallel
        if ruling and ruling.HasField("diagnosis"):
            raise Diagnosis.from_proto(ruling.diagnosis)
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
            silent = f"it has been silent for {self._unanswered:g} s: the link is down, or the machine is"
            raise self._own_failure or Diagnosis(
                f"lost {self._layout.machine_name(0)}",
                where="serving" if all(child.ready for _, child in self._ranks.values()) else "starting",
                because="its connection closed without a word: it was interrupted or killed" if closed else silent,
                fix="check that machine and the network, then start every machine again",
            )
        return False

    def _turn(self) -> None:
        ruling = self._ruling
        if ruling and not self._ranks:
            self._start_ranks()
        if ruling and ruling.stopping and self._number == 0:
            self._ranks["rank 0"][1].process.terminate()
        if self._waited >= _SECONDS_BEFORE_A_NOTICE and (not ruling or ruling.missing_machines):
            others = ", ".join(map(str, ruling.missing_machines)) if ruling else f"0, at {self._address}"
            self._notice(f"Waiting for machine {others}.")
        try:
            name, report = self._events.get(timeout=PULSE_SECONDS)
        except queue.Empty:
            self._waited, self._unanswered = self._waited + PULSE_SECONDS, self._unanswered + PULSE_SECONDS
        else:
            if name:
                self._take(*self._ranks[name], report)

    def _start_ranks(self) -> None:
        """They import torch, and rank 0 opens its port, while the checkpoint is fetched and checked."""
        for rank in self._layout.on_machine(self._number):
            settings = (self._where, self._settings, self._parallel, RankSettings(rank))
            arguments = [f"--model={self._described.source.name}", *(a for s in settings for a in to_arguments(s))]
            self._ranks[f"rank {rank}"] = rank, Child(f"rank {rank}", arguments, self._events)
        threading.Thread(target=self._fetch, daemon=True).start()

    def _fetch(self) -> None:
        vitals = self._member.vitals
        vitals.phase = "fetching the checkpoint"
        try:
            plan_checkpoint(self._described, self._settings)
            self._member.put(folder_key(self._number), self._described.source.pin())
        except Diagnosis as diagnosis:
            self._fail(diagnosis, f"machine {self._number}" if self._layout.machines > 1 else "")
        except PeerLost:
            pass  # `_has_ended` says so.
        except Exception as error:
            self._fail(Diagnosis("the worker failed", where=vitals.phase, because=brief(error), fix="report a bug"), "")
        vitals.activity = IDLE

    def _take(self, rank: int, child: Child, report: report_pb2.Report | None) -> None:
        if report is None:
            death = child.explain_death().message
            if rank == 0 and self._coordinator and child.process.returncode == 0:  # It has handed its requests over.
                return self._coordinator.close()
            name = self._layout.name(rank)
            return self._fail(
                Diagnosis(f"{name} ended unexpectedly", where=death.where, because=death.because, fix=death.fix), ""
            )
        match report.WhichOneof("event"):
            case "diagnosis":
                self._fail(Diagnosis.from_proto(report.diagnosis), self._layout.name(rank))
            case "notice":
                self._notice(report.notice)
            case "progress":
                self._loading[rank] = report.progress
                if len(parts := self._loading.values()) == len(self._ranks):
                    done, total = sum(each.done_bytes for each in parts), sum(each.total_bytes for each in parts)
                    self._reporter.progress(report.progress.task, done, total)
            case "ready":
                child.ready = report.ready
                if all(each.ready for _, each in self._ranks.values()):
                    self._reporter.send(report)
            case _:
                self._reporter.send(report)

    def _fail(self, diagnosis: Diagnosis, who: str) -> None:
        if who:
            diagnosis.message.where += f", on {who}"
        self._own_failure = self._own_failure or diagnosis
        self._member.say(group_pb2.Word(failure=diagnosis.message))

    def _notice(self, text: str) -> None:
        if text not in self._said:  # Ranks say the same things.
            self._said.add(text)
            self._reporter.notice(text)


def _terms(described: Description, *settings: object) -> dict[str, str]:
    flags = {
        name: str(getattr(s, each.name)) for s in settings for name, each, _ in declared(s) if each.name in _SHARED
    }
    model = xxhash.xxh3_64_hexdigest(repr(described.model).encode())
    return {"Tokenyard's version": __version__, "the digest of config.json": model, **flags}


def _meet(
    layout: Layout, terms: dict[str, str], parallel: ParallelSettings
) -> tuple[Coordinator | None, ParallelSettings]:
    """On machine 0, start the coordinator. Return it, and settings that say where this machine finds it."""
    host, port = parallel.master_addr or "", parallel.master_port or DEFAULT_MASTER_PORT
    if parallel.node_rank:
        return None, dataclasses.replace(parallel, master_port=port)
    if layout.machines == 1:
        host, port = "127.0.0.1", parallel.master_port or 0
    is_loopback = host.startswith("127.") or host in ("localhost", "::1")
    watch = Watch(layout, terms, Patience(parallel.rank_timeout_seconds, parallel.distributed_timeout_seconds))
    coordinator = Coordinator(watch, layout.ranks + layout.machines, host if is_loopback else "0.0.0.0", port)
    own = dataclasses.replace(parallel, master_addr=host if is_loopback else "127.0.0.1", master_port=coordinator.port)
    return coordinator, own
