"""The answers that wait for a worker."""

import bisect
import itertools
from collections.abc import Container
from operator import attrgetter

from .answer import Answer

_RANK = attrgetter("rank")


class AnswerQueue:
    """By priority, then by age. Those that need one fingerprint share a lane, so that they hold up no others."""

    def __init__(self) -> None:
        self.lanes: dict[str, list[Answer]] = {}  # None is empty.

    def __len__(self) -> int:
        return sum(map(len, self.lanes.values()))

    def add(self, answer: Answer) -> None:
        bisect.insort(self.lanes.setdefault(answer.needs, []), answer, key=_RANK)

    def discard(self, answer: Answer) -> bool:
        lane = self.lanes.get(answer.needs, [])
        index = bisect.bisect_left(lane, answer.rank, key=_RANK)
        if lane[index : index + 1] != [answer]:
            return False
        del lane[index]
        if not lane:
            del self.lanes[answer.needs]
        return True

    def first(self, but_for: Container[str] = ()) -> Answer | None:
        return min((lane[0] for needs, lane in self.lanes.items() if needs not in but_for), key=_RANK, default=None)

    def least_urgent(self, than: int) -> Answer | None:
        """Among those of a later priority, and of a request that no worker has had any part of."""
        later = itertools.takewhile(lambda answer: answer.rank[0] > than, reversed(self.lanes.get("", [])))
        return next((answer for answer in later if not answer.observation.is_placed), None)
