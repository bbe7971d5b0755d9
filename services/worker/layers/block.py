"""A transformer block, in a decoder or in a vision tower."""

from ..backends.ops import Activations
from .base import Context, Layer, Sublayer
from .norms import Norm


class Block(Layer):
    """Attention and then an MLP, each after a norm, and each added to the residual stream."""

    def __init__(self, attention_norm: Norm, attention: Sublayer, mlp_norm: Norm, mlp: Sublayer) -> None:
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = attention_norm, attention, mlp_norm, mlp

    def forward(self, residual: Activations, x: Activations | None, context: Context) -> Activations | None:
        """`x` is the last block's output. The next norm adds this block's, which saves a pass over the stream."""
        x = self.attention_norm.add_and_forward(residual, x, context)
        x = self.attention.forward(x, context)
        x = self.mlp_norm.add_and_forward(residual, x, context)
        return self.mlp.forward(x, context)


class SingleBlock(Block):
    """One with a single sublayer."""

    def __init__(self, norm: Norm, mixer: Sublayer) -> None:
        self.norm, self.mixer = norm, mixer

    def forward(self, residual: Activations, x: Activations | None, context: Context) -> Activations | None:
        return self.mixer.forward(self.norm.add_and_forward(residual, x, context), context)
