"""What text encoders have beside the decoder's layers. Their sequences are fed whole, and leave no KV cache."""

from collections.abc import Mapping

import numpy as np

from ..backends.encoders import FARTHEST_BUCKET, EncoderAttention
from ..backends.ops import Activations, Vector
from ..checkpoint.headers import StoredTensor
from ..checkpoint.names import Rename
from .base import Context, Cost, Layer, Sublayer
from .embedding import Embedding
from .linear import Linear
from .norms import Norm
from .rotary import RotaryEmbedding
from .sharding import Groups, Heads, Replicated, Shard, concatenated
from .vector import LearnedVector, replicated_vector

_OLD_NAMES = {"gamma": "weight", "beta": "bias"}  # From TensorFlow, in which BERT was trained.
_BUCKETS, _EXACT_DISTANCES = 32, 8


class PositionedEmbedding(Embedding):
    """It adds a learned row for each token's position, and one for its segment of a pair."""

    def __init__(self, module: str, vocab_size: int, hidden_size: int, positions: range, segments: int) -> None:
        """`positions` are the rows of their table that are in use."""
        super().__init__(f"{module}.word_embeddings", vocab_size, hidden_size)
        _, used = concatenated(Replicated(positions.start), Replicated(len(positions)))
        self.positions = LearnedVector([(f"{module}.position_embeddings.weight", used)], Replicated(hidden_size))
        self.segments = None
        if segments:
            self.segments = replicated_vector(f"{module}.token_type_embeddings.weight", segments, hidden_size)

    def forward(self, context: Context) -> Activations:
        rows, segments = super().forward(context), self.segments.values(context) if self.segments else None
        context.ops.add_positions(rows, self.positions.values(context), segments, context.batch)
        return rows


class EncoderNorm(Norm):
    """A layer norm. In a post-norm model its result `replaces` the residual stream.

    Such a model fits our pre-norm blocks if each block starts with the norm that ends the one before.
    """

    def __init__(self, module: str, size: int, eps: float, bias: bool = True, replaces: bool = True) -> None:
        super().__init__(module, size, eps)
        self.bias, self._replaces = replicated_vector(f"{module}.bias", size) if bias else None, replaces

    def renames(self) -> Mapping[str, Rename]:
        return {self.module: self._by_current_name}

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {**super().fingerprint_terms(max_model_len), "post-norm": self._replaces}

    def add_and_forward(self, residual: Activations, x: Activations | None, context: Context) -> Activations:
        weight, bias = self.weight.values(context), self.bias.values(context) if self.bias else None
        return context.ops.add_layer_norm(residual, x, weight, bias, self.eps, self._replaces)

    def _by_current_name(self, suffix: str, tensor: StoredTensor) -> list[tuple[str, StoredTensor]]:
        return [(f"{self.module}.{_OLD_NAMES.get(suffix, suffix)}", tensor)]


class RelativeBias(Layer):
    """T5's rule, which MPNet took over: each head adds a learned number to a score, by a bucket of the distance."""

    def __init__(self, module: str, heads: int) -> None:
        own_heads = Groups(heads, "attention heads").dim(heads)
        self.table = LearnedVector([(f"{module}.weight", Replicated(_BUCKETS))], own_heads)

    def prepare(self, context: Context) -> Vector:
        """Each direction has half of the buckets. Beyond the exact ones, two share each doubling of the distance."""
        distances = np.arange(-FARTHEST_BUCKET, FARTHEST_BUCKET + 1)
        sizes = np.abs(distances)
        coarse = _EXACT_DISTANCES + np.floor(2 * np.log2(np.maximum(sizes / _EXACT_DISTANCES, 1)))
        within = np.where(sizes < _EXACT_DISTANCES, sizes, np.minimum(coarse, _BUCKETS // 2 - 1))
        return context.ops.new_vector((within + (distances > 0) * (_BUCKETS // 2)).astype(np.float32))


class SequenceAttention(Sublayer):
    """Each token sees its whole sequence, or `reach` positions to either side."""

    def __init__(
        self,
        qkv: Linear,
        out: Linear,
        heads: Heads,
        rotary: RotaryEmbedding | None = None,
        bias: RelativeBias | None = None,
        reach: int = 0,
    ) -> None:
        self.qkv, self.rotary, self.bias, self.out, self._heads, self._reach = qkv, rotary, bias, out, heads, reach

    def cost(self, shard: Shard) -> Cost:
        width = len(self._heads.query_dim.kept(shard))
        return Cost(4 * width, 4 * self.qkv.inputs[0].size * width, multiplies_per_position=2 * width)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"head size": self._heads.size, "reach": self._reach}

    def prepare(self, context: Context) -> EncoderAttention:
        relative = (self.bias.table.values(context), context.constants[self.bias]) if self.bias else ()
        return EncoderAttention(len(self._heads.own_queries(context.shard)), self._heads.size, self._reach, *relative)

    def forward(self, x: Activations, context: Context) -> Activations:
        qkv, own = self.qkv.forward(x, context), context.constants[self]
        if self.rotary:
            context.ops.rotate(qkv, own, context.constants[self.rotary], context.batch)
        return self.out.forward(context.ops.attend_within(qkv, own, context.batch), context)
