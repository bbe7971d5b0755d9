"""How large a host tier fits. A size that cannot be used gets a notice, and never stops a start."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple

from ...common.errors import quoted
from ...common.settings.worker import WorkerSettings
from ...common.units import format_bytes
from ..parallel.layout import Layout

_GIB = 1 << 30
_MOST_GIB = 1 << 20
_SHARE = 0.8  # Of the host memory that the rest of the worker leaves. The other services need some too.
PROCESS_BYTES_BESIDE_A_GPU = 2 * _GIB


class HostTierSize(NamedTuple):
    blocks: int = 0
    notice: str = ""


def size_host_tier(
    settings: WorkerSettings, layout: Layout, block_bytes: Sequence[int], spare: Sequence[int] | None, has_cache: bool
) -> HostTierSize:
    """`block_bytes` is for each rank, and `spare` for each machine, or None if their memory is not known."""
    is_total = settings.kv_offloading_size is not None
    flag, given = (
        ("--kv-offloading-size", settings.kv_offloading_size) if is_total else ("--swap-space", settings.swap_space)
    )
    if (gibs := _read_gibs(given or "0")) is None:
        return HostTierSize(0, f"There is no host tier: {flag} takes a number of GiB, and not {quoted(given or '')}.")
    if not gibs:
        return HostTierSize()
    if not (has_cache and settings.enable_prefix_caching):
        return HostTierSize(0, f"{flag} changes nothing here: this worker has no prefix cache.")
    asked = int(gibs * _GIB * (1 if is_total else layout.ranks)) // sum(block_bytes)
    sizes = [sum(block_bytes[rank] for rank in layout.on_machine(machine)) for machine in range(layout.machines)]
    rooms = [int(_SHARE * max(room, 0)) // size for room, size in zip(spare or (), sizes, strict=False)]
    if (blocks := min([asked, *rooms])) == asked:
        return HostTierSize(asked)
    size, wanted = (format_bytes(count * sum(block_bytes)) for count in (blocks, asked))
    return HostTierSize(blocks, f"The host tier has {size}, not the {wanted} of {flag}: host memory has no more room.")


def _read_gibs(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        if math.isfinite(gibs := float(text)) and gibs >= 0:
            return min(gibs, _MOST_GIB)
    return None
