"""What training leaves in a checkpoint, whichever code runs the model."""

import re
from collections.abc import Collection, Iterable

from ...common.errors import quoted
from ...common.sources.foreign import MERGE_THE_ADAPTER
from .headers import checkpoint_fault
from .matching import some_tensors

# Patterns of whole names.
BUFFERS = (
    r"(.*\.)?(rotary_emb\.(inv_freq|original_inv_freq|cos_cached|sin_cached)|position_ids|causal_mask|_extra_state)"
)
TRAINING_HEADS = r"(v_head|value_head|score)\..*"  # For reinforcement learning. No logit depends on them.

_ADAPTER = re.compile(r"\.(lora_[AB]|lora_embedding_[AB]|base_layer|modules_to_save)\b")
_WRAPPERS = {
    r"(?:^|\.)(_orig_mod\.)": "torch.compile",
    r"(?:^|\.)(_fsdp_wrapped_module\.)": "FSDP",
    r"(?:^|\.)(_checkpoint_wrapped_module\.)": "activation checkpointing",
    r"^(module\.)": "DistributedDataParallel or DeepSpeed",
    r"^(base_model\.model\.)": "PEFT",
}


def training_heads_notice(unread: Iterable[str]) -> str:
    heads = [name for name in unread if re.fullmatch(TRAINING_HEADS, name)]
    return f"A head that only training uses is not loaded: {some_tensors(heads)}." if heads else ""


def refuse_wrapped(names: Collection[str]) -> None:
    """Call this when the tensors do not fit the model. transformers would put random weights in their place."""
    if name := next(filter(_ADAPTER.search, names), None):
        because = f"it has {quoted(name)}, and an adapter is read only from PEFT's own files"
        raise checkpoint_fault("the checkpoint holds a PEFT adapter that was not merged", because, MERGE_THE_ADAPTER)
    for pattern, wrapper in _WRAPPERS.items():
        if found := next(filter(None, map(re.compile(pattern).search, names)), None):
            because = f"{wrapper} put {quoted(found[1])} in names such as {quoted(found.string)}"
            fix = f"save the unwrapped model, or take {quoted(found[1])} out of the names"
            raise checkpoint_fault("the checkpoint was saved from a wrapper around the model", because, fix)
