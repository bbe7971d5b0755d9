"""The flags that `check` has beyond those of `serve`."""

import re
from dataclasses import dataclass

from ...common.settings.fields import setting

_MOST_GPUS = 1024


def gpu_sizes(text: str) -> list[int]:
    """In bytes. Cards are sold in GiB, whatever their boxes say."""
    sizes: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(?:([0-9]{1,4})[x×*])?([0-9]{1,4}(?:\.[0-9]+)?)(?:gi?b?)", "".join(part.lower().split()))
        if not match or not float(match[1] or 1) * float(match[2]):
            raise ValueError("give each kind of GPU's count and memory, as in 8x80GiB or 2x24GiB,1x96GiB")
        sizes += [int(float(match[2]) * (1 << 30))] * int(match[1] or 1)
    if len(sizes) > _MOST_GPUS:
        raise ValueError(f"the limit is {_MOST_GPUS} GPUs")
    return sizes


@dataclass(frozen=True)
class CheckSettings:
    plan_for: str | None = setting(
        None,
        "Plan for these idle GPUs, such as 8x80GiB or 2x24GiB,1x96GiB, and check nothing of this machine. With "
        "--nnodes, name those of all the machines, in order.",
        lambda text: gpu_sizes(text) and text,
    )
    json: bool = setting(False, "Print one JSON object.")
