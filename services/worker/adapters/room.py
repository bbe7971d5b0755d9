"""How much room the device keeps for adapters. That is fixed before the start, since steps are recorded against it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ...common.errors import Diagnosis, quoted
from ...common.settings.adapters import MAX_RANK, MAX_SLOTS
from ...common.settings.worker import WorkerSettings
from .peft_files import AdapterFiles, Role, adapter_fault
from .sites import Module, SiteKind

_USUAL_SLOTS, _USUAL_RANK = 8, 16


@dataclass(frozen=True)
class AdapterRoom:
    slots: int
    rank: int
    modules: Mapping[str, Module]  # All that could be adapted. Each of the next three names some of them.
    changed: frozenset[str]
    low_rank: frozenset[str]
    whole: frozenset[str]

    def __str__(self) -> str:
        return f"room for {self.slots} adapter{'s' * (self.slots > 1)} of rank {self.rank}"

    def check(self, files: AdapterFiles) -> None:
        if files.rank > self.rank:
            because = f"its rank is {files.rank}, and the server has room for {self.rank}"
            raise adapter_fault(files.source, because, f"start it with --max-lora-rank {files.rank}")
        changed, low_rank, whole = _needs([files])
        for name in sorted(
            changed - self.changed | low_rank - self.low_rank | _matrices(whole, self.modules) - self.whole
        ):
            flag = (
                f"--lora-modules-to-save {name.rpartition('.')[2]}"
                if name in whole
                else "--enable-lora-embedding-modules"
            )
            because = f"it changes {name}, and the server keeps no room for that"
            raise adapter_fault(files.source, because, f"start it with {flag}")


def plan_room(settings: WorkerSettings, modules: Mapping[str, Module], adapters: Sequence[AdapterFiles]) -> AdapterRoom:
    """Only what the adapters on the command line need, unless others may be loaded later."""
    changed, low_rank, whole = _needs(adapters)
    rank = max((files.rank for files in adapters), default=0)
    if settings.allowed_lora_sources:
        kinds = {SiteKind.LINEAR, *(SiteKind.EMBEDDING, SiteKind.HEAD) * settings.enable_lora_embedding_modules}
        low_rank |= {name for name, module in modules.items() if module.site.kind in kinds}
        for ending in settings.lora_modules_to_save:
            if not (named := {name for name in modules if name.endswith(ending)}):
                raise _refusal(
                    f"--lora-modules-to-save {quoted(ending)}", "no module that can be adapted has that name"
                )
            whole |= named
        rank, slots = settings.max_lora_rank or max(rank, _USUAL_RANK), settings.max_loras or _USUAL_SLOTS
    else:
        rank, slots = min(rank, settings.max_lora_rank or rank), min(len(adapters), settings.max_loras or _USUAL_SLOTS)
    for flag, value, limit in ("--max-lora-rank", rank, MAX_RANK), ("--max-loras", slots, MAX_SLOTS):
        if value > limit:
            raise _refusal(f"{flag} {value}", f"the limit is {limit}")
    sets = changed | low_rank | whole, low_rank, _matrices(whole, modules)
    room = AdapterRoom(slots, rank, modules, *map(frozenset, sets))
    for files in adapters:
        room.check(files)
    return room


def _needs(adapters: Sequence[AdapterFiles]) -> tuple[set[str], set[str], set[str]]:
    """The modules that they change, those that they add a product to, and those that they replace."""
    changes = [each for files in adapters for each in files.changes.items()]
    return (
        {name for name, change in changes if change.tensors.keys() != {Role.BASE_COPY}},
        {name for name, change in changes if change.rank},
        {name for name, change in changes if Role.WEIGHT in change.tensors},
    )


def _matrices(names: set[str], modules: Mapping[str, Module]) -> set[str]:
    """A norm is replaced by factors alone."""
    return {name for name in names if modules[name].site.kind is not SiteKind.NORM}


def _refusal(flag: str, because: str) -> Diagnosis:
    return Diagnosis(f"cannot use {flag}", where="making room for adapters", because=because, fix="correct it")
