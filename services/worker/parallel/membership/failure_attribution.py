"""Decides when a group has failed, and whose fault that is, so that every machine prints the same one diagnosis.

When one rank dies, the others' exchanges fail too. Those failures are held back for a moment, and are reported only if
no first cause arrives. During NCCL's probe a failure does not end the group: it starts a new attempt, with new ranks
and other NCCL switches.
"""

from collections.abc import Collection, Mapping

from ....common.errors import Diagnosis
from ....common.lifecycle.hang_detector import fix_for_hang, no_progress
from ....common.lifecycle.heartbeat import HEARTBEAT_SECONDS, IDLE, SERVING, WAITING
from ....protocol import group_pb2
from .nccl_repair import NcclRepair
from .roster import PROBING, MemberId, Roster

_SECONDS_FOR_A_FIRST_CAUSE = 2
_MOST_WARNINGS = 3


class FailureAttribution:
    """It has no thread and no clock. The coordinator passes it every message and tick, and sends `state` to all."""

    def __init__(self, roster: Roster, repair: NcclRepair | None = None) -> None:
        """Without `repair`, a failed probe ends the group like any other failure."""
        self._roster, self._layout, self._repair = roster, roster.layout, repair
        self._warnings: dict[str, str] = {}  # NCCL's, keyed by their text without the rank: ranks repeat each other.
        self._libraries: dict[str, str] = {}  # Each NCCL library that is loaded, with the first rank that named it.
        self._exchange_failure: Diagnosis | None = None  # The first one, while it is held back.
        self._held_for = 0.0
        switches = repair.switches if repair else {}
        self.state = group_pb2.GroupState(missing_machines=roster.missing_machines, switches=switches)

    def join(
        self, member: MemberId, shared_settings: Mapping[str, str], variables: Collection[str] = (), attempt: int = 0
    ) -> Diagnosis | None:
        """Returns why the newcomer is turned away, if it is. A stray process never ends a group that is complete."""
        roster, state = self._roster, self.state
        if member.kind == "rank":
            return roster.admit_rank(member.number, attempt == state.attempt)
        is_expected = member.number in state.missing_machines
        if is_expected and state.HasField("diagnosis"):
            state.missing_machines.remove(member.number)
            return Diagnosis.from_proto(state.diagnosis)
        if refusal := roster.admit_machine(member.number, shared_settings):
            if is_expected:
                self.end(refusal)
            return refusal
        state.missing_machines[:] = roster.missing_machines
        if self._repair and self._repair.leave_alone(variables):
            self._begin_attempt(self._repair)
        return None

    def hear(self, member: MemberId, message: group_pb2.MemberMessage) -> None:
        if message.HasField("attempt") and message.attempt != self.state.attempt:
            return
        self._roster.hear(member, message.heartbeat if message.HasField("heartbeat") else None)
        self.state.progress = self._roster.progress
        match message.WhichOneof("event"):
            case "failure":
                self.end(Diagnosis.from_proto(message.failure))
            case "crash":
                self._retry_or_end(Diagnosis.from_proto(message.crash))
            case "exchange_failure":
                self._hold_back(Diagnosis.from_proto(message.exchange_failure))
                self.state.failing = True
                self.state.halted |= member == MemberId("rank", 0)
            case "probing":
                self.state.probe = group_pb2.PROBE_RUNNING
                self._libraries.setdefault(message.probing, self._name(member))
            case "passed" if self.state.probe == group_pb2.PROBE_RUNNING:
                self._pass_probe()
            case "warning":
                self._warnings.setdefault(message.warning.partition(": ")[2], message.warning)
                if len(self._warnings) > _MOST_WARNINGS:  # The first ones name the cause, and the rest follow from it.
                    self._warnings.popitem()
            case "stop":
                self.state.stopping = True

    def disconnected(self, member: MemberId, attempt: int = 0) -> None:
        """The member's stream has closed. For a rank, its machine will usually report the cause."""
        if member.kind == "machine":
            self.end(self._explain_loss(member, None))
        elif attempt == self.state.attempt:
            self._hold_back(self._explain_loss(member, None))

    def end(self, diagnosis: Diagnosis | None) -> None:
        """Only the first call counts. Once the group is stopping, members are expected to go, so there is no fault."""
        if not self.state.ended:
            self.state.ended = True
            if diagnosis and not self.state.stopping:
                self.state.diagnosis.CopyFrom(diagnosis.message)

    def tick(self) -> None:
        self._roster.tick()
        self._held_for += HEARTBEAT_SECONDS
        if diagnosis := self._blame_overdue_machines() or self._blame_silence():
            self.end(diagnosis)
        elif diagnosis := self._blame_stall() or self._unexplained_exchange_failure():
            self._retry_or_end(diagnosis)

    def _retry_or_end(self, diagnosis: Diagnosis) -> None:
        """Handle a crash, a stall or a failed exchange. During the probe, NCCL may be the cause of any of them."""
        state, repair, warnings = self.state, self._repair, list(self._warnings.values())
        if state.ended or state.stopping or state.probe != group_pb2.PROBE_RUNNING or not repair:
            diagnosis.message.details.extend(warnings)
            self.end(diagnosis)
        elif repair.fail(diagnosis, warnings):
            self._begin_attempt(repair)
        else:
            state.ClearField("culprit")  # The diagnosis describes the first attempt, whose ranks are gone.
            self.end(repair.explain([f"{rank} has {library}" for library, rank in self._libraries.items()]))

    def _pass_probe(self) -> None:
        self._warnings.clear()  # They did no harm, so they would not explain a later failure.
        if self._repair and not self._repair.succeed():
            return self._begin_attempt(self._repair)
        self.state.probe = group_pb2.PROBE_PASSED
        self.state.notices[:] = self._repair.notices if self._repair else []

    def _begin_attempt(self, repair: NcclRepair) -> None:
        before = self.state
        self.state = group_pb2.GroupState(
            missing_machines=before.missing_machines,
            stopping=before.stopping,
            progress=before.progress,
            attempt=before.attempt + 1,
            switches=repair.switches,
            notices=repair.notices,
        )
        self._roster.expect_new_ranks()
        self._exchange_failure, self._warnings = None, {}

    def _hold_back(self, diagnosis: Diagnosis) -> None:
        if not self._exchange_failure:
            self._exchange_failure, self._held_for = diagnosis, 0

    def _unexplained_exchange_failure(self) -> Diagnosis | None:
        # Once the probe has failed, NCCL is the likely cause, and a full wait in every attempt would slow the search.
        is_searching = self._repair and self._repair.has_failed and self.state.probe == group_pb2.PROBE_RUNNING
        seconds = 2 * HEARTBEAT_SECONDS if is_searching else _SECONDS_FOR_A_FIRST_CAUSE
        return self._exchange_failure if self._held_for >= seconds else None

    def _blame_overdue_machines(self) -> Diagnosis | None:
        if not (machines := self._roster.overdue_machines()):
            return None
        return Diagnosis(
            f"machine {', '.join(map(str, machines))} did not join",
            where="waiting for the other machines",
            because=f"nothing was heard in {self._roster.timeouts.starting:g} s",
            fix="check its output, its --master-addr, and that it can reach --master-port here; to wait longer, "
            "raise --distributed-timeout-seconds",
        )

    def _blame_silence(self) -> Diagnosis | None:
        """A silent rank is blamed, unless its machine has gone silent too."""
        if not (found := self._roster.find_silent()):
            return None
        member, limit = found
        if member.kind == "rank":
            machine = MemberId("machine", self._layout.machine_of(member.number))
            member = machine if self._roster.detectors[machine].silent_for >= limit / 2 else member
        self._name_culprit(member)
        return self._explain_loss(member, limit)

    def _blame_stall(self) -> Diagnosis | None:
        """Blame a member that is not waiting for the others. If all are, blame the rank that is furthest behind."""
        roster, seconds = self._roster, self._roster.find_stall()
        if seconds is None or any(each.silent_for >= seconds / 2 for each in roster.detectors.values()):
            return None  # If a member is falling silent, `_blame_silence` will soon give a better diagnosis.
        busy = roster.busy_members()
        working = [member for member in busy if roster.detectors[member].heartbeat.activity != WAITING]
        ranks = {member: each.heartbeat for member, each in roster.detectors.items() if member.kind == "rank"}
        behind = min(ranks, key=lambda member: (ranks[member].steps, ranks[member].activity != IDLE, member))
        culprit, phase = working[0] if working else behind, roster.phase_of(busy[0])
        self._name_culprit(culprit)
        if working:
            because = f"{no_progress(seconds)}, and holds up the rest"
        elif len({(each.steps, each.activity) for each in ranks.values()}) > 1:
            because = f"nothing has moved for {seconds:g} s, and it is the furthest behind"
        else:
            because = f"for {seconds:g} s each has waited for the others, or for its GPU"
            fix = "check the links between them; on GPUs, try NCCL_DEBUG=INFO, or --collectives gloo"
            return Diagnosis(f"all {len(ranks)} ranks have stalled", where=phase, because=because, fix=fix)
        fix = fix_for_hang("--rank-timeout-seconds" if phase in (SERVING, PROBING) else "--distributed-timeout-seconds")
        return Diagnosis(f"{self._name(culprit)} has stalled", where=roster.phase_of(culprit), because=because, fix=fix)

    def _name_culprit(self, member: MemberId) -> None:
        """That rank's machine then adds its stack to the diagnosis."""
        if member.kind == "rank" and not self.state.ended:
            self.state.culprit = member.number

    def _explain_loss(self, member: MemberId, silent_for: float | None) -> Diagnosis:
        rank = member if member.kind == "rank" else MemberId("rank", self._layout.on_machine(member.number)[0])
        return explain_loss(member.kind, self._name(member), self._roster.phase_of(rank), silent_for)

    def _name(self, member: MemberId) -> str:
        return self._layout.name(member.number) if member.kind == "rank" else self._layout.machine_name(member.number)


def explain_loss(kind: str, name: str, phase: str, silent_for: float | None) -> Diagnosis:
    """Diagnose a machine or a rank that has been silent for that many seconds. With None, its connection has closed."""
    why, fix = "it is frozen or suspended", "start again; if it recurs, look for what stops that process"
    if kind == "machine":
        why = "the link is down, or the machine is"
        fix = "check that machine and the network, then start every machine again"
    because = "its connection closed without a word: it was interrupted or killed"
    if silent_for is not None:
        because = f"it has been silent for {silent_for:g} s: {why}"
    return Diagnosis(f"lost {name}", where=phase, because=because, fix=fix)
