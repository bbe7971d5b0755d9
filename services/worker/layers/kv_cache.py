"""A layer's part of the KV cache. Attention layers that share their keys and values share one of these."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ..backends.ops import Vector
from ..cache.spec import CacheSpec
from ..checkpoint.headers import StoredTensor
from ..checkpoint.names import Rename
from ..checkpoint.parameters import Kind, Parameter
from .base import Context, Layer
from .sharding import Heads, Shard, source_of

# Quantizers put a scale beside the attention, or within one of its projections.
_SCALE = re.compile(r"(?:\w+\.)?(k|v|kv)_scale|([kv])_proj\.output_scale")


class KVCache(Layer):
    is_fp8 = False  # --kv-cache-dtype sets it, once the model is described.

    def __init__(self, module: str, heads: Heads, window: int = 0, is_latent: bool = False) -> None:
        """`module` is the attention's."""
        self._module, self._heads, self.window, self._is_latent = module, heads, window, is_latent
        self._scales = f"{module}.k_scale", f"{module}.{'k' if is_latent else 'v'}_scale"

    def cache(self, shard: Shard) -> CacheSpec:
        heads = len(self._heads.own_kv(shard))
        return CacheSpec(heads, self._heads.size, self.window, is_latent=self._is_latent, is_fp8=self.is_fp8)

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        if self.is_fp8:
            sources = (source_of(name, shard, replace(self._heads, size=1).kv_dim) for name in self._scales)
            yield Parameter(self._scales[0], Kind.VECTOR, tuple(sources), is_optional_scale=True)

    def renames(self) -> Mapping[str, Rename]:
        return {self._module: self._by_head} if self.is_fp8 else {}

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"FP8 cache": self.is_fp8}

    def scales(self, context: Context) -> Vector | None:
        return context.weights.get(self._scales[0])

    def _by_head(self, suffix: str, tensor: StoredTensor) -> list[tuple[str, StoredTensor]]:
        """Most checkpoints have one scale for all KV heads, which is then read once for each."""
        if not (match := _SCALE.fullmatch(suffix)):
            return [(f"{self._module}.{suffix}", tensor)]
        if set(tensor.shape) <= {1}:
            tensor = replace(tensor, shape=(self._heads.kv,), strides=(0,))
        elif set(tensor.shape[1:]) <= {1}:
            tensor = replace(tensor, shape=tensor.shape[:1], strides=tensor.strides[:1])
        return [(f"{self._module}.{letter}_scale", tensor) for letter in match[1] or match[2]]
