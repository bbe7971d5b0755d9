"""The members of a group: who is expected, who has joined, and whether any of them hangs.

Each member has a hang detector, which finds the ones that fall silent. A member's lack of progress means little by
itself, because it may be waiting for the others. So one more detector follows the work of the group as a whole: a rank
that hangs soon has all the others waiting for it, and then nothing moves at all.
"""

from collections.abc import Mapping
from typing import NamedTuple

from ....common.errors import Diagnosis, quoted
from ....common.lifecycle.hang_detector import Hang, HangDetector, limit_at_start
from ....common.lifecycle.heartbeat import HEARTBEAT_SECONDS, IDLE, SERVING, WORKING
from ....protocol.report_pb2 import Heartbeat
from ..layout import Layout

CONNECTING, PROBING = "connecting the ranks", "probing the links"  # The phases that have time limits of their own.

_SECONDS_TO_CONNECT = 90  # NCCL takes tens of seconds on a large host.
_PROBE_FACTOR = 6


class MemberId(NamedTuple):
    kind: str  # "machine" or "rank".
    number: int


class Timeouts(NamedTuple):
    serving: float  # --rank-timeout-seconds
    starting: float  # --distributed-timeout-seconds


class Roster:
    """It has no thread and no clock. Its owner calls `tick` every HEARTBEAT_SECONDS."""

    def __init__(self, layout: Layout, shared_settings: Mapping[str, str], timeouts: Timeouts) -> None:
        """`shared_settings` are machine 0's. Every other machine must have the same."""
        self.layout, self.timeouts, self._shared_settings = layout, timeouts, shared_settings
        self.missing_machines = list(range(layout.machines))
        self.detectors: dict[MemberId, HangDetector] = {}  # A machine's ranks are expected once it has joined.
        self.progress = 0  # How many heartbeats have shown a change.
        self._joined: set[MemberId] = set()
        self._whole_group = HangDetector()
        self._age = 0.0
        self._is_serving = False  # Once one rank serves, all have loaded, even one that froze before it could say so.

    def admit_machine(self, machine: int, shared_settings: Mapping[str, str]) -> Diagnosis | None:
        """Returns why it is turned away, if it is."""
        ours, theirs = self._shared_settings, shared_settings
        if name := min((name for name in {*ours, *theirs} if ours.get(name) != theirs.get(name)), default=None):
            return _cannot_join(
                f"{name} is {quoted(theirs.get(name))} on machine {machine}, and {quoted(ours.get(name))} on machine 0",
                "give every machine the same version, model and flags, but for --node-rank",
            )
        if machine not in self.missing_machines:
            return _cannot_join(f"the group already has a machine {machine}", "give each its own --node-rank")
        self.missing_machines.remove(machine)
        self.detectors |= {MemberId("rank", rank): HangDetector() for rank in self.layout.on_machine(machine)}
        self._add(MemberId("machine", machine))
        return None

    def admit_rank(self, rank: int, is_of_this_attempt: bool) -> Diagnosis | None:
        """Returns why it is turned away, if it is."""
        member = MemberId("rank", rank)
        if member not in self.detectors or member in self._joined or not is_of_this_attempt:
            return _cannot_join(f"rank {rank} is not expected", "end what is left of an earlier start")
        self._add(member)
        return None

    def expect_new_ranks(self) -> None:
        ranks = [member for member in self.detectors if member.kind == "rank"]
        self.detectors |= {member: HangDetector() for member in ranks}
        self._joined.difference_update(ranks)
        self._whole_group.note_progress()

    def hear(self, member: MemberId, heartbeat: Heartbeat | None) -> None:
        """`heartbeat` is None for any other message, which shows only that the member is alive."""
        detector = self.detectors[member]
        if detector.hear(heartbeat or detector.heartbeat):
            self.progress += 1
            self._is_serving |= detector.heartbeat.phase == SERVING

    def tick(self) -> None:
        self._age += HEARTBEAT_SECONDS
        # A member that waits counts as working here, since it waits for another member.
        self._whole_group.hear(Heartbeat(activity=WORKING if self.busy_members() else IDLE, progress=self.progress))
        for detector in (self._whole_group, *self.detectors.values()):
            detector.tick()

    def phase_of(self, member: MemberId) -> str:
        return SERVING if self._is_serving else self.detectors[member].heartbeat.phase

    def busy_members(self) -> list[MemberId]:
        return [member for member, detector in self.detectors.items() if detector.heartbeat.activity != IDLE]

    def overdue_machines(self) -> list[int]:
        return self.missing_machines if self._age >= self.timeouts.starting else []

    def find_silent(self) -> tuple[MemberId, float] | None:
        """A member that has been silent for too long, with the limit that it has passed."""
        for member, detector in self.detectors.items():
            if detector.check(limit := self._silence_limit(member)) is Hang.SILENT:
                return member, limit
        return None

    def find_stall(self) -> float | None:
        """How long the whole group has made no progress, if that is too long."""
        limits = [self._stall_limit(self.phase_of(member)) for member in self.busy_members()]
        if self.missing_machines or not limits or not self._whole_group.check(max(limits)):
            return None
        return self._whole_group.stalled_for

    def _add(self, member: MemberId) -> None:
        self.detectors[member] = HangDetector()
        self._joined.add(member)
        self._whole_group.note_progress()

    def _silence_limit(self, member: MemberId) -> float:
        if member not in self._joined:
            return self.timeouts.starting
        is_loading = member.kind == "rank" and not self._is_serving
        return limit_at_start(self.timeouts.serving) if is_loading else self.timeouts.serving

    def _stall_limit(self, phase: str) -> float:
        serving, starting = self.timeouts
        if phase == SERVING:
            return serving
        return min({CONNECTING: _SECONDS_TO_CONNECT, PROBING: _PROBE_FACTOR * serving}.get(phase, starting), starting)


def _cannot_join(because: str, fix: str) -> Diagnosis:
    return Diagnosis("the machines do not make one group", where="joining the group", because=because, fix=fix)
