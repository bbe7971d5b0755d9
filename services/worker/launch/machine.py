"""The parent process of one machine's ranks.

It joins the group, fetches the checkpoint, and starts the ranks. It reports their failures to the coordinator, and does
what the coordinator answers: replace the ranks for another NCCL attempt, drain, or exit with the group's diagnosis.
"""

import dataclasses
import queue
import re
import signal
import threading
import time
from collections.abc import Callable

from ...common.errors import Diagnosis
from ...common.lifecycle import shutdown
from ...common.lifecycle.hang_detector import Ticker
from ...common.lifecycle.heartbeat import HEARTBEAT_SECONDS, IDLE, SERVING, STARTING, Heart, heart
from ...common.lifecycle.reporter import Reporter
from ...common.settings.parallel import ParallelSettings
from ...common.settings.worker import WorkerServiceSettings, WorkerSettings
from ...protocol import report_pb2
from ...protocol.group_pb2 import GroupState, MemberMessage
from ...supervision.children.child import POLL_SECONDS, SECONDS_TO_STOP, Child, Events
from ...supervision.children.postmortem import explain_exception
from ..parallel.layout import Layout
from ..parallel.membership.member import PeerLost, folder_key
from ..startup import handover
from ..startup.description import Description
from .local_ranks import LocalRanks
from .rank_arguments import RankArguments
from .rank_reports import RankReports
from .rendezvous import GroupConnection, announce_failure, shared_settings

_SECONDS_BEFORE_A_NOTICE = 3
_NCCL_WARNING = re.compile(r"NCCL WARN .{1,200}")


class Machine:
    def __init__(
        self,
        check: Callable[[Reporter], Description],
        where: WorkerServiceSettings,
        settings: WorkerSettings,
        parallel: ParallelSettings,
        reporter: Reporter,
    ) -> None:
        """Run `check`, and then join the group."""
        self._where, self._settings, self._reporter = where, settings, reporter
        self._layout, self._number = Layout.of(parallel), parallel.node_rank or 0
        self._fetching = Heart()  # What the group hears of this machine. Fetching is its only work that can hang.
        try:
            self._described = check(Reporter(self._forward_download_report))
        except Diagnosis as diagnosis:
            if self._layout.machines > 1:
                announce_failure(self._on_this_machine(diagnosis), parallel)
            raise
        self._events: Events = queue.Queue()
        self._reports, self._ended = RankReports(reporter), threading.Event()
        self._fetcher = threading.Thread(target=self._fetch, daemon=True)
        self._ticker, self._joined_at = Ticker(), time.monotonic()
        shared = shared_settings(self._described, settings, parallel)
        self._group = GroupConnection(parallel, shared, self._fetching, lambda: self._events.put(("", None)))

    def run(self) -> None:
        """Return when the group has shut down cleanly, or raise its diagnosis. No rank is left either way."""
        shutdown.before_exit(self._stop_group)
        heart.enter("starting the ranks")
        self._ranks = LocalRanks(self._layout, self._number, self._events)
        with heart.waiting():  # From here on, the group has the deadlines.
            try:
                while not self._group.has_ended(next((each.phase for each in self._ranks.children.values()), STARTING)):
                    self._turn()
                if (state := self._group.state) and state.HasField("diagnosis"):
                    raise self._with_culprits_stack(state)
            finally:
                self._ranks.kill()
                if self._group.coordinator:
                    self._group.coordinator.close()
                self._reap_ranks()
                self._ranks.close()
                self._ended.set()

    def _turn(self) -> None:
        if state := self._group.state:
            self._follow(state)
        if time.monotonic() - self._joined_at >= _SECONDS_BEFORE_A_NOTICE and (not state or state.missing_machines):
            others = ", ".join(map(str, state.missing_machines)) if state else f"0, at {self._group.address}"
            self._reports.notice(f"Waiting for machine {others}.")
        if self._ticker.is_due():
            self._group.tick()
        for child in self._ranks.processes:
            if (why := child.poll(self._group.parallel.rank_timeout_seconds)) and not self._group.own_failure:
                self._fail(child.explain_hang(why, "--rank-timeout-seconds"))
        try:
            name, report = self._events.get(timeout=POLL_SECONDS)
        except queue.Empty:
            return
        for child in self._ranks.processes:
            if child.name == name and report:
                self._handle_report(child, report)
            elif child.name == name:
                self._handle_exit(child)

    def _follow(self, state: GroupState) -> None:
        ranks, coordinator = self._ranks, self._group.coordinator
        if not self._fetcher.ident:  # While it runs, the fork server imports torch and rank 0 opens its port.
            self._fetcher.start()
        for notice in state.notices:
            self._reports.notice(notice, "warning")
        if state.stopping and coordinator and ranks.children:
            ranks.children[0].terminate()
        elif state.stopping and coordinator:
            coordinator.close()
        elif ranks.attempt != state.attempt and ranks.can_start:
            self._replace_ranks(state)

    def _replace_ranks(self, state: GroupState) -> None:
        self._ranks.kill()
        self._reap_ranks()
        self._group.own_failure = None
        if state.attempt or state.switches:
            switches = " ".join(f"{name}={value}" for name, value in sorted(state.switches.items()))
            self._reporter.transcribe(f"starting the ranks with {switches or 'no switch'}")
        # A router may already be connecting to rank 0's port, so a new rank 0 takes the same one.
        where = dataclasses.replace(self._where, port=self._reports.port or self._where.port)
        model, description = self._described.source.name, handover.pack(self._described)

        def arguments(rank: int) -> RankArguments:
            return RankArguments(model, description, where, self._settings, self._group.parallel, rank, state.attempt)

        self._ranks.start(state.attempt, state.switches, arguments)

    def _reap_ranks(self) -> None:
        """Wait for the killed ranks. Their last reports go only to the log file."""
        for name, report in self._ranks.await_end():
            if report and report.WhichOneof("event") in ("transcript", "diagnosis"):
                self._reports.transcribe(name, report.transcript or str(Diagnosis.from_proto(report.diagnosis)))

    def _handle_report(self, child: Child, report: report_pb2.Report) -> None:
        ranks = self._ranks
        match report.WhichOneof("event"):
            case "diagnosis" if child is ranks.fork_server:
                self._fail(self._on_this_machine(Diagnosis.from_proto(report.diagnosis)))
            case "diagnosis":
                report.diagnosis.where += f", on {child.title}"
                self._fail(Diagnosis.from_proto(report.diagnosis), ranks.attempt)
            case "ready" if child is ranks.fork_server:  # It sends no heartbeats, and has no more work that can hang.
                child.ready = report.ready
                child.stop_detecting_hangs()
            case "joined_group":
                child.stop_detecting_hangs()
            case _:
                self._reports.forward(child, report, ranks.children.values())
        if warning := _NCCL_WARNING.search(report.transcript):
            self._group.member.send(MemberMessage(warning=f"{child.title}: {warning[0]}", attempt=ranks.attempt))

    def _handle_exit(self, child: Child) -> None:
        ranks, coordinator, fork_server = self._ranks, self._group.coordinator, self._ranks.fork_server
        if child is ranks.children.get(0) and coordinator and child.status == 0:  # Rank 0 has drained its requests.
            return coordinator.close()
        was_killed = child.status == -signal.SIGKILL
        if fork_server and was_killed and fork_server.ends_within(HEARTBEAT_SECONDS):
            child = fork_server  # The ranks died because it did.
        death = child.explain_death()
        if child.status == 1 and self._group.own_failure:  # It has already sent a diagnosis.
            return None
        if child is fork_server:
            self._fail(self._on_this_machine(death))
        else:
            self._fail(death, ranks.attempt, is_crash=not was_killed)

    def _fail(self, diagnosis: Diagnosis, attempt: int | None = None, is_crash: bool = False) -> None:
        """Report a failure to the coordinator, which decides whether the group ends. A rank's has an `attempt`."""
        if self._group.own_failure:
            self._reporter.transcribe(str(diagnosis))
        self._group.own_failure = self._group.own_failure or diagnosis
        message = MemberMessage(attempt=attempt)
        (message.crash if is_crash else message.failure).CopyFrom(diagnosis.message)
        self._group.member.send(message)

    def _with_culprits_stack(self, state: GroupState) -> Diagnosis:
        diagnosis = Diagnosis.from_proto(state.diagnosis)
        if state.HasField("culprit") and (culprit := self._ranks.children.get(state.culprit)):
            if diagnosis.message.where != SERVING:  # The coordinator's last heartbeat may be from the phase before.
                diagnosis.message.where = culprit.phase
            diagnosis.message.details.extend(culprit.take_stack())
        return diagnosis

    def _on_this_machine(self, diagnosis: Diagnosis) -> Diagnosis:
        diagnosis.message.where += f", on machine {self._number}" * (self._layout.machines > 1)
        return diagnosis

    def _stop_group(self) -> None:
        if self._group.state:
            self._group.member.send(MemberMessage(stop=True))
            self._ended.wait(self._where.shutdown_timeout + SECONDS_TO_STOP)

    def _fetch(self) -> None:
        """Download the checkpoint once for all the ranks here, and then tell them where it is."""
        fetching = self._fetching
        fetching.enter("fetching the checkpoint")
        try:
            with fetching.waiting():
                self._reporter.wait_for_load_permit()
            if draft := self._described.draft:
                draft.source.fetch()
            self._group.member.put(folder_key(self._number), self._described.source.pin())
        except PeerLost:
            pass  # The main loop finds that out too.
        except Exception as error:
            self._fail(self._on_this_machine(explain_exception("the worker", fetching.phase, error, self._reporter)))
        fetching.activity = IDLE

    def _forward_download_report(self, report: report_pb2.Report) -> None:
        """The model's source keeps the reporter that it was opened with, so its later downloads report here too."""
        self._fetching.progress += 1
        self._reporter.send(report)
