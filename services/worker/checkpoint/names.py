"""Gives a checkpoint's tensors the names that the parameters have: those of a published text model."""

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping

from ...common.errors import quoted
from ..models.architecture import Architecture, Experts
from .headers import ELEMENT_BYTES, StoredTensor, checkpoint_fault

_BASE = "model."  # transformers adds or removes it to make a name fit, so a base model's checkpoint loads.
_ROOT = re.compile(r"(model\.)?[^.]*")
_MLP = re.compile(r"model\.layers\.(\d+)\.(?:mlp|block_sparse_moe)\.(.*)")


def rename_tensors(
    stored: Mapping[str, StoredTensor], model: Architecture, wanted: Iterable[str]
) -> dict[str, StoredTensor]:
    """A tensor that fits nowhere keeps its name, and the plan refuses it."""
    tensors, roots = {}, {"lm_head", *map(_root, wanted)}
    for name, tensor in stored.items():
        fitting = next((each for each in _candidates(name, model) if _root(each) in roots), name)
        if model.tower and tensor.interleaved_head and fitting.startswith("vision_tower."):
            tensor = dataclasses.replace(tensor, interleaved_head=model.tower.width // model.tower.heads)
        for new_name, part in _by_expert(fitting, tensor, model.experts) if model.experts else [(fitting, tensor)]:
            if new_name in tensors:
                because = f"one is named {quoted(name)}"
                raise checkpoint_fault(f"the checkpoint holds {quoted(new_name)} twice", because)
            tensors[new_name] = part
    return tensors


def _root(name: str) -> str:
    """The part of the model that a tensor is in, such as model.layers or lm_head."""
    return match[0] if (match := _ROOT.match(name)) else ""


def _candidates(name: str, model: Architecture) -> Iterator[str]:
    """An image model nests its decoder, and either of the two may have its base prefix once too often or too seldom."""
    for outer in (name, _BASE + name, name.removeprefix(_BASE)):
        inner = next((new + outer[len(old) :] for old, new in model.prefixes if outer.startswith(old)), outer)
        yield from (inner, _BASE + inner, inner.removeprefix(_BASE))


def _by_expert(name: str, tensor: StoredTensor, experts: Experts) -> list[tuple[str, StoredTensor]]:
    """In memory, transformers 5 stacks a layer's experts under `mlp`. Only save_pretrained undoes that."""
    if not (match := _MLP.fullmatch(name)) or int(match[1]) not in experts.layers:
        return [(name, tensor)]
    module, rest = f"model.layers.{match[1]}.{experts.module}", match[2]
    linears = {"experts.gate_up_proj": experts.linears[:2], "experts.down_proj": experts.linears[2:]}.get(rest)
    if not linears or tensor.code not in ELEMENT_BYTES:
        return [(f"{module}.{rest}", tensor)]
    if len(tensor.shape) != 3 or tensor.shape[0] != experts.count or tensor.shape[1] % len(linears):
        because = (
            f"it should stack {experts.count} experts' matrices, and {tensor.path.name} holds {list(tensor.shape)}"
        )
        raise checkpoint_fault(f"{name} has the wrong shape", because, "check the number of experts in the config")
    rows = tensor.shape[1] // len(linears)
    return [
        (f"{module}.experts.{expert}.{linear}.weight", _matrix_in(tensor, expert, place * rows, rows))
        for expert in range(experts.count)
        for place, linear in enumerate(linears)
    ]


def _matrix_in(stack: StoredTensor, index: int, first_row: int, rows: int) -> StoredTensor:
    _, height, width = stack.shape
    matrix_stride, row_stride, _ = stack.strides or (height * width, width, 1)
    offset = stack.offset + (index * matrix_stride + first_row * row_stride) * ELEMENT_BYTES[stack.code]
    return dataclasses.replace(stack, shape=(rows, width), offset=offset, strides=stack.strides[1:])
