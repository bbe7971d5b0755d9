"""Decides when a group has ended, and whose fault that is. It has no thread and no clock: it is told of each tick.

Counting ticks means that a watch which was itself suspended blames nobody for the gap.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ....common.errors import Diagnosis, quoted
from ....protocol import group_pb2
from ..layout import Layout
from ..vitals import CONNECTING, IDLE, PROBING, PULSE_SECONDS, SERVING, STARTING, WAITING, WORKING
from .nccl_repair import Repair

_SECONDS_FOR_A_FIRST_CAUSE = 2
_PATIENCE_AT_START, _PATIENCE_IN_THE_PROBE = 5, 6  # As multiples of that while serving.
_MOST_WARNINGS = 3
_SECONDS_TO_CONNECT = 90  # NCCL takes tens of seconds on a large host.


class Who(NamedTuple):
    kind: str  # "machine" or "rank".
    number: int


class Patience(NamedTuple):
    """In seconds."""

    serving: float
    starting: float


@dataclass
class _Seen:
    heard: float
    pulse: group_pb2.Pulse = field(default_factory=lambda: group_pb2.Pulse(phase=STARTING, activity=WORKING))
    attends: bool = False


class Watch:
    def __init__(
        self, layout: Layout, terms: Mapping[str, str], patience: Patience, repair: Repair | None = None
    ) -> None:
        """With no `repair`, a failed probe ends the group like any other fault."""
        self._layout, self._terms, self._patience, self._repair = layout, terms, patience, repair
        self._warnings: dict[str, str] = {}  # NCCL's, by their words: ranks repeat each other.
        self._libraries: dict[str, str] = {}  # Each with the first rank that has it.
        self._now = self._moved = 0.0
        self._serving = False  # Once one rank is, all have loaded, even one that froze before it could say so.
        self._seen: dict[Who, _Seen] = {}
        self._echo: tuple[float, Diagnosis] | None = None
        switches = repair.switches if repair else {}
        self.ruling = group_pb2.Ruling(missing_machines=range(layout.machines), switches=switches)

    def join(
        self, who: Who, terms: Mapping[str, str], variables: Collection[str] = (), attempt: int = 0
    ) -> Diagnosis | None:
        """Return why the newcomer is turned away. A stray one never ends a group that is whole."""
        missing = self.ruling.missing_machines
        if who.kind == "machine" and who.number in missing and self.ruling.HasField("diagnosis"):
            missing.remove(who.number)
            return Diagnosis.from_proto(self.ruling.diagnosis)
        if who.kind == "rank":
            if who not in self._seen or self._seen[who].attends or attempt != self.ruling.attempt:
                return _cannot_join(f"rank {who.number} is not expected", "end what is left of an earlier start")
        elif differing := sorted(name for name in {*terms, *self._terms} if terms.get(name) != self._terms.get(name)):
            name = differing[0]
            refusal = _cannot_join(
                f"{name} is {quoted(terms.get(name))} on machine {who.number}, and "
                f"{quoted(self._terms.get(name))} on machine 0",
                "give every machine the same version, model and flags, but for --node-rank",
            )
            if who.number in missing:
                self.end(refusal)
            return refusal
        elif who.number not in missing:
            return _cannot_join(f"the group already has a machine {who.number}", "give each its own --node-rank")
        else:
            missing.remove(who.number)
            self._seen |= {Who("rank", rank): _Seen(self._now) for rank in self._layout.on_machine(who.number)}
            if self._repair and self._repair.leave_alone(variables):
                self._begin_attempt(self._repair)
        self._seen[who], self._moved = _Seen(self._now, attends=True), self._now
        return None

    def hear(self, who: Who, word: group_pb2.Word) -> None:
        if word.HasField("attempt") and word.attempt != self.ruling.attempt:
            return
        seen = self._seen[who]
        seen.heard = self._now
        match word.WhichOneof("word"):
            case "pulse":
                if word.pulse != seen.pulse:
                    seen.pulse, self._moved = word.pulse, self._now
                    self.ruling.progress += 1
                    self._serving |= word.pulse.phase == SERVING
            case "failure":
                self.end(Diagnosis.from_proto(word.failure))
            case "crash":
                self._suspect_nccl(Diagnosis.from_proto(word.crash))
            case "probing":
                self.ruling.probe = group_pb2.PROBE_RUNNING
                self._libraries.setdefault(word.probing, self._name(who))
            case "passed" if self.ruling.probe == group_pb2.PROBE_RUNNING:
                self._pass()
            case "warning":
                self._warnings.setdefault(word.warning.partition(": ")[2], word.warning)
                if len(self._warnings) > _MOST_WARNINGS:  # The first are the cause, and the rest its echoes.
                    self._warnings.popitem()
            case "echo":
                self._note_echo(Diagnosis.from_proto(word.echo))
                self.ruling.failing = True
                self.ruling.halted |= who == Who("rank", 0)
            case "stop":
                self.ruling.stopping = True

    def lose(self, who: Who, attempt: int = 0) -> None:
        """Its stream has closed. A rank's machine will say why."""
        if who.kind == "machine":
            self.end(self._lost(who, None))
        elif attempt == self.ruling.attempt:
            self._note_echo(self._lost(who, None))

    def end(self, diagnosis: Diagnosis | None) -> None:
        """The first cause stands. Once the group is stopping, members that go are no fault."""
        if not self.ruling.ended:
            self.ruling.ended = True
            if diagnosis and not self.ruling.stopping:
                self.ruling.diagnosis.CopyFrom(diagnosis.message)

    def tick(self) -> None:
        self._now += PULSE_SECONDS
        if diagnosis := self._absence() or self._silence():
            self.end(diagnosis)
        elif diagnosis := self._standstill() or self._unexplained_echo():
            self._suspect_nccl(diagnosis)

    def _suspect_nccl(self, diagnosis: Diagnosis) -> None:
        """A crash, a stall or a failed exchange. During the probe, fresh ranks with other switches may do better."""
        ruling, repair, warnings = self.ruling, self._repair, list(self._warnings.values())
        if ruling.ended or ruling.stopping or ruling.probe != group_pb2.PROBE_RUNNING or not repair:
            diagnosis.message.details.extend(warnings)
            self.end(diagnosis)
        elif repair.fail(diagnosis, warnings):
            self._begin_attempt(repair)
        else:
            ruling.ClearField("culprit")  # These ranks are not the ones whose failure is told.
            self.end(repair.verdict([f"{rank} has {library}" for library, rank in self._libraries.items()]))

    def _pass(self) -> None:
        self._warnings.clear()  # It has got over them.
        if self._repair and not self._repair.succeed():
            return self._begin_attempt(self._repair)
        self.ruling.probe = group_pb2.PROBE_PASSED
        self.ruling.notices[:] = self._repair.notices if self._repair else []

    def _begin_attempt(self, repair: Repair) -> None:
        before = self.ruling
        self.ruling = group_pb2.Ruling(
            missing_machines=before.missing_machines,
            stopping=before.stopping,
            progress=before.progress,
            attempt=before.attempt + 1,
            switches=repair.switches,
            notices=repair.notices,
        )
        self._seen |= {who: _Seen(self._now) for who in self._seen if who.kind == "rank"}
        self._moved, self._echo, self._warnings = self._now, None, {}

    def _absence(self) -> Diagnosis | None:
        if self.ruling.missing_machines and self._now >= self._patience.starting:
            return Diagnosis(
                f"machine {', '.join(map(str, self.ruling.missing_machines))} did not join",
                where="waiting for the other machines",
                because=f"nothing was heard in {self._patience.starting:g} s",
                fix="check its output, its --master-addr, and that it can reach --master-port here; to wait longer, "
                "raise --distributed-timeout-seconds",
            )
        return None

    def _silence(self) -> Diagnosis | None:
        for who, seen in self._seen.items():
            # While a rank imports and loads, a library may keep its other threads from running.
            limit = self._patience.serving * (1 if who.kind == "machine" or self._serving else _PATIENCE_AT_START)
            if self._now - seen.heard >= (limit := limit if seen.attends else self._patience.starting):
                machine = Who("machine", self._layout.machine_of(who.number))
                if who.kind == "rank" and self._now - self._seen[machine].heard >= limit / 2:
                    who = machine
                self._blame(who)
                return self._lost(who, limit)
        return None

    def _standstill(self) -> Diagnosis | None:
        """One rank that hangs soon has all the others waiting, so nothing at all moves."""
        busy = {who: seen for who, seen in self._seen.items() if seen.pulse.activity != IDLE}
        still = self._now - self._moved
        if self.ruling.missing_machines or not busy or still < max(map(self._limit, busy.values())):
            return None
        if any(self._now - seen.heard >= still / 2 for seen in self._seen.values()):
            return None  # `_silence` will name it.
        ranks = {who: seen for who, seen in self._seen.items() if who.kind == "rank"}
        working = [who for who, seen in busy.items() if seen.pulse.activity != WAITING]
        behind = min(ranks, key=lambda who: (ranks[who].pulse.steps, ranks[who].pulse.activity != IDLE, who))
        phase = self._phase(next(iter(busy.values())))
        flag = "--rank-timeout-seconds" if phase in (SERVING, PROBING) else "--distributed-timeout-seconds"
        fix = f"start again; if the work really takes that long, raise {flag}"
        if working:
            who, because = working[0], f"it has made no progress for {still:g} s, and holds up the rest"
        elif len({(seen.pulse.steps, seen.pulse.activity) for seen in ranks.values()}) > 1:
            who, because = behind, f"nothing has moved for {still:g} s, and it is the furthest behind"
        else:
            because = f"for {still:g} s each has waited for the others, or for its GPU"
            fix = "check the links between them; on GPUs, try NCCL_DEBUG=INFO, or --collectives gloo"
            self._blame(behind)
            return Diagnosis(f"all {len(ranks)} ranks have stalled", where=phase, because=because, fix=fix)
        self._blame(who)
        return Diagnosis(f"{self._name(who)} has stalled", where=self._phase(self._seen[who]), because=because, fix=fix)

    def _unexplained_echo(self) -> Diagnosis | None:
        is_known = self._repair and self._repair.has_failed and self.ruling.probe == group_pb2.PROBE_RUNNING
        seconds = 2 * PULSE_SECONDS if is_known else _SECONDS_FOR_A_FIRST_CAUSE
        return self._echo[1] if self._echo and self._now - self._echo[0] >= seconds else None

    def _blame(self, who: Who) -> None:
        if who.kind == "rank" and not self.ruling.ended:
            self.ruling.culprit = who.number

    def _note_echo(self, diagnosis: Diagnosis) -> None:
        self._echo = self._echo or (self._now, diagnosis)

    def _phase(self, seen: _Seen) -> str:
        return SERVING if self._serving else seen.pulse.phase

    def _limit(self, seen: _Seen) -> float:
        serving, starting = self._patience
        limits = {CONNECTING: _SECONDS_TO_CONNECT, PROBING: _PATIENCE_IN_THE_PROBE * serving}
        return serving if (phase := self._phase(seen)) == SERVING else min(limits.get(phase, starting), starting)

    def _lost(self, who: Who, silent_for: float | None) -> Diagnosis:
        rank = who if who.kind == "rank" else Who("rank", self._layout.on_machine(who.number)[0])
        return lost(who.kind, self._name(who), self._phase(self._seen[rank]), silent_for)

    def _name(self, who: Who) -> str:
        return self._layout.name(who.number) if who.kind == "rank" else self._layout.machine_name(who.number)


def lost(kind: str, name: str, phase: str, silent_for: float | None) -> Diagnosis:
    """Of a machine or a rank that has been silent for so many seconds, or else has hung up."""
    why, fix = "it is frozen or suspended", "start again; if it recurs, look for what stops that process"
    if kind == "machine":
        why = "the link is down, or the machine is"
        fix = "check that machine and the network, then start every machine again"
    because = "its connection closed without a word: it was interrupted or killed"
    if silent_for is not None:
        because = f"it has been silent for {silent_for:g} s: {why}"
    return Diagnosis(f"lost {name}", where=phase, because=because, fix=fix)


def _cannot_join(because: str, fix: str) -> Diagnosis:
    return Diagnosis("the machines do not make one group", where="joining the group", because=because, fix=fix)
