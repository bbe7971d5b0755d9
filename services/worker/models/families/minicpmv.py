"""MiniCPM-V 2.6: Qwen2, SigLIP, and a resampler in which a fixed number of learned queries attend to the patches."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ....common.errors import quoted
from ...backends.ops import Activations
from ...checkpoint.config import Config
from ...checkpoint.parameters import Kind, Parameter
from ...layers.base import Context
from ...layers.linear import Linear, unquantized_linear
from ...layers.norms import LayerNorm
from ...layers.sharding import Dim, Replicated, Shard, concatenated, source_of
from ...layers.siglip import Siglip
from ...layers.vector import replicated_vector
from ...layers.vision import Grid, TowerSizes, VisionTower
from ..architecture import Architecture
from ..tower_config import read_tower, tower_defaults
from . import qwen

_HEAD_SIZE = 128
_NORM_EPS = 1e-6


class _InProjection(Linear):
    """One of q, k and v, which torch's MultiheadAttention stores in one tensor."""

    def __init__(self, letter: str, rows: Dim, size: int) -> None:
        super().__init__([(f"resampler.attn.{letter}", rows)], Replicated(size), bias=True, kind=Kind.TABLE)

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        rows = self.outputs[0][1]
        yield Parameter(self.name, self.kind, (source_of("resampler.attn.in_proj_weight", shard, rows, *self.inputs),))
        yield Parameter(self.bias_name, Kind.VECTOR, (source_of("resampler.attn.in_proj_bias", shard, rows),))


class _Projector(Linear):
    """A bare parameter, stored as [inputs, outputs]."""

    def __init__(self, size: int) -> None:
        super().__init__([("resampler.proj", Replicated(size))], Replicated(size), kind=Kind.TABLE)

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        source = source_of("resampler.proj", shard, self.outputs[0][1], *self.inputs)
        yield Parameter(self.name, self.kind, (replace(source, transposed=True),))


class _Tower(VisionTower):
    def __init__(self, sizes: TowerSizes, eps: float, queries: int) -> None:
        self.sizes, size = sizes, sizes.outputs
        self.siglip = Siglip("vpm", sizes, eps)
        self.queries = replicated_vector("resampler.query", queries, size)
        widen = unquantized_linear("resampler.kv_proj", size, sizes.width, bias=False)
        self.widen = None if sizes.width == size else widen
        self.q_norm, self.kv_norm, self.last_norm = (
            LayerNorm(f"resampler.{name}", size, _NORM_EPS) for name in ("ln_q", "ln_kv", "ln_post")
        )
        thirds = zip("qkv", concatenated(*[Replicated(size)] * 3), strict=True)
        self.q, self.k, self.v = (_InProjection(letter, rows, size) for letter, rows in thirds)
        self.out = unquantized_linear("resampler.attn.out_proj", size, size, bias=True)
        self.projector = _Projector(size)

    def forward(self, x: Activations, context: Context) -> Activations:
        runner = context.batch.runner
        x = self.siglip.forward(x, context)
        x = self.kv_norm.forward(self.widen.forward(x, context) if self.widen else x, context)
        queries = self.q_norm.forward(runner.as_activations(self.queries.values(context)), context)
        placed = runner.as_activations(runner.as_array(x) + runner.upload(self._sines(context.batch.grid)))
        projected = self.q.forward(queries, context), self.k.forward(placed, context), self.v.forward(x, context)
        x = self.out.forward(context.ops.attend_all(*projected, self.sizes.outputs // _HEAD_SIZE), context)
        return self.projector.forward(self.last_norm.forward(x, context), context)

    def _sines(self, grid: Grid) -> NDArray[np.float32]:
        """For each patch: the sines and cosines of its column, then those of its row."""
        quarter = self.sizes.outputs // 4
        angles = np.outer(np.arange(max(grid)), 10000.0 ** (-np.arange(quarter) / quarter))
        table = np.hstack([np.sin(angles), np.cos(angles)]).astype(np.float32)
        rows, columns = np.indices(grid).reshape(2, -1)
        return np.hstack([table[columns], table[rows]])


def build(config: Config) -> Architecture:
    """Other versions go by the same name, and have other decoders."""
    if str(version := config.values.get("version")) != "2.6":
        raise config.wrong("version", f"it is {quoted(version)}, and only 2.6 is supported", "serve MiniCPM-V 2.6")
    text = qwen.build_qwen2(config).decoder
    if (hidden_size := text.embedding.hidden_size) % _HEAD_SIZE:
        raise config.wrong("hidden_size", f"it is {hidden_size}, and the resampler's heads are {_HEAD_SIZE} wide")
    vision = config.section("vision_config").with_defaults(tower_defaults(768, 3072, 12, 12, 224, 16))
    sizes = read_tower(vision, hidden_size, "gelu_pytorch_tanh")
    unused = {r"resampler\.pos_embed": "computed from the config"}
    if config.get("drop_vision_last_layer", bool, True):
        sizes = replace(sizes, layers=sizes.layers - 1)
        unused[rf"vpm\.encoder\.layers\.{sizes.layers}\..*"] = "the config drops it"
    tower = _Tower(sizes, vision.positive("layer_norm_eps", 1e-6), config.size("query_num", 64))
    return Architecture(text, tower, prefixes=(("llm.", ""),), unused=unused)
