"""The vision towers of Qwen2.5-VL, and of Qwen3-VL and Qwen3.5. They take an image whole, at its own shape.

Patches are put in an order in which each token's square of them is consecutive, and so is each attention window.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.requests.limits import MAX_IMAGE_TOKENS
from ...backends.ops import Activation, Activations
from ...checkpoint.config import Config
from ...checkpoint.unsupported import unsupported
from ...layers.base import Context, Sublayer
from ...layers.block import Block
from ...layers.linear import unquantized_linear
from ...layers.mlp import MLP
from ...layers.norms import LayerNorm, Norm, RMSNorm
from ...layers.vector import replicated_vector
from ...layers.vision import AnyShapeTower, Grid, TowerSizes, as_residual, axial_angles, rotate_in_place
from ..tower_config import read_axial_theta, read_tower

_EPS = 1e-6
_BOTH = {"num_heads": 16, "spatial_merge_size": 2, "temporal_patch_size": 2, "out_hidden_size": 3584}
_QWEN2_5 = _BOTH | {"depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "patch_size": 14}
_QWEN3 = _BOTH | {"depth": 27, "hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}


class _Attention(Sublayer):
    def __init__(self, module: str, sizes: TowerSizes, is_windowed: bool) -> None:
        self.qkv = unquantized_linear(f"{module}.qkv", 3 * sizes.width, sizes.width, bias=True)
        self.out = unquantized_linear(f"{module}.proj", sizes.width, sizes.width, bias=True)
        self._width, self._heads, self._is_windowed = sizes.width, sizes.heads, is_windowed

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"head size": self._width // self._heads, "windowed patches": self._is_windowed}

    def forward(self, x: Activations, context: Context) -> Activations:
        """Windows of one size are attended to at once, as so many times more heads."""
        runner, width, first = context.batch.runner, self._width, 0
        qkv = runner.as_array(self.qkv.forward(x, context))
        rotate_in_place(qkv[:, : 2 * width], *context.batch.rotary)
        for size, count in context.batch.windows if self._is_windowed else [(len(qkv), 1)]:
            own = qkv[first : (first := first + size * count)].reshape(count, size, 3, width).swapaxes(0, 1)
            thirds = [runner.as_activations(own[:, :, third].reshape(size, -1)) for third in range(3)]
            attended = runner.as_array(context.ops.attend_all(thirds[0], thirds[1], thirds[2], count * self._heads))
            own[:, :, 0] = attended.reshape(size, count, width)
        return self.out.forward(runner.as_activations(qkv[:, :width]), context)


class _Merger(Sublayer):
    """Makes a token of each square of patches. Its norm takes either each patch, or each square."""

    def __init__(
        self, norm: Norm, linears: tuple[str, str], sizes: TowerSizes, outputs: int, norms_squares: bool
    ) -> None:
        self.norm, self._width, self._norms_squares = norm, sizes.width * sizes.merged**2, norms_squares
        up = unquantized_linear(linears[0], self._width, self._width, bias=True)
        self.mlp = MLP(up, unquantized_linear(linears[1], outputs, self._width, bias=True), Activation.GELU)

    def forward(self, x: Activations, context: Context) -> Activations:
        def squares(patches: Activations) -> Activations:
            return context.batch.runner.as_activations(context.batch.runner.as_array(patches).reshape(-1, self._width))

        x = self.norm.forward(squares(x), context) if self._norms_squares else squares(self.norm.forward(x, context))
        return self.mlp.forward(x, context)


class _Tower(AnyShapeTower):
    most_tokens = MAX_IMAGE_TOKENS
    window = 0  # The side of an attention window, in tokens.
    blocks: list[Block]

    def __init__(self, vision: Config, sizes: TowerSizes, bias: bool) -> None:
        self.sizes, self._theta, self._frames = sizes, read_axial_theta(vision, 1e4), vision.size("temporal_patch_size")
        inputs = 3, self._frames, sizes.patch_size, sizes.patch_size
        self.patches = unquantized_linear("visual.patch_embed.proj", sizes.width, *inputs, bias=bias)

    def tokens_for(self, processor: dict[str, Any]) -> object:
        bounds = [processor.get("min_pixels", 56 * 56), processor.get("max_pixels", 0)]
        if not all(type(each) is int and each > 0 for each in bounds):
            return None
        tokens = max(bounds) // (self.sizes.patch_size * self.sizes.merged) ** 2 + 1
        return tokens + 16 * (math.isqrt(tokens) + 1)  # Rounding may add a row and a column, at up to 200 to 1.

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"rotary": self._theta, "merged patches": self.sizes.merged, "window": self.window}

    def start(
        self, x: Activations, tokens: NDArray[np.intp], context: Context
    ) -> tuple[Activations, NDArray[np.intp], Context]:
        """Embed these tokens' patches, in this order. Also return their numbers, and a context with their angles."""
        runner, grid, side = context.batch.runner, context.batch.grid, self.sizes.merged
        squares = np.arange(grid.high * grid.wide).reshape(grid.high // side, side, -1, side).swapaxes(1, 2)
        order = squares.reshape(len(tokens), -1)[tokens].ravel()
        angles = axial_angles(divmod(order, grid.wide), self.sizes.width // self.sizes.heads // 4, self._theta)
        rotary = [runner.upload(each.reshape(len(order), 1, 1, -1)) for each in angles]
        # The convolution spans several frames of a video, and an image is each of them.
        frames = runner.as_array(x)[order].reshape(len(order), 3, 1, -1)[:, :, [0] * self._frames]
        embedded = self.patches.forward(runner.as_activations(frames.reshape(len(order), -1)), context)
        return as_residual(embedded, context), order, replace(context, batch=context.batch._replace(rotary=rotary))


class Qwen25Tower(_Tower):
    def __init__(self, vision: Config, hidden_size: int) -> None:
        vision = vision.with_defaults(_QWEN2_5)
        super().__init__(vision, sizes := _read_sizes(vision, hidden_size, "silu"), bias=False)
        self.window = vision.size("window_size", 112) // sizes.merged // sizes.patch_size
        if not self.window:
            raise vision.wrong("window_size", "it is less than the pixels of one token")
        unwindowed = vision.get("fullatt_block_indexes", list[int], [7, 15, 23, 31])
        self.blocks = [self._block(f"visual.blocks.{layer}", layer not in unwindowed) for layer in range(sizes.layers)]
        norm, linears = RMSNorm("visual.merger.ln_q", sizes.width, _EPS), ("visual.merger.mlp.0", "visual.merger.mlp.2")
        self.merger = _Merger(norm, linears, sizes, hidden_size, norms_squares=False)

    def forward(self, x: Activations, context: Context) -> Activations:
        runner, (tokens, windows) = context.batch.runner, self._windows(context.batch.grid)
        residual, _, context = self.start(x, tokens, replace(context, batch=context.batch._replace(windows=windows)))
        for block in self.blocks:
            context.ops.add(residual, block.forward(residual, None, context))
        return runner.as_activations(runner.as_array(self.merger.forward(residual, context))[np.argsort(tokens)])

    def _windows(self, grid: Grid) -> tuple[NDArray[np.intp], list[tuple[int, int]]]:
        """The tokens, window by window from the smallest. And for each size in patches, how many windows have it."""
        side = self.sizes.merged
        rows, columns = np.indices((grid.high // side, grid.wide // side)).reshape(2, -1) // self.window
        _, of_tokens, sizes = np.unique(rows * grid.wide + columns, return_inverse=True, return_counts=True)
        distinct, counts = np.unique(sizes * side**2, return_counts=True)
        return np.lexsort((of_tokens, sizes[of_tokens])), list(zip(distinct.tolist(), counts.tolist(), strict=True))

    def _block(self, module: str, is_windowed: bool) -> Block:
        sizes, width = self.sizes, self.sizes.width
        gate, up = (
            unquantized_linear(f"{module}.mlp.{name}_proj", sizes.mlp_size, width, bias=True) for name in ("gate", "up")
        )
        return Block(
            RMSNorm(f"{module}.norm1", width, _EPS),
            _Attention(f"{module}.attn", sizes, is_windowed),
            RMSNorm(f"{module}.norm2", width, _EPS),
            MLP(
                up,
                unquantized_linear(f"{module}.mlp.down_proj", width, sizes.mlp_size, bias=True),
                sizes.activation,
                gate,
            ),
        )


class Qwen3Tower(_Tower):
    """A row of its features has the token's embedding, and then what each of the `deepstack` layers adds later."""

    def __init__(self, vision: Config, hidden_size: int, deepstack: Sequence[int] = ()) -> None:
        vision = vision.with_defaults(_QWEN3)
        sizes = _read_sizes(vision, hidden_size, "gelu_pytorch_tanh")
        if list(deepstack) != [layer for layer in range(sizes.layers) if layer in deepstack]:
            raise unsupported(vision, "deepstack_visual_indexes", f"they must rise, and stay below {sizes.layers}")
        positions, self._deepstack = vision.size("num_position_embeddings", 2304), list(deepstack)
        sizes = replace(sizes, side=math.isqrt(positions), outputs=hidden_size * (1 + len(deepstack)))
        super().__init__(vision, sizes, bias=True)
        self.positions = replicated_vector("visual.pos_embed.weight", positions, sizes.width)
        self.blocks = [self._block(f"visual.blocks.{layer}") for layer in range(sizes.layers)]

        def merger(module: str, norms_squares: bool) -> _Merger:
            norm = LayerNorm(f"{module}.norm", sizes.width * (sizes.merged**2 if norms_squares else 1), _EPS)
            return _Merger(norm, (f"{module}.linear_fc1", f"{module}.linear_fc2"), sizes, hidden_size, norms_squares)

        self.deep_mergers = [merger(f"visual.deepstack_merger_list.{index}", True) for index in range(len(deepstack))]
        self.merger = merger("visual.merger", False)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {**super().fingerprint_terms(max_model_len), "deepstack": self._deepstack}

    def forward(self, x: Activations, context: Context) -> Activations:
        runner, grid = context.batch.runner, context.batch.grid
        tokens = grid.high * grid.wide // self.sizes.merged**2
        residual, order, context = self.start(x, np.arange(tokens), context)
        context.ops.add(residual, runner.as_activations(self._stretched_positions(context)[order]))
        features = runner.upload(np.empty((tokens, self.sizes.outputs), np.float32))
        parts = features.reshape(tokens, 1 + len(self._deepstack), -1)
        for layer, block in enumerate(self.blocks):
            context.ops.add(residual, block.forward(residual, None, context))
            if layer in self._deepstack:
                index = self._deepstack.index(layer)
                parts[:, 1 + index] = runner.as_array(self.deep_mergers[index].forward(residual, context))
        parts[:, 0] = runner.as_array(self.merger.forward(residual, context))
        return runner.as_activations(features)

    def _stretched_positions(self, context: Context) -> Any:
        """The learned square, interpolated linearly along each edge so that its corners are the image's."""
        side = self.sizes.side
        table = self.positions.values(context)[: side**2].reshape(side, side, -1)
        for count in context.batch.grid:
            places = np.arange(count) * (side - 1) / max(count - 1, 1)
            low = places.astype(np.intp)
            share = context.batch.runner.upload((places - low).astype(np.float32)[:, None, None])
            table = (table[low] * (1 - share) + table[np.minimum(low + 1, side - 1)] * share).swapaxes(0, 1)
        return table.reshape(-1, self.sizes.width)

    def _block(self, module: str) -> Block:
        sizes, width = self.sizes, self.sizes.width
        up = unquantized_linear(f"{module}.mlp.linear_fc1", sizes.mlp_size, width, bias=True)
        down = unquantized_linear(f"{module}.mlp.linear_fc2", width, sizes.mlp_size, bias=True)
        return Block(
            LayerNorm(f"{module}.norm1", width, _EPS),
            _Attention(f"{module}.attn", sizes, is_windowed=False),
            LayerNorm(f"{module}.norm2", width, _EPS),
            MLP(up, down, sizes.activation),
        )


def _read_sizes(vision: Config, hidden_size: int, activation: str) -> TowerSizes:
    if (outputs := vision.size("out_hidden_size")) != hidden_size:
        raise vision.wrong("out_hidden_size", f"it is {outputs}, and the decoder takes rows of {hidden_size}")
    usual = {"num_attention_heads": vision.size("num_heads"), "num_hidden_layers": vision.size("depth")}
    sizes = read_tower(vision.with_values(**usual, image_size=vision.size("patch_size")), hidden_size, activation)
    if sizes.width // sizes.heads % 4:
        raise vision.wrong("num_heads", "rotary positions in two dimensions need heads of a multiple of 4")
    return replace(sizes, merged=vision.size("spatial_merge_size"))
