"""A checkpoint's own layer for multi-token prediction (MTP), which drafts tokens for speculative decoding.

At each position it joins the token's embedding with the model's last hidden row from the position before, and drafts
the next token. So its keys and values depend on no later token, and the prefix cache shares them like any layer's. The
model's own steps store them. A draft step runs the whole layer on one token, and its result stands in for the model's
hidden row in the next draft step.
"""

import numpy as np

from ..backends.ops import Activations, Vector
from .attention import Attention
from .base import Context, Layer
from .block import Block
from .latent_attention import LatentAttention
from .linear import Linear
from .norms import RMSNorm
from .sharding import Replicated, concatenated


class MtpLayer(Layer):
    # Each slot keeps its hidden rows of the latest positions. They are set once the model is described.
    slots, kept_positions = 0, 0

    def __init__(self, norms: tuple[RMSNorm, RMSNorm], joining: str, size: int, block: Block, norm: RMSNorm) -> None:
        """The linear `joining` takes the normed embedding, and then the normed hidden row."""
        self.norms, hidden = norms, Replicated(size)
        self.halves = [
            Linear([(joining, hidden)], half, sums=False, role=role)
            for half, role in zip(concatenated(hidden, hidden), ("embedding", "hidden"), strict=True)
        ]
        self.block, self.norm, self._size = block, norm, size
        self._attention().skips_first = True  # No hidden row comes before the first token.

    def prepare(self, context: Context) -> Vector:
        return context.ops.new_vector(np.zeros((self.slots, self.kept_positions, self._size), np.float32))

    def store(self, embedded: Activations, hidden: Activations, context: Context) -> None:
        """In one of the model's own steps, which has given `hidden`. It overwrites `embedded`."""
        x = self._join(embedded, hidden, context)
        context.ops.keep_rows(hidden, context.constants[self], context.batch)
        self._attention().store(self.block.attention_norm.add_and_forward(embedded, x, context), context)

    def draft(self, embedded: Activations, context: Context) -> Activations:
        """For one token of each sequence. The model's head takes the result."""
        x = self.block.forward(embedded, self._join(embedded, None, context), context)
        hidden = self.norm.add_and_forward(embedded, x, context)
        context.ops.keep_rows(hidden, context.constants[self], context.batch)
        return hidden

    def _join(self, residual: Activations, hidden: Activations | None, context: Context) -> Activations:
        """Turn the embeddings into one half's product, in place, and return the other half's."""
        ops, x = context.ops, self.norms[0].add_and_forward(residual, None, context)
        previous = ops.previous_rows(x if hidden is None else hidden, context.constants[self], context.batch)
        ops.scale(residual, 0.0)
        ops.add(residual, self.halves[0].forward(x, context))
        return self.halves[1].forward(self.norms[1].of_output(previous, context), context)

    def _attention(self) -> Attention | LatentAttention:
        assert isinstance(self.block.attention, Attention | LatentAttention)
        return self.block.attention
