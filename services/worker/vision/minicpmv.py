"""MiniCPM-V's resampler: a fixed number of learned queries attend to a slice's patches."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ..checkpoint.parameters import Kind, Parameter, Source
from .ops import Floats, Ops, Rows
from .siglip import Siglip
from .tower import Grid, module, parameter

HEAD_SIZE = 128
_NORM_EPS = 1e-6


@dataclass(frozen=True)
class MiniCpmvTower(Siglip):
    prefix = "vpm"
    queries: int
    drops_a_layer: bool  # The checkpoint may hold one more than `layers`.

    def terms(self) -> dict[str, object]:
        return super().terms() | {"resampler queries": self.queries}

    def skip_rules(self) -> dict[str, str]:
        dropped = {rf"vpm\.encoder\.layers\.{self.layers}\..*": "the config drops it"} if self.drops_a_layer else {}
        return {r"resampler\.pos_embed": "computed from the config"} | dropped

    def parameters(self) -> Iterator[Parameter]:
        yield from super().parameters()
        size = self.outputs
        yield parameter("queries", Kind.VECTOR, ["resampler.query"], self.queries, size)
        if self.width != size:
            yield from module("widen", ["resampler.kv_proj"], size, self.width, bias=False)
        for norm in ("ln_q", "ln_kv", "ln_post"):
            yield from module(norm, [f"resampler.{norm}"], size, bias=True)
        for index, letter in enumerate("qkv"):
            rows = range(index * size, (index + 1) * size)
            weight = Source("resampler.attn.in_proj_weight", (3 * size, size), (rows, range(size)))
            bias = Source("resampler.attn.in_proj_bias", (3 * size,), (rows,))
            yield Parameter(f"vision.{letter}", Kind.TABLE, (weight,))
            yield Parameter(f"vision.{letter}.bias", Kind.VECTOR, (bias,))
        yield from module("out", ["resampler.attn.out_proj"], size, size, bias=True)
        projector = Source("resampler.proj", (size, size), (range(size), range(size)), transposed=True)
        yield Parameter("vision.projector", Kind.TABLE, (projector,))

    def encode(self, ops: Ops, patches: Rows, grid: Grid) -> Rows:
        x = super().encode(ops, patches, grid)
        x = ops.norm(x if self.width == self.outputs else ops.linear(x, "widen"), "ln_kv", _NORM_EPS)
        queries = ops.linear(ops.norm(ops.weight("queries"), "ln_q", _NORM_EPS), "q")
        keys = ops.linear(x + ops.upload(self._sines(grid)), "k")
        x = ops.linear(ops.attend(queries, keys, ops.linear(x, "v"), self.outputs // HEAD_SIZE), "out")
        return ops.linear(ops.norm(x, "ln_post", _NORM_EPS), "projector")

    def _sines(self, grid: Grid) -> Floats:
        """For each patch: the sines and cosines of its column, then those of its row."""
        quarter = self.outputs // 4
        angles = np.outer(np.arange(max(grid)), 10000.0 ** (-np.arange(quarter) / quarter))
        table = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        rows, columns = np.indices(grid).reshape(2, -1)
        return np.hstack([table[columns], table[rows]])
