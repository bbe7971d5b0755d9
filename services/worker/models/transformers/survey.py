"""What a model asks of each call of its attention, and whether ours can give that."""

import sys
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from transformers.masking_utils import eager_mask

from .calling import MASKED, by_token
from .refusals import Unfit, failing_as

_TOLERANCE = 2e-3  # Of a row's largest value.
_LACKED = {
    "softcap": "soft-caps its scores (attn_logit_softcapping)",
    "s_aux": "has sinks",
    "alibi": "uses ALiBi",
    "position_bias": "adds a bias to its scores",
}
_HARMLESS_TENSORS = {"position_ids", "cache_position", "position_embeddings", "logits_to_keep"}


class Layer(NamedTuple):
    """One call of attention. A forward pass makes the same calls in the same order, whatever its batch."""

    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    scaling: float
    window: int  # As in `AttentionParams`.

    @property
    def head_size(self) -> int:
        """In the cache, where keys and values are padded to one even size."""
        return (max(self.key_size, self.value_size) + 1) // 2 * 2


class Survey:
    """An attention function for one whole sequence, which keeps all that it is given and gives."""

    def __init__(self, length: int) -> None:
        self._length = length
        self._windows: dict[object, int] = {}
        self.layers: list[Layer] = []
        self.inputs: list[list[Tensor]] = []
        self.outputs: list[Tensor] = []

    def __call__(self, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **options: Any) -> Tensor:
        for name, value in options.items():
            if value is not None and name in _LACKED:
                raise Unfit(f"its attention {_LACKED[name]}, which Tokenyard's attention cannot do")
            if isinstance(value, Tensor) and name not in _HARMLESS_TENSORS:
                raise Unfit(f"its attention takes `{name}`, which Tokenyard's attention cannot apply")
        if len(q) != 1 or q.shape[2] != k.shape[2] or k.shape[:3] != v.shape[:3] or q.shape[1] % k.shape[1]:
            raise Unfit("its attention does not have one key and one value for each token")
        scaling = options.get("scaling") or q.shape[3] ** -0.5
        layer = Layer(
            q.shape[1], k.shape[1], k.shape[3], v.shape[3], float(scaling), self._window(module, mask, options)
        )
        visible = _within(layer.window, torch.arange(q.shape[2])[:, None], torch.arange(q.shape[2]))
        output = by_token(nn.functional.scaled_dot_product_attention(q, k, v, visible, scale=scaling, enable_gqa=True))
        if own := getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None):
            added = torch.where(visible, 0, -torch.inf)[None, None]
            if differ(output, own(module, q, k, v, added, **options)[0][0]):
                raise Unfit("its attention is more than a softmax of scaled products, and Tokenyard's is only that")
        self.layers.append(layer)
        self.inputs.append([by_token(each).clone() for each in (q, k, v)])
        self.outputs.append(output)
        return output.clone()

    def _window(self, module: nn.Module, mask: Any, options: dict[str, Any]) -> int:
        if mask is None:
            if not (getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]):
                raise Unfit("its attention is not causal")
            return int(options.get("sliding_window") or 0)
        if (rule := getattr(mask, "rule", None)) is None:
            raise Unfit("it makes an attention mask of its own, and Tokenyard's attention has only sliding windows")
        if rule not in self._windows:
            with failing_as("its attention mask depends on more than positions"):
                self._windows[rule] = _window_of(rule, self._length)
        return self._windows[rule]


def differ(ours: Tensor, theirs: Tensor) -> bool:
    """By more than rounding, in any row."""
    if ours.shape != theirs.shape:
        return True
    return not ((ours - theirs).flatten(1).abs().amax(1) <= _TOLERANCE * theirs.flatten(1).abs().amax(1)).all()


def _window_of(rule: Any, length: int) -> int:
    """Ask the mask's rule about positions all over the context: a short dry run would never leave a window."""
    keys, zero = torch.arange(length), torch.tensor(0)

    def seen(position: int) -> Tensor:
        visible: Tensor = rule(zero, zero, torch.tensor(position), keys)
        return visible.expand(length)

    if seen(0)[1:].any():
        raise Unfit("its attention is not causal")
    window = int(seen(length - 1).sum()) % length
    for position in {min(each, length - 1) for each in (1, window, window + 1, length // 3, length - 2, length)}:
        if not torch.equal(seen(position), _within(window, torch.tensor(position), keys)):
            because = "its attention mask is neither causal nor a sliding window"
            raise Unfit(because, "if it attends in chunks, give a --max-model-len of one chunk")
    return window


def _within(window: int, queries: Tensor, keys: Tensor) -> Tensor:
    return (keys <= queries) & (keys > queries - window) if window else keys <= queries


def _mask_with_its_rule(**arguments: Any) -> Any:
    arguments["allow_is_bidirectional_skip"] = False
    mask: Any = eager_mask(**arguments)
    mask.rule = arguments["mask_function"]
    return mask


transformers.AttentionMaskInterface.register(MASKED, _mask_with_its_rule)
