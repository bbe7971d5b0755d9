"""The answers that wait for a worker."""

import bisect
import itertools
from collections.abc import Container
from operator import attrgetter

from ..records.answer import ANY_WORKER, Answer

_ORDER = attrgetter("queue_order")


class AnswerQueue:
    """Ordered by priority, then by age.

    Each required fingerprint has its own lane, so that answers which wait for one kind of worker block no others.
    """

    def __init__(self) -> None:
        self.lanes: dict[str, list[Answer]] = {}  # A lane is deleted when it becomes empty.

    def __len__(self) -> int:
        return sum(map(len, self.lanes.values()))

    def add(self, answer: Answer) -> None:
        bisect.insort(self.lanes.setdefault(answer.required_fingerprint, []), answer, key=_ORDER)

    def discard(self, answer: Answer) -> bool:
        """Return whether it was queued."""
        lane = self.lanes.get(answer.required_fingerprint, [])
        index = bisect.bisect_left(lane, answer.queue_order, key=_ORDER)
        if lane[index : index + 1] != [answer]:
            return False
        del lane[index]
        if not lane:
            del self.lanes[answer.required_fingerprint]
        return True

    def first(self, skipped_lanes: Container[str] = ()) -> Answer | None:
        heads = (lane[0] for fingerprint, lane in self.lanes.items() if fingerprint not in skipped_lanes)
        return min(heads, key=_ORDER, default=None)

    def evictable_for(self, priority: int) -> Answer | None:
        """The last answer that is less urgent than `priority`, and whose request has never reached a worker."""
        from_the_back = reversed(self.lanes.get(ANY_WORKER, []))
        less_urgent = itertools.takewhile(lambda answer: answer.priority > priority, from_the_back)
        return next((answer for answer in less_urgent if not answer.telemetry.is_placed), None)
