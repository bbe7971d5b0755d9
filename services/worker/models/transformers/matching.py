"""Which stored tensors make each of a model's, by transformers' own renamings and conversions. None is read."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from ....common.errors import brief, quoted
from ...checkpoint.headers import DTYPE_OF_CODE, StoredTensor, checkpoint_fault
from ...checkpoint.leftovers import BUFFERS, TRAINING_HEADS
from ...checkpoint.matching import SAME_MODEL, some_tensors
from ...checkpoint.ties import CanTie
from .operand import put

TORCH_TYPES: dict[str, torch.dtype] = {
    **{code: getattr(torch, dtype.name) for code, dtype in DTYPE_OF_CODE.items()},
    "I32": torch.int32,
    "I64": torch.int64,
}
_SPARE = (rf"^({BUFFERS}|{TRAINING_HEADS})$", r"rotary_emb\.(inv_freq|cos_cached|sin_cached)$", r"\.masked_bias$")


@dataclass
class Recipe:
    """Stored tensors that make one or more of the model's. Without a converter, it is one under another name."""

    target: str  # The first.
    converter: Any
    sources: dict[str, str | None] = field(default_factory=dict)  # With the converter's pattern that each matches.

    def convert(self, model: Any, fetch: Callable[[str], Tensor]) -> dict[str, Tensor]:
        if self.converter is None:
            return {self.target: fetch(*self.sources)}
        converter = copy.deepcopy(self.converter)
        for name, pattern in self.sources.items():
            converter.add_tensor(self.target, name, pattern, fetch(name))
        made = converter.convert(self.target, model=model, config=model.config)
        return {name: each[0] if isinstance(each, list) else each for name, each in made.items()}


def needed_tensors(model: Any, idle: tuple[str, ...]) -> dict[str, Tensor]:
    """By name. Tied names have the same tensor."""
    return {name: each for name, each in model.state_dict(keep_vars=True).items() if not name.startswith(idle)}


def match_tensors(model: Any, idle: tuple[str, ...], stored: Mapping[str, StoredTensor]) -> list[Recipe]:
    """Every tensor that the model needs is made, in its shape, and every stored one is used or known to be spare."""
    needed, filled = needed_tensors(model, idle), set()
    recipes = [recipe for recipe in _recipes(model, idle, stored) if recipe.target in needed]

    def empty(name: str) -> Tensor:
        if (code := stored[name].code) not in TORCH_TYPES:
            because = f"it is {quoted(code)}, and the supported ones are {', '.join(TORCH_TYPES)}"
            raise checkpoint_fault(f"{name} has an unsupported type", because, "serve an unquantized checkpoint")
        return torch.empty(stored[name].shape, dtype=TORCH_TYPES[code], device="meta")

    for recipe in recipes:
        tensors = {name: empty(name) for name in recipe.sources}
        first = next(iter(tensors))
        try:
            made = recipe.convert(model, tensors.__getitem__)
        except Exception as error:
            because = f"{first} and those that go with it do not fit together: {brief(error)}"
            raise checkpoint_fault(f"cannot make {recipe.target}", because, SAME_MODEL) from None
        for name, tensor in made.items():
            if name not in needed:
                raise _no_place([first])
            if tensor.shape != needed[name].shape:
                because = f"config.json implies {list(needed[name].shape)}, and the checkpoint has {list(tensor.shape)}"
                raise checkpoint_fault(f"{name} has the wrong shape", because, SAME_MODEL)
            if needed[name].is_floating_point() and not tensor.is_floating_point():
                because = "it holds integers, as a quantized one does"
                raise checkpoint_fault(f"{first} has an unsupported type", because, "serve an unquantized checkpoint")
            filled.add(needed[name])
    optional = model._keys_to_ignore_on_load_missing or ()
    missing = [
        name for name, each in needed.items() if each not in filled and (each.is_meta or not _any(optional, name))
    ]
    if missing:
        raise checkpoint_fault(f"the checkpoint lacks {some_tensors(missing)}", "config.json calls for it", SAME_MODEL)
    return recipes


def differing_twins(
    model: Any, recipes: Sequence[Recipe], stored: Mapping[str, StoredTensor], can_tie: CanTie
) -> dict[str, str]:
    """The names that cannot stay tied, each with the earlier name that the model ties it to."""
    state, firsts, differing = model.state_dict(keep_vars=True), dict[Tensor, Recipe](), {}
    for recipe in recipes:
        if (first := firsts.setdefault(state[recipe.target], recipe)) is recipe:
            continue
        is_converted = first.converter or recipe.converter
        if is_converted or not can_tie(*(stored[name] for name in (*first.sources, *recipe.sources))):
            differing[recipe.target] = first.target
    return differing


def untie(model: Any, names: Iterable[str]) -> None:
    for name in names:
        tied = model.get_parameter_or_buffer(name)
        put(model, name, torch.nn.Parameter(torch.empty_like(tied), requires_grad=False))


def _recipes(model: Any, idle: tuple[str, ...], stored: Mapping[str, StoredTensor]) -> list[Recipe]:
    """In the model's order, which is how a step reads its matrices."""
    transforms, state, prefix = get_model_conversion_mapping(model), model.state_dict(), model.base_model_prefix
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    by_pattern = {pattern: each for each in converters for pattern in each.source_patterns}
    spare, buffers = [*_SPARE, *(model._keys_to_ignore_on_load_unexpected or ())], dict(model.named_buffers())
    recipes: dict[str, Recipe] = {}
    extra = []
    for name in sorted(stored, key=dot_natural_key):
        target, pattern = rename_source_key(name, renamings, converters, prefix, state)
        if target not in state and name in state:
            target, pattern = name, None
        if target not in state:
            if not (_any(spare, target) or target.startswith(idle) or {target, f"{prefix}.{target}"} & buffers.keys()):
                extra.append(name)
        elif target in recipes and pattern is None:
            extra.append(name)
        else:
            recipes.setdefault(target, Recipe(target, pattern and by_pattern[pattern])).sources[name] = pattern
    if extra:
        raise _no_place(extra)
    return [recipes[name] for name in state if name in recipes]


def _any(patterns: Sequence[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _no_place(names: list[str]) -> Exception:
    because = "the model that config.json describes has no place for it, so its answers would be wrong"
    return checkpoint_fault(f"the checkpoint also holds {some_tensors(names)}", because, SAME_MODEL)
