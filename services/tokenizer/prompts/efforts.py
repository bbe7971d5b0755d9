"""The usual values of `reasoning_effort`. Each family's template takes a few of them, and may refuse the others."""

from collections.abc import Callable

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def nearest_effort(asked: str, is_taken: Callable[[str], bool]) -> str:
    """Of two that are as near, the higher wins. Reasoning that was asked for is never turned off."""
    place = EFFORTS.index(asked)
    others = sorted(EFFORTS[1:], key=lambda effort: (abs(EFFORTS.index(effort) - place), -EFFORTS.index(effort)))
    return next(filter(is_taken, (asked, *others)), asked)
