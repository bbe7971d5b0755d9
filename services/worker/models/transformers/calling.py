"""Calls a model on a packed batch, with our function in the place of its attention."""

import inspect
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import transformers
from torch import Tensor, nn

# It takes the module, the queries, keys and values as [1, heads, tokens, size], the mask and options.
# It returns [tokens, heads, size].
Attend = Callable[..., Tensor]

UNMASKED = "tokenyard"  # transformers builds no mask for a name that has no mask function.
MASKED = "tokenyard_masked"
_attend: ContextVar[Attend] = ContextVar("attend")  # Not every model passes its arguments down to its attention.


class Caller:
    def __init__(self, model: Any, implementation: str = UNMASKED) -> None:
        self._model = model
        self._picks_rows = "logits_to_keep" in inspect.signature(model.forward).parameters
        for module in model.modules():
            if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
                config._attn_implementation = implementation

    def logits(self, attend: Attend, tokens: Tensor, positions: Tensor | None, rows: Tensor) -> Tensor:
        """Of those rows. Without `positions`, the model takes the tokens for one whole sequence."""
        inputs: dict[str, Any] = {"input_ids": tokens[None], "use_cache": False}
        if positions is not None:
            inputs["position_ids"] = positions[None]
        if self._picks_rows:
            inputs["logits_to_keep"] = rows
        before = _attend.set(attend)
        try:
            with torch.no_grad():
                output = self._model(**inputs)
        finally:
            _attend.reset(before)
        logits: Tensor = (output[0] if isinstance(output, tuple) else output.logits)[0]
        return logits if self._picks_rows else logits[rows]


def by_token(heads: Tensor) -> Tensor:
    return heads[0].transpose(0, 1)


def _attention(module: nn.Module, *operands: Any, **options: Any) -> tuple[Tensor, None]:
    mask = operands[3] if len(operands) > 3 else options.pop("attention_mask", None)
    return _attend.get()(module, *operands[:3], mask, **options)[None].contiguous(), None


for _name in (UNMASKED, MASKED):
    transformers.AttentionInterface.register(_name, _attention)
