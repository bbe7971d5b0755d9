"""Gemma 4's vision tower, and the embedder that takes its place in the Unified class. Both keep an image's shape."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ...backends.ops import Activation, Activations, Vector
from ...checkpoint.config import Config
from ...checkpoint.headers import StoredTensor
from ...checkpoint.names import Rename
from ...checkpoint.unsupported import unsupported
from ...layers.base import Context, Sublayer
from ...layers.block import Block
from ...layers.linear import unquantized_linear
from ...layers.norms import LayerNorm, NormedOutput, RMSNorm
from ...layers.vector import replicated_vector
from ...layers.vision import AnyShapeTower, Grid, TowerSizes, axial_angles, mean_of_squares, rotate_in_place
from ..tower_config import read_activation, read_axial_theta, read_tower, tower_defaults

_MOST_TOKENS, _USUAL_TOKENS = 1120, 280
_BOUNDS = ("input_min", "input_max", "output_min", "output_max")
# Where transformers 5 holds the Unified class's tensors, and where they are published.
UNIFIED_PREFIXES = (
    ("embed_vision.multimodal_embedder.", "embed_vision."),
    *((f"embed_vision.{start}", f"vision_embedder.{start}") for start in ("patch_", "pos_")),
)


class _ClippedLinear(Sublayer):
    """E2B and E4B keep the inputs and outputs of each within the bounds that it was trained with."""

    def __init__(self, module: str, outputs: int, inputs: int, is_clipped: bool) -> None:
        self._module, self.linear = module, unquantized_linear(f"{module}.linear", outputs, inputs, bias=False)
        self.bounds = [replicated_vector(f"{module}.{name}", 1, 1) for name in _BOUNDS if is_clipped]

    def renames(self) -> Mapping[str, Rename]:
        return {self._module: self._as_matrix} if self.bounds else {}

    def prepare(self, context: Context) -> list[float]:
        return [float(each.values(context)[0, 0]) for each in self.bounds]

    def forward(self, x: Activations, context: Context) -> Activations:
        runner, bounds = context.batch.runner, context.constants[self]
        if not bounds:
            return self.linear.forward(x, context)
        y = self.linear.forward(runner.as_activations(runner.as_array(x).clip(*bounds[:2])), context)
        runner.as_array(y)[...] = runner.as_array(y).clip(*bounds[2:])
        return y

    def _as_matrix(self, suffix: str, tensor: StoredTensor) -> list[tuple[str, StoredTensor]]:
        """A bound is one number. The loader would refuse an infinite one in a vector."""
        is_bound = suffix in _BOUNDS and math.prod(tensor.shape) == 1
        return [(f"{self._module}.{suffix}", replace(tensor, shape=(1, 1), strides=()) if is_bound else tensor)]


class _Attention(Sublayer):
    """Queries, keys and values are normed head by head. The first half of a head turns with the patch's column."""

    def __init__(self, module: str, sizes: TowerSizes, head_size: int, eps: float, is_clipped: bool) -> None:
        self._heads, self._head_size, inner = sizes.heads, head_size, sizes.heads * head_size
        self.qkv = [_ClippedLinear(f"{module}.{letter}_proj", inner, sizes.width, is_clipped) for letter in "qkv"]
        # Its scores are not scaled, so the factor undoes what `attend_all` does.
        self.q_norm = RMSNorm(f"{module}.q_norm", head_size, eps, factor=head_size**0.5)
        self.k_norm = RMSNorm(f"{module}.k_norm", head_size, eps)
        self.out = _ClippedLinear(f"{module}.o_proj", sizes.width, inner, is_clipped)

    def prepare(self, context: Context) -> Vector:
        return context.ops.new_vector(np.ones(self._head_size, np.float32))

    def forward(self, x: Activations, context: Context) -> Activations:
        queries, keys, values = (each.forward(x, context) for each in self.qkv)
        queries, keys = self.q_norm.of_output(queries, context), self.k_norm.of_output(keys, context)
        for each in (queries, keys):
            rotate_in_place(context.batch.runner.as_array(each), *context.batch.rotary)
        values = context.ops.rms_norm(values, context.constants[self], self.k_norm.eps)
        return self.out.forward(context.ops.attend_all(queries, keys, values, self._heads), context)


class _MLP(Sublayer):
    def __init__(self, module: str, sizes: TowerSizes, is_clipped: bool) -> None:
        self.gate = _ClippedLinear(f"{module}.gate_proj", sizes.mlp_size, sizes.width, is_clipped)
        self.up = _ClippedLinear(f"{module}.up_proj", sizes.mlp_size, sizes.width, is_clipped)
        self.down = _ClippedLinear(f"{module}.down_proj", sizes.width, sizes.mlp_size, is_clipped)
        self._activation = sizes.activation

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"activation": self._activation.name}

    def forward(self, x: Activations, context: Context) -> Activations:
        gates, gated = self.gate.forward(x, context), self.up.forward(x, context)
        return self.down.forward(context.ops.activate(gates, self._activation, gated), context)


class _Projector(Sublayer):
    """A norm with no weights, and a linear."""

    def __init__(self, sizes: TowerSizes, eps: float) -> None:
        self._width, self._eps = sizes.width, eps
        self.linear = unquantized_linear("embed_vision.embedding_projection", sizes.outputs, sizes.width, bias=False)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"norm epsilon": self._eps}

    def prepare(self, context: Context) -> Vector:
        return context.ops.new_vector(np.ones(self._width, np.float32))

    def forward(self, x: Activations, context: Context) -> Activations:
        return self.linear.forward(context.ops.norm(x, context.constants[self], None, self._eps), context)


class _Tower(AnyShapeTower):
    """It has a learned embedding for each column and each row, up to `sizes.side` of them."""

    most_tokens = _MOST_TOKENS

    def tokens_for(self, processor: dict[str, Any]) -> object:
        return processor.get("max_soft_tokens") or _USUAL_TOKENS

    def takes(self, grid: Grid) -> bool:
        return super().takes(grid) and max(grid) <= self.sizes.side

    def by_pixel(self, x: Activations, context: Context) -> Any:
        """Each patch with its pixels' three colours together."""
        patches = context.batch.runner.as_array(x)
        return patches.reshape(len(patches), 3, -1).swapaxes(1, 2).reshape(len(patches), -1)

    def placed(self, x: Activations, of_columns: Any, of_rows: Any, context: Context) -> Activations:
        runner, (high, wide) = context.batch.runner, context.batch.grid
        positions = (of_columns[:wide] + of_rows[:high, None]).reshape(high * wide, -1)
        return runner.as_activations(runner.as_array(x) + positions)


class Gemma4Tower(_Tower):
    def __init__(self, vision: Config, hidden_size: int) -> None:
        vision = vision.with_defaults(tower_defaults(768, 3072, 16, 12, 0, 16))
        sizes = read_tower(
            vision.with_values(image_size=vision.size("patch_size"), hidden_act=None), hidden_size, "gelu"
        )
        self.sizes = sizes = replace(
            sizes,
            activation=read_activation(vision, "hidden_activation", "gelu_pytorch_tanh"),
            side=vision.size("position_embedding_size", 10240),
            merged=vision.size("pooling_kernel_size", 3),
        )
        self._head_size, self._theta = vision.size("head_dim", 64), read_axial_theta(vision, 100.0)
        if self._head_size % 4:
            raise vision.wrong("head_dim", "rotary positions in two dimensions need heads of a multiple of 4")
        if vision.size("num_key_value_heads", 12) != sizes.heads:
            raise unsupported(vision, "num_key_value_heads", "a tower needs as many as it has attention heads")
        eps, is_clipped = vision.positive("rms_norm_eps", 1e-6), vision.get("use_clipped_linears", bool, False)
        module, layers = (
            "vision_tower.patch_embedder",
            (f"vision_tower.encoder.layers.{i}" for i in range(sizes.layers)),
        )
        self.patches = unquantized_linear(f"{module}.input_proj", sizes.width, 3 * sizes.patch_size**2, bias=False)
        self.positions = replicated_vector(f"{module}.position_embedding_table", 2, sizes.side, sizes.width)
        self.blocks = [self._block(layer, eps, is_clipped) for layer in layers]
        names = ("std_bias", "std_scale") if vision.get("standardize", bool, False) else ()
        self.standardization = [replicated_vector(f"vision_tower.{name}", sizes.width) for name in names]
        self.projector = _Projector(sizes, eps)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"rotary": self._theta, "merged patches": self.sizes.merged}

    def forward(self, x: Activations, context: Context) -> Activations:
        runner, sizes = context.batch.runner, self.sizes
        rows, columns = np.indices(context.batch.grid).reshape(2, -1)
        rotary = [
            runner.upload(each[:, None]) for each in axial_angles((columns, rows), self._head_size // 4, self._theta)
        ]
        context = replace(context, batch=context.batch._replace(rotary=rotary))
        of_columns, of_rows = self.positions.values(context).reshape(2, sizes.side, -1)
        embedded = self.patches.forward(runner.as_activations(2 * self.by_pixel(x, context) - 1), context)
        residual = self.placed(embedded, of_columns, of_rows, context)
        for block in self.blocks:
            context.ops.add(residual, block.forward(residual, None, context))
        tokens = mean_of_squares(residual, sizes.merged, context) * sizes.width**0.5
        if self.standardization:
            bias, scale = (each.values(context) for each in self.standardization)
            tokens = (tokens - bias) * scale
        return self.projector.forward(runner.as_activations(tokens), context)

    def _block(self, module: str, eps: float, is_clipped: bool) -> Block:
        def norm(name: str) -> RMSNorm:
            return RMSNorm(f"{module}.{name}_layernorm", self.sizes.width, eps)

        attention = _Attention(f"{module}.self_attn", self.sizes, self._head_size, eps, is_clipped)
        return Block(
            norm("input"),
            NormedOutput(attention, norm("post_attention")),
            norm("pre_feedforward"),
            NormedOutput(_MLP(f"{module}.mlp", self.sizes, is_clipped), norm("post_feedforward")),
        )


class UnifiedEmbedder(_Tower):
    """It has no attention: each token is a projection of its own square of pixels."""

    def __init__(self, vision: Config, hidden_size: int) -> None:
        patch, width = (
            vision.size("patch_size", 16) * vision.size("pooling_kernel_size", 3),
            vision.size("mm_embed_dim", 3840),
        )
        side, inputs, module = vision.size("mm_posemb_size", 1120), 3 * patch**2, "vision_embedder"
        self.sizes = TowerSizes(width, inputs, 0, 0, Activation.GELU, patch, side, hidden_size)
        self.before = LayerNorm(f"{module}.patch_ln1", inputs, 1e-5)
        self.patches = unquantized_linear(f"{module}.patch_dense", width, inputs, bias=True)
        self.after = LayerNorm(f"{module}.patch_ln2", width, 1e-5)
        self.positions = replicated_vector(f"{module}.pos_embedding", side, 2, width)
        self.last_norm = LayerNorm(f"{module}.pos_norm", width, 1e-5)
        self.projector = _Projector(self.sizes, vision.positive("rms_norm_eps", 1e-6))

    def forward(self, x: Activations, context: Context) -> Activations:
        x = self.before.forward(context.batch.runner.as_activations(self.by_pixel(x, context)), context)
        x = self.after.forward(self.patches.forward(x, context), context)
        of_columns, of_rows = self.positions.values(context).reshape(self.sizes.side, 2, -1).swapaxes(0, 1)
        x = self.last_norm.forward(self.placed(x, of_columns, of_rows, context), context)
        return self.projector.forward(x, context)
