"""The devices that a plan is for: this machine's, found without torch, or those that --plan-for names."""

from collections.abc import Sequence
from dataclasses import dataclass

from ...common import host
from ...common.settings.worker import WorkerSettings
from ..backends import look_for_wanted_gpu
from ..backends.cuda import driver
from ..backends.cuda.packages import can_use_gpu
from ..backends.interface import Memory


@dataclass(frozen=True)
class Hardware:
    on_gpu: bool
    # Each GPU's in order, or the one of the CPU. Empty if only torch could tell, as on ROCm.
    memories: Sequence[Memory]
    label: str  # For people.
    is_here: bool = True  # If so, `memories` are one machine's, and any others are taken to be like it.
    gpus: int | None = None  # On one machine, where that is known.


def find_hardware(settings: WorkerSettings) -> Hardware:
    found = look_for_wanted_gpu(settings)
    if (
        found.present
        and (cards := driver.list_cards())
        and can_use_gpu(found, must="cuda" in (settings.device, settings.backend))
    ):
        names = " and ".join(dict.fromkeys(card.name for card in cards))
        return Hardware(True, [Memory(card.free, card.total) for card in cards], names, gpus=len(cards))
    if found.present and not cards:
        return Hardware(True, [], "this machine's GPUs", gpus=found.gpus)
    return Hardware(False, [Memory(host.available_memory(), host.total_memory())], "this machine's CPU")


def imagine_hardware(sizes: Sequence[int], label: str, machines: int) -> Hardware:
    return Hardware(True, [Memory(size, size) for size in sizes], label, is_here=False, gpus=len(sizes) // machines)
