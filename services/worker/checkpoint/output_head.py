"""Whether a model whose config ties its output head to its embedding really has one matrix for both."""

from typing import NamedTuple

from .headers import StoredTensor
from .ties import CanTie, untied_notice

_PACKED_SUFFIXES = ("qweight", "weight_packed", "weight_scale", "weight_scale_inv")


class Head(NamedTuple):
    is_tied: bool
    tensors: dict[str, StoredTensor]  # The whole checkpoint's. If the head is tied, only the embedding is among them.
    notice: str = ""


def settle_tied_head(tensors: dict[str, StoredTensor], embedding_name: str, head_name: str, can_tie: CanTie) -> Head:
    embedding, head = tensors.get(embedding_name), tensors.get(head_name)
    if any(head_name.removesuffix("weight") + suffix in tensors for suffix in _PACKED_SUFFIXES):
        return Head(False, tensors, untied_notice(head_name, embedding_name))
    if head is None:
        return Head(True, tensors)
    others = {name: each for name, each in tensors.items() if name != head_name}
    if embedding is None:  # safetensors' save_model keeps the name that sorts first.
        return Head(True, others | {embedding_name: head})
    if head.shape != embedding.shape:
        notice = f"{head_name} is not loaded: the config ties it to {embedding_name}, and it has another shape."
        return Head(True, others, notice)
    if can_tie(embedding, head):
        return Head(True, others)
    return Head(False, tensors, untied_notice(head_name, embedding_name))
