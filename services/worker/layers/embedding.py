"""The two ends of a decoder: from tokens to rows, and from rows to logits. Ranks split the vocabulary."""

import copy
from collections.abc import Mapping

from ..backends.adapters import AdaptedRows
from ..backends.dtypes import rounded
from ..backends.ops import Activations
from ..checkpoint.parameters import Kind
from .base import Context, Layer
from .linear import Linear
from .sharding import Replicated, Sharded


def vocabulary_matrix(module: str, vocab_size: int, hidden_size: int, kind: Kind) -> Linear:
    return Linear([(module, Sharded(vocab_size, "tokens", is_grouped=False))], Replicated(hidden_size), kind=kind)


class Embedding(Layer):
    rounds_scale = False  # To the type of the weights, as the model did when it was trained.
    stand_in = -1  # The token whose row an image's tokens get, if they are not to get its features.

    def __init__(self, module: str, vocab_size: int, hidden_size: int, scale: float = 1.0) -> None:
        self.table, self._scale = vocabulary_matrix(module, vocab_size, hidden_size, Kind.TABLE), scale
        self.vocab_size, self.hidden_size = vocab_size, hidden_size

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"embedding scale": self._scale != 1 and self._scale}

    def prepare(self, context: Context) -> range:
        """This rank's tokens."""
        return self.table.outputs[0][1].kept(context.shard)

    def forward(self, context: Context) -> Activations:
        """The start of the residual stream."""
        scale = rounded(self._scale, context.dtype) if self.rounds_scale else self._scale
        table, tokens = context.weights[self.table.name], context.constants[self]
        rows = context.ops.embed(table, context.batch, tokens.start, scale, self.stand_in)
        if stack := context.adapters.get(self.table.name):
            context.ops.adapt_embedding(rows, stack, context.batch, tokens, scale)
        if ranks := context.tensor_parallel:
            ranks.all_reduce(rows, is_exact=True)
        return rows


class LogitsHead(Layer):
    def __init__(self, matrix: Linear, scale: float = 1.0, cap: float = 0.0) -> None:
        """With tied embeddings, `matrix` is the embedding's table. A `cap` bounds the logits softly."""
        self.matrix, self.scale, self.cap = matrix, scale, cap
        self.module = matrix.outputs[0][0]

    def tied_to(self, embedding: Embedding) -> "LogitsHead":
        """It keeps its own module's name, since an adapter changes the two apart."""
        tied = copy.copy(self)
        tied.matrix = embedding.table
        return tied

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"logits scale": self.scale != 1 and self.scale, "logits cap": self.cap}

    def forward(self, x: Activations, context: Context) -> Activations:
        """The logits of the rows that sample. Of several tensor-parallel ranks, only the first gets any."""
        ops = context.ops
        own = ops.logits(x, context.weights[self.matrix.name], context.batch)
        if stack := context.adapters.get(self.module):
            ops.adapt(own, x, stack, AdaptedRows.PICKED, context.batch)
        if self.scale != 1:
            ops.scale(own, self.scale)
        if self.cap:
            ops.soft_cap(own, self.cap)
        if not (ranks := context.tensor_parallel):
            return own
        if context.shard.tp_rank:
            return ops.between_ranks(ranks.gather_logits, own)
        whole = ops.new_rows(context.batch, self.matrix.outputs[0][1].size, sampled_only=True)
        ops.between_ranks(ranks.gather_logits, own, whole)
        return whole
