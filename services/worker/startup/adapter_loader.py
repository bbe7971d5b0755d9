"""Checks the command line's adapters before any weight is read, and later loads adapters against the model."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable

from ...common.errors import Diagnosis, Problems, quoted
from ...common.lifecycle.reporter import Reporter
from ...common.sources import open_source
from ...common.sources.foreign import ADAPTER_CONFIG, MERGE_THE_ADAPTER
from ...protocol.worker_pb2 import AdapterEntry
from ..adapters.loading import Floats, load_adapter
from ..adapters.peft_files import CHECKING, AdapterFiles, adapter_fault, match_adapter
from ..adapters.registry import AdapterRegistry
from ..adapters.room import plan_room
from ..adapters.sites import Module, SiteKind, modules_of
from ..cache.adapter_slots import Adapter
from ..checkpoint.loader import read_values
from ..models.builtin import BuiltinPlan
from ..models.pooling.sentence_transformers import first_difference, read_sentence_model
from .description import Description

_SILENT = Reporter(lambda report: None)


def plan_adapters(described: Description, reporter: Reporter) -> list[str]:
    """Make room for them in its load plan. Return what the user should hear."""
    settings = described.settings
    if not (settings.lora_modules or settings.allowed_lora_sources):
        return [
            "--enable-lora serves no adapter without --lora-modules or --allowed-lora-sources."
        ] * settings.enable_lora
    if not isinstance(plan := described.load_plan, BuiltinPlan):
        raise _refusal(f"{described.model.name} runs on transformers' code, which takes none", MERGE_THE_ADAPTER)
    names = Counter(
        [*{*(settings.served_model_name or [described.source.name])}, *(each.name for each in settings.lora_modules)]
    )
    if twice := [name for name, count in names.items() if count > 1]:
        raise _refusal(
            f"the name {quoted(twice[0])} is given twice", "give the model and each adapter a name of its own"
        )
    modules, problems = _modules(plan), Problems()
    found = [problems.attempt(_open, described, modules, each.source, reporter) for each in settings.lora_modules]
    problems.raise_any()
    described.adapter_room = plan.adapter_room = plan_room(settings, modules, list(filter(None, found)))
    return []


def new_registry(described: Description, reporter: Reporter, progress: Callable[[], None]) -> AdapterRegistry:
    """With the command line's adapters. The model's own files must have been fetched."""
    settings = described.settings
    registry = AdapterRegistry(
        functools.partial(_load, described, _SILENT, lambda: None), settings.allowed_lora_sources
    )
    for name, source in settings.lora_modules:
        registry.add(AdapterEntry(name=name, source=source), _load(described, reporter, progress, source))
    return registry


def _modules(plan: BuiltinPlan) -> dict[str, Module]:
    """An image's features take the place of some embeddings, and an adapter must not change those rows."""
    modules = modules_of(dataclasses.replace(plan.architecture.decoder, mtp=None).stage())
    if plan.architecture.tower:
        kept = [each for each in modules.items() if each[1].site.kind is not SiteKind.EMBEDDING]
        modules = {name: module._replace(number=number) for number, (name, module) in enumerate(kept)}
    return modules


def _open(described: Description, modules: dict[str, Module], name: str, reporter: Reporter) -> AdapterFiles:
    plan = described.load_plan
    assert isinstance(plan, BuiltinPlan)
    try:
        source = open_source(name, reporter, dataclasses.replace(described.settings, revision=None), [ADAPTER_CONFIG])
        if (pooling := described.pooling) and (own := read_sentence_model(source)):
            base = dataclasses.replace(pooling.files, pooling_type=pooling.pooling_type)
            if what := first_difference(own, base):
                raise adapter_fault(source, f"sentence-transformers saved it with {what}, and the base model's apply")
        return match_adapter(source, modules, plan.architecture.prefixes)
    except Diagnosis as fault:  # The same code reads models, so say which of the two is meant.
        if (said := fault.message).where == CHECKING:
            raise
        raise adapter_fault(name, f"{said.error}: {said.because}", said.fix) from None


def _load(described: Description, reporter: Reporter, progress: Callable[[], None], name: str) -> Adapter:
    plan, room = described.load_plan, described.adapter_room
    assert isinstance(plan, BuiltinPlan) and room

    def read_base(tensor: str, shape: tuple[int, ...]) -> Floats:
        if described.stored is None:
            raise adapter_fault(name, f"it needs the model's own {tensor}", "leave out --load-format dummy")
        return read_values(plan.whole, tensor, shape, described.read)

    room.check(files := _open(described, dict(room.modules), name, reporter))
    return load_adapter(files, room, read_base, plan.dtype, progress)


def _refusal(because: str, fix: str) -> Diagnosis:
    return Diagnosis("cannot serve adapters", where="checking the adapters", because=because, fix=fix)
