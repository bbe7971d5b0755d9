"""Gives a checkpoint's tensors the names that the layers ask for: those of a published text model."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from ...common.errors import quoted
from .headers import ELEMENT_BYTES, StoredTensor, checkpoint_fault

_BASE = "model."  # transformers adds or removes it to make a name fit, so a base model's checkpoint loads.
_ROOT = re.compile(r"(model\.)?[^.]*")

# Given the rest of a tensor's name within a module: the tensors that it stands for, under their whole names.
Rename = Callable[[str, StoredTensor], list[tuple[str, StoredTensor]]]


def rename_tensors(
    stored: Mapping[str, StoredTensor],
    wanted: Iterable[str],
    prefixes: Sequence[tuple[str, str]],
    renames: Mapping[str, Rename],
) -> dict[str, StoredTensor]:
    """A tensor that fits nowhere keeps its name, and the plan refuses it."""
    tensors, roots = {}, {"lm_head", *map(_root, wanted)}
    for name, tensor in stored.items():
        fitting = next((each for each in _candidates(name, prefixes) if _root(each) in roots), name)
        for new_name, own in _by_module(fitting, tensor, renames):
            if new_name in tensors:
                because = f"one is named {quoted(name)}"
                raise checkpoint_fault(f"the checkpoint holds {quoted(new_name)} twice", because)
            tensors[new_name] = own
    return tensors


def matrix_in_stack(stack: StoredTensor, index: int, first_row: int, rows: int) -> StoredTensor:
    _, height, width = stack.shape
    matrix_stride, row_stride, _ = stack.strides or (height * width, width, 1)
    offset = stack.offset + (index * matrix_stride + first_row * row_stride) * ELEMENT_BYTES[stack.code]
    return dataclasses.replace(stack, shape=(rows, width), offset=offset, strides=stack.strides[1:])


def _root(name: str) -> str:
    """The top module that a tensor is in, such as model.layers or lm_head."""
    return match[0] if (match := _ROOT.match(name)) else ""


def _candidates(name: str, prefixes: Sequence[tuple[str, str]]) -> Iterator[str]:
    """An image model nests its decoder, and either of the two may have its base prefix once too often or too seldom."""
    for outer in (name, _BASE + name, name.removeprefix(_BASE)):
        inner = next((new + outer[len(old) :] for old, new in prefixes if outer.startswith(old)), outer)
        yield from (inner, _BASE + inner, inner.removeprefix(_BASE))


def _by_module(name: str, tensor: StoredTensor, renames: Mapping[str, Rename]) -> list[tuple[str, StoredTensor]]:
    dot, longest = -1, 200  # No module's name is longer, and a header's may be of any length.
    while renames and (dot := name.find(".", dot + 1, longest)) >= 0:
        if rename := renames.get(name[:dot]):
            return rename(name[dot + 1 :], tensor)
    return [(name, tensor)]
