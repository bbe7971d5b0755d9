"""The answers that wait for a worker."""

import bisect
import itertools
from collections.abc import Container
from operator import attrgetter

from ..records.answer import Answer

_ORDER = attrgetter("queue_order")


class AnswerQueue:
    """Ordered by priority, then by age.

    Each required fingerprint has its own subqueue, so that answers which wait for one kind of worker block no others.
    """

    def __init__(self) -> None:
        self.subqueues: dict[str, list[Answer]] = {}  # A subqueue is deleted when it becomes empty.

    def __len__(self) -> int:
        return sum(map(len, self.subqueues.values()))

    def add(self, answer: Answer) -> None:
        bisect.insort(self.subqueues.setdefault(answer.required_fingerprint, []), answer, key=_ORDER)

    def discard(self, answer: Answer) -> bool:
        """Return whether it was queued."""
        subqueue = self.subqueues.get(answer.required_fingerprint, [])
        index = bisect.bisect_left(subqueue, answer.queue_order, key=_ORDER)
        if subqueue[index : index + 1] != [answer]:
            return False
        del subqueue[index]
        if not subqueue:
            del self.subqueues[answer.required_fingerprint]
        return True

    def first(self, skipped_subqueues: Container[str] = ()) -> Answer | None:
        heads = (
            subqueue[0] for fingerprint, subqueue in self.subqueues.items() if fingerprint not in skipped_subqueues
        )
        return min(heads, key=_ORDER, default=None)

    def evictable_for(self, priority: int) -> Answer | None:
        """The last answer that is less urgent than `priority`, and whose request has never reached a worker."""

        def last_in(subqueue: list[Answer]) -> Answer | None:
            less_urgent = itertools.takewhile(lambda answer: answer.priority > priority, reversed(subqueue))
            return next((answer for answer in less_urgent if not answer.telemetry.is_placed), None)

        return max(filter(None, map(last_in, self.subqueues.values())), key=_ORDER, default=None)
