"""SigLIP, for slices of any shape: the tower of SmolVLM and of MiniCPM-V."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from ..checkpoint.parameters import Kind, Parameter
from .ops import Ops, Rows
from .tower import Grid, Tower, attend_fused, module, parameter


@dataclass(frozen=True)
class Siglip(Tower):
    prefix: ClassVar[str]
    norm_eps: float

    def terms(self) -> dict[str, object]:
        return super().terms() | {"norm epsilon": self.norm_eps}

    def parameters(self) -> Iterator[Parameter]:
        width, patch, embeddings = self.width, self.patch_size, f"{self.prefix}.embeddings"
        yield from module("patches", [f"{embeddings}.patch_embedding"], width, 3, patch, patch, bias=True)
        yield parameter("positions", Kind.VECTOR, [f"{embeddings}.position_embedding.weight"], self.side**2, width)
        for layer in range(self.layers):
            block = f"{self.prefix}.encoder.layers.{layer}"
            for name, modules, shape in (
                ("attention_norm", ["layer_norm1"], [width]),
                ("qkv", [f"self_attn.{letter}_proj" for letter in "qkv"], [width, width]),
                ("out", ["self_attn.out_proj"], [width, width]),
                ("mlp_norm", ["layer_norm2"], [width]),
                ("up", ["mlp.fc1"], [self.mlp_size, width]),
                ("down", ["mlp.fc2"], [width, self.mlp_size]),
            ):
                yield from module(f"{layer}.{name}", [f"{block}.{each}" for each in modules], *shape, bias=True)
        yield from module("final_norm", [f"{self.prefix}.post_layernorm"], width, bias=True)

    def encode(self, ops: Ops, patches: Rows, grid: Grid) -> Rows:
        positions = self._buckets(grid.high)[:, None] * self.side + self._buckets(grid.wide)
        x = ops.weight("positions")[positions.ravel()] + ops.linear(patches, "patches")
        for layer in range(self.layers):
            qkv = ops.linear(ops.norm(x, f"{layer}.attention_norm", self.norm_eps), f"{layer}.qkv")
            x += ops.linear(attend_fused(ops, qkv, self.heads), f"{layer}.out")
            inner = ops.linear(ops.norm(x, f"{layer}.mlp_norm", self.norm_eps), f"{layer}.up")
            x += ops.linear(ops.activate(inner, self.activation), f"{layer}.down")
        return ops.norm(x, "final_norm", self.norm_eps)

    def _buckets(self, count: int) -> NDArray[np.intp]:
        """An edge's patches, spread over the trained positions. Ties fall as they do in transformers' float32."""
        fractions = np.arange(count, dtype=np.float32) * (np.float32(1) / np.float32(count))
        return np.searchsorted((np.arange(1, self.side) / self.side).astype(np.float32), fractions, "right")
