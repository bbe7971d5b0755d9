"""Pixtral's tower, with rotary positions in two dimensions. Each patch becomes one row."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..checkpoint.parameters import Parameter
from .ops import Activation, Floats, Ops, Rows
from .tower import Grid, Tower, attend_fused, module

_NORM_EPS = 1e-5


@dataclass(frozen=True)
class PixtralTower(Tower):
    theta: float
    projector_activation: Activation
    projector_bias: bool
    unused_layers: int  # Those past the one whose output is taken.

    def terms(self) -> dict[str, object]:
        return super().terms() | {
            "rotary": self.theta,
            "projector": [self.projector_activation.value, self.projector_bias],
        }

    def skip_rules(self) -> dict[str, str]:
        unused = range(self.layers, self.layers + self.unused_layers)
        return {rf"vision_tower\.transformer\.layers\.{layer}\..*": "its output is not used" for layer in unused}

    def parameters(self) -> Iterator[Parameter]:
        width, patch = self.width, self.patch_size
        yield from module("patches", ["vision_tower.patch_conv"], width, 3, patch, patch, bias=False)
        yield from module("first_norm", ["vision_tower.ln_pre"], width, bias=False)
        for layer in range(self.layers):
            block = f"vision_tower.transformer.layers.{layer}"
            for name, modules, shape in (
                ("attention_norm", ["attention_norm"], [width]),
                ("qkv", [f"attention.{letter}_proj" for letter in "qkv"], [width, width]),
                ("out", ["attention.o_proj"], [width, width]),
                ("mlp_norm", ["ffn_norm"], [width]),
                ("gate", ["feed_forward.gate_proj"], [self.mlp_size, width]),
                ("up", ["feed_forward.up_proj"], [self.mlp_size, width]),
                ("down", ["feed_forward.down_proj"], [width, self.mlp_size]),
            ):
                yield from module(f"{layer}.{name}", [f"{block}.{each}" for each in modules], *shape, bias=False)
        for name, inputs in (("linear_1", width), ("linear_2", self.outputs)):
            yield from module(name, [f"multi_modal_projector.{name}"], self.outputs, inputs, bias=self.projector_bias)

    def encode(self, ops: Ops, patches: Rows, grid: Grid) -> Rows:
        cos, sin = map(ops.upload, self._angles(grid))
        x = ops.norm(ops.linear(patches, "patches"), "first_norm", _NORM_EPS)
        for layer in range(self.layers):
            qkv = ops.linear(ops.norm(x, f"{layer}.attention_norm", _NORM_EPS), f"{layer}.qkv")
            halves = qkv[:, : 2 * self.width].reshape(len(x), 2 * self.heads, 2, -1)  # A view.
            first, second = halves[:, :, 0], halves[:, :, 1]
            first[...], second[...] = first * cos - second * sin, second * cos + first * sin
            x += ops.linear(attend_fused(ops, qkv, self.heads), f"{layer}.out")
            normed = ops.norm(x, f"{layer}.mlp_norm", _NORM_EPS)
            gate, up = ops.linear(normed, f"{layer}.gate"), ops.linear(normed, f"{layer}.up")
            x += ops.linear(ops.activate(gate, self.activation, times=up), f"{layer}.down")
        return ops.linear(ops.activate(ops.linear(x, "linear_1"), self.projector_activation), "linear_2")

    def _angles(self, grid: Grid) -> tuple[Floats, Floats]:
        """Cosines and sines, [patches, 1, pairs]. A patch's row takes the even frequencies, and its column the odd."""
        pairs = self.width // self.heads // 2
        frequencies = self.theta ** (-np.arange(pairs) / pairs)
        rows, columns = np.indices(grid).reshape(2, -1)
        angles = np.hstack([np.outer(rows, frequencies[::2]), np.outer(columns, frequencies[1::2])])[:, None]
        return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)
