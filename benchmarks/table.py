"""The rows of `make bench`."""

from pathlib import Path
from typing import NamedTuple

_START, _END = "<!-- make bench writes from here -->\n", "\n<!-- to here -->"


class Row(NamedTuple):
    what: str
    ours: str
    baseline: str = ""
    limit: str = ""
    ratio: str = ""
    target: str = ""
    verdict: str = ""

    def __str__(self) -> str:
        return f"| {' | '.join(self)} |"


HEADER = f"{Row('What', 'Tokenyard', 'Baseline', 'Limit', 'Ratio', 'Target', '')}\n{'|---' * len(Row._fields)}|"


def at_least(ratio: float, target: float) -> tuple[str, str, str]:
    return f"{ratio:.2f}×", f"{target}× or more", "met" if ratio >= target else "missed"


def at_most(ratio: float, target: float) -> tuple[str, str, str]:
    return f"{ratio:.2f}×", f"{target}× or less", "met" if ratio <= target else "missed"


def write_into(page: Path, text: str) -> None:
    before, rest = page.read_text().split(_START)
    page.write_text(before + _START + text + "\n" + rest[rest.index(_END) :])
