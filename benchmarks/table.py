"""The rows of `make bench`."""

from pathlib import Path
from typing import NamedTuple

_START, _END = "<!-- make bench writes from here on {} -->\n", "\n<!-- to here -->\n"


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


def write_into(page: Path, processor: str, text: str) -> None:
    """Replace that processor's table, or add one after the others."""
    whole, start = page.read_text(), _START.format(processor)
    if start not in whole:
        before, _, after = whole.rpartition(_END)
        whole = f"{before}{_END}\n### {processor}\n\n{start}{_END}{after}"
    before, rest = whole.split(start)
    page.write_text(before + start + text + "\n" + rest[rest.index(_END) :])
