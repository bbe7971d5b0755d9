"""An image model's checkpoint nests its decoder. This gives those tensors the names that they have in a text model."""

import dataclasses
from collections.abc import Mapping

from ...common.errors import quoted
from ..models.architecture import Architecture
from .headers import StoredTensor, checkpoint_fault


def rename_tensors(stored: Mapping[str, StoredTensor], model: Architecture) -> dict[str, StoredTensor]:
    tensors = {}
    for name, tensor in stored.items():
        new_name = next((new + name[len(old) :] for old, new in model.prefixes if name.startswith(old)), name)
        if new_name in tensors:
            raise checkpoint_fault(f"the checkpoint holds {quoted(new_name)} twice", f"one is named {quoted(name)}")
        if model.tower and tensor.interleaved_head and new_name.startswith("vision_tower."):
            tensor = dataclasses.replace(tensor, interleaved_head=model.tower.width // model.tower.heads)
        tensors[new_name] = tensor
    return tensors
