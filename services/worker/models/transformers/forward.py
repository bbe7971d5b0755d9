"""A step's forward pass: the model's code runs as one call between the runner's own."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...backends.ops import Activations, AttentionParams, Batch, LayerCache
from .calling import Caller, by_token
from .ops import TensorOps
from .survey import Layer


class TransformersForward:
    def __init__(self, model: Any, layers: Sequence[Layer], ops: TensorOps, length: int, vocab_size: int) -> None:
        self._caller, self._ops, self._vocab_size = Caller(model), ops, vocab_size
        unrotated = ops.backend.new_vector(np.zeros((length, 0), np.float32))  # The model's code places its tokens.

        def attention(layer: Layer) -> AttentionParams:
            head_starts = tuple(range(0, layer.heads + 1, layer.heads // layer.kv_heads))
            return AttentionParams(head_starts, layer.head_size, 0, unrotated, layer.window)

        self._layers = [(layer, attention(layer)) for layer in layers]

    def __call__(self, batch: Batch, caches: Sequence[LayerCache]) -> Activations:
        backend = self._ops.backend
        logits = backend.new_rows(batch, self._vocab_size, sampled_only=True)
        backend.between_ranks(lambda out: self._run(batch, caches, torch.as_tensor(out)), logits)
        return logits

    def _run(self, batch: Batch, caches: Sequence[LayerCache], out: Tensor) -> None:
        ops, calls = self._ops, zip(self._layers, caches, strict=True)

        def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, **_: Any) -> Tensor:
            (layer, attention), cache = next(calls)
            size = layer.head_size
            if not math.isclose(factor := layer.scaling * size**0.5, 1):  # The kernels divide by that root.
                q = q * factor
            heads = [
                by_token(x if x.shape[3] == size else nn.functional.pad(x, (0, size - x.shape[3]))) for x in (q, k, v)
            ]
            qkv = torch.cat(heads, dim=1).flatten(1).to(ops.dtype).contiguous()
            mixed = ops.attend(qkv, attention, cache, batch).view(len(qkv), -1, size)
            return mixed[..., : layer.value_size].to(v.dtype)

        out.copy_(self._caller.logits(attend, *ops.inputs(batch))[:, : self._vocab_size])
        if next(calls, None):
            raise RuntimeError("the model left out a layer's attention, which it never did in its dry run")
