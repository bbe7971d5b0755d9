"""Gives a checkpoint's tensors the names that the layers ask for: those of a published text model."""

import dataclasses
import math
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
        fitting = next((each for each in candidate_names(name, prefixes) if _root(each) in roots), name)
        for new_name, own in _by_module(fitting, tensor, renames):
            if new_name in tensors:
                because = f"one is named {quoted(name)}"
                raise checkpoint_fault(f"the checkpoint holds {quoted(new_name)} twice", because)
            tensors[new_name] = own
    return tensors


def in_stack(stack: StoredTensor, index: int) -> StoredTensor:
    """This and the next few are views of the same bytes."""
    return _view(stack, index * _strides(stack)[0], stack.shape[1:], stack.strides[1:])


def some_rows(tensor: StoredTensor, rows: range) -> StoredTensor:
    return _view(tensor, rows.start * _strides(tensor)[0], (len(rows), *tensor.shape[1:]), tensor.strides)


def every_other_row(tensor: StoredTensor, first: int) -> StoredTensor:
    step, *others = _strides(tensor)
    return _view(tensor, first * step, (tensor.shape[0] // 2, *tensor.shape[1:]), (2 * step, *others))


def transposed(matrix: StoredTensor) -> StoredTensor:
    return _view(matrix, 0, matrix.shape[::-1], _strides(matrix)[::-1])


def merge_last_two(tensor: StoredTensor) -> StoredTensor:
    """One that is not contiguous stays as it is."""
    return tensor if tensor.strides else _view(tensor, 0, (*tensor.shape[:-2], math.prod(tensor.shape[-2:])), ())


def _strides(tensor: StoredTensor) -> tuple[int, ...]:
    return tensor.strides or tuple(math.prod(tensor.shape[axis + 1 :]) for axis in range(len(tensor.shape)))


def _view(tensor: StoredTensor, skipped: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> StoredTensor:
    offset = tensor.offset + skipped * ELEMENT_BYTES[tensor.code]
    return dataclasses.replace(tensor, shape=shape, offset=offset, strides=strides)


def within_roots(names: Iterable[str]) -> str:
    """A pattern for every tensor in the same top modules as these."""
    return rf"({'|'.join(map(re.escape, sorted(set(map(_root, names)))))})\..*"


def _root(name: str) -> str:
    """The top module that a tensor is in, such as model.layers or lm_head."""
    return match[0] if (match := _ROOT.match(name)) else ""


def candidate_names(name: str, prefixes: Sequence[tuple[str, str]]) -> Iterator[str]:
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
