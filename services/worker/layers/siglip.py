"""SigLIP's vision transformer, for slices of any shape. Several families start their towers with it."""

import numpy as np
from numpy.typing import NDArray

from ..backends.ops import Activations
from .base import Context, Sublayer
from .block import Block
from .linear import unquantized_linear
from .mlp import MLP
from .norms import LayerNorm
from .vector import replicated_vector
from .vision import BidirectionalAttention, TowerSizes


class Siglip(Sublayer):
    def __init__(self, module: str, sizes: TowerSizes, eps: float) -> None:
        width, patch, self._side = sizes.width, sizes.patch_size, sizes.side
        self.patches = unquantized_linear(f"{module}.embeddings.patch_embedding", width, 3, patch, patch, bias=True)
        self.positions = replicated_vector(f"{module}.embeddings.position_embedding.weight", sizes.side**2, width)
        self.blocks = [_block(f"{module}.encoder.layers.{layer}", sizes, eps) for layer in range(sizes.layers)]
        self.norm = LayerNorm(f"{module}.post_layernorm", width, eps)

    def forward(self, x: Activations, context: Context) -> Activations:
        runner, grid = context.batch.runner, context.batch.grid
        places = self.places_along(grid.high)[:, None] * self._side + self.places_along(grid.wide)
        embedded = self.positions.values(context)[places.ravel()] + runner.as_array(self.patches.forward(x, context))
        residual, x = runner.as_activations(embedded), None
        for block in self.blocks:
            x = block.forward(residual, x, context)
        return self.norm.add_and_forward(residual, x, context)

    def places_along(self, count: int) -> NDArray[np.intp]:
        """An edge's patches, spread over the trained positions. Ties fall as they do in transformers' float32."""
        fractions = np.arange(count, dtype=np.float32) * (np.float32(1) / np.float32(count))
        return np.searchsorted((np.arange(1, self._side) / self._side).astype(np.float32), fractions, "right")


def _block(module: str, sizes: TowerSizes, eps: float) -> Block:
    up = unquantized_linear(f"{module}.mlp.fc1", sizes.mlp_size, sizes.width, bias=True)
    down = unquantized_linear(f"{module}.mlp.fc2", sizes.width, sizes.mlp_size, bias=True)
    return Block(
        LayerNorm(f"{module}.layer_norm1", sizes.width, eps),
        BidirectionalAttention(f"{module}.self_attn", "out_proj", sizes.width, sizes.heads, bias=True),
        LayerNorm(f"{module}.layer_norm2", sizes.width, eps),
        MLP(up, down, sizes.activation),
    )
