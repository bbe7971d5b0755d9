"""Whether a model whose config ties its output head to its embedding really has one matrix for both."""

from typing import NamedTuple

from .headers import StoredTensor
from .ties import CanTie, untied_notice

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_PACKED_HEADS = {"lm_head.qweight", "lm_head.weight_packed", "lm_head.weight_scale", "lm_head.weight_scale_inv"}


class Head(NamedTuple):
    is_tied: bool
    tensors: dict[str, StoredTensor]  # The whole checkpoint's. If the head is tied, only the embedding is among them.
    notice: str = ""


def settle_tied_head(tensors: dict[str, StoredTensor], can_tie: CanTie) -> Head:
    embedding, head = tensors.get(_EMBEDDING), tensors.get(_HEAD)
    if _PACKED_HEADS & tensors.keys():
        return Head(False, tensors, untied_notice(_HEAD, _EMBEDDING))
    if head is None:
        return Head(True, tensors)
    others = {name: each for name, each in tensors.items() if name != _HEAD}
    if embedding is None:  # safetensors' save_model keeps the name that sorts first.
        return Head(True, others | {_EMBEDDING: head})
    if head.shape != embedding.shape:
        notice = f"{_HEAD} is not loaded: the config ties it to {_EMBEDDING}, and it has another shape."
        return Head(True, others, notice)
    if can_tie(embedding, head):
        return Head(True, others)
    return Head(False, tensors, untied_notice(_HEAD, _EMBEDDING))
