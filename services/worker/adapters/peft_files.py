"""Matches an adapter that PEFT saved with a model's modules, by its config and its headers. No tensor is read."""

import enum
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ...common.errors import Diagnosis, quoted
from ...common.settings.adapters import MAX_RANK
from ...common.sources import ModelSource
from ...common.sources.foreign import ADAPTER_CONFIG, MERGE_THE_ADAPTER
from ..checkpoint.config import Config
from ..checkpoint.headers import DTYPE_OF_CODE, StoredTensor
from ..checkpoint.names import candidate_names
from ..checkpoint.shards import read_checkpoint
from .sites import Module, SiteKind

CHECKING = "checking the adapter"
_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_ITS_OWN_BASE = "serve it on the base model that it was trained on, or merge it into that if it brings a new head"
_UNREAD = "pooler.dense"  # Only BERT's classifier reads it, but `all-linear` gives it an adapter in an embedder too.
_OTHER_ARITHMETIC = {
    "alora_invocation_tokens": "an activated LoRA applies to only a part of a prompt",
    "layer_replication": "it repeats some of the model's layers",
    "target_parameters": "adapters of stacked experts are not supported",
    "trainable_token_indices": "trained rows of the embedding are not supported",
    **dict.fromkeys(("use_qalora", "use_bdlora", "arrow_config", "kasa_config"), "that variant is not supported"),
}
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")


class Role(enum.Enum):
    """What a tensor is to its module, with its name in messages."""

    DOWN, UP, UP_BIAS, MAGNITUDE = "lora_A", "lora_B", "lora_B.bias", "lora_magnitude_vector"
    WEIGHT, BIAS, BASE_COPY = "weight", "bias", "base weight"


_ROLES = {
    **dict.fromkeys((".lora_A.weight", ".lora_embedding_A"), Role.DOWN),
    **dict.fromkeys((".lora_B.weight", ".lora_embedding_B"), Role.UP),
    ".lora_B.bias": Role.UP_BIAS,
    **dict.fromkeys((".lora_magnitude_vector", ".lora_magnitude_vector.weight"), Role.MAGNITUDE),
    **dict.fromkeys((".base_layer.weight", ".original_module.weight"), Role.BASE_COPY),
    **dict.fromkeys((".modules_to_save.weight", ".weight"), Role.WEIGHT),
    **dict.fromkeys((".modules_to_save.bias", ".base_layer.bias", ".bias"), Role.BIAS),
}


@dataclass
class Change:
    """What an adapter does to one module."""

    tensors: dict[Role, StoredTensor] = field(default_factory=dict)
    rank: int = 0
    scale: float = 0.0


class AdapterFiles(NamedTuple):
    source: ModelSource
    changes: dict[str, Change]  # By module.

    @property
    def rank(self) -> int:
        return max(change.rank for change in self.changes.values())


def adapter_fault(source: ModelSource | str, because: str, fix: str = MERGE_THE_ADAPTER) -> Diagnosis:
    name = source if isinstance(source, str) else source.name
    return Diagnosis(f"cannot use the adapter {name}", where=CHECKING, because=because, fix=fix)


def match_adapter(
    source: ModelSource, modules: Mapping[str, Module], prefixes: Sequence[tuple[str, str]]
) -> AdapterFiles:
    """Every tensor must have a place, since an adapter that is only partly applied gives wrong answers."""
    config, changes, peft_names = _read_config(source), dict[str, Change](), dict[str, str]()
    stored = next(filter(None, (read_checkpoint(source, name) for name in _WEIGHTS)), None)
    if not stored:
        raise adapter_fault(
            source, f"there is no {' or '.join(_WEIGHTS)} with tensors in {source.place}", "download it"
        )
    for name, tensor in stored.items():
        suffix = next(filter(name.endswith, _ROLES), "")
        peft_name = name.removeprefix("base_model.model.").removesuffix(suffix)
        module = suffix and next((each for each in candidate_names(peft_name, prefixes) if each in modules), "")
        if not module and peft_name.endswith(_UNREAD):
            continue
        if not module:
            raise adapter_fault(source, f"it has {quoted(name[-78:])}, and no such part of this model can be adapted")
        role = _ROLES[suffix]
        if role is Role.WEIGHT and _is_only_a_copy(config, peft_name, modules[module]):
            role = Role.BASE_COPY
        changes.setdefault(module, Change()).tensors[role], peft_names[module] = tensor, peft_name
    for module, change in changes.items():
        if change.tensors.keys() & {Role.DOWN, Role.UP, Role.UP_BIAS, Role.MAGNITUDE}:
            change.rank, change.scale = _rank_and_scale(config, peft_names[module])
        _check_tensors(source, config, peft_names[module], change, modules[module])
    if not changes:
        raise adapter_fault(source, f"it changes only {_UNREAD}, which this model does not use")
    return AdapterFiles(source, changes)


def _read_config(source: ModelSource) -> Config:
    if (values := source.read_json(ADAPTER_CONFIG)) is None:
        raise adapter_fault(
            source, f"there is no {ADAPTER_CONFIG} in {source.place}", "give the folder that PEFT saved"
        )
    config = Config(values, ADAPTER_CONFIG)
    if (kind := config.get("peft_type", str, "LORA")) != "LORA":
        raise adapter_fault(source, f"its `peft_type` is {quoted(kind)}, and only LORA is supported")
    for key in filter(values.get, _OTHER_ARITHMETIC):
        raise adapter_fault(source, f"it has `{key}`, and {_OTHER_ARITHMETIC[key]}")
    if (method := str(values.get("init_lora_weights")).lower()).startswith(_CHANGES_THE_BASE):
        because = f"its `init_lora_weights` is {quoted(method)}, which changed the base model's weights too"
        raise adapter_fault(source, because, f"have PEFT convert it to a plain LoRA, or {MERGE_THE_ADAPTER}")
    return config


def _is_only_a_copy(config: Config, name: str, module: Module) -> bool:
    """PEFT saves the embedding and the head beside an adapter that targets either, whether or not they were trained."""
    is_saved = any(map(name.endswith, config.get("modules_to_save", list[str], [])))
    is_tied = config.get("ensure_weight_tying", bool, False) and config.get("modules_to_save", list[str], [])
    return module.site.kind in (SiteKind.EMBEDDING, SiteKind.HEAD) and not (is_saved or is_tied)


def _rank_and_scale(config: Config, name: str) -> tuple[int, float]:
    def setting(key: str, patterns_key: str) -> tuple[Config, str]:
        patterns = config.section(patterns_key)
        for pattern in patterns.values:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", name):
                    return patterns, pattern
            except re.error as error:
                raise patterns.wrong(pattern, f"it is not a regular expression: {error}") from None
        return config.with_defaults({key: 8}), key

    (of_rank, rank_key), (of_alpha, alpha_key) = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    if (rank := of_rank.size(rank_key)) > MAX_RANK:
        raise of_rank.wrong(rank_key, f"it is {rank}, and the limit is {MAX_RANK}", MERGE_THE_ADAPTER)
    return rank, of_alpha.get(alpha_key, float) / (math.sqrt(rank) if config.get("use_rslora", bool, False) else rank)


def _check_tensors(source: ModelSource, config: Config, name: str, change: Change, module: Module) -> None:
    site, outputs, rank = module.site, (module.outputs,), change.rank
    shapes = dict.fromkeys((Role.WEIGHT, Role.BASE_COPY), module.weight_shape)
    if site.has_bias:
        shapes[Role.BIAS] = outputs
    needed = [Role.DOWN, Role.UP, *[Role.MAGNITUDE] * config.get("use_dora", bool, False)] if rank else []
    if rank and site.kind is not SiteKind.NORM and Role.WEIGHT not in change.tensors:
        of_lora = {Role.DOWN: (rank, site.inputs.size), Role.UP: (*outputs, rank), Role.MAGNITUDE: outputs}
        shapes |= {role: of_lora[role] for role in needed}
        if site.kind is not SiteKind.EMBEDDING:
            shapes[Role.UP_BIAS] = outputs
    for role in needed:
        if role not in change.tensors:
            raise adapter_fault(source, f"{name} lacks its {role.value}", "save the adapter again")
    for role, tensor in change.tensors.items():
        what = f"the {role.value} of {name}"
        if role not in shapes:
            raise adapter_fault(source, f"it has {what}, for which this model and its config have no place")
        if tensor.code not in DTYPE_OF_CODE:
            raise adapter_fault(source, f"{what} has the type {quoted(tensor.code)}", "save it in 16 or 32 bits")
        if tensor.shape != shapes[role]:
            because = f"{what} has the shape {list(tensor.shape)}, and this model needs {list(shapes[role])}"
            raise adapter_fault(source, because, _ITS_OWN_BASE)
