"""A decoder is an embedding, a list of blocks, a norm and a head. A pipeline stage is a run of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..backends.interface import Forward
from ..backends.ops import Activations, Batch, LayerCache
from .base import Context, Layer
from .block import Block
from .embedding import Embedding, LogitsHead
from .norms import Norm


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    blocks: Sequence[Block]
    norm: Norm
    head: LogitsHead
    is_tied: bool  # The head uses the embedding's table, in place of its own matrix.
    max_length: int

    def stage(self, layers: range | None = None) -> "Stage":
        """By default, all of it."""
        layers = range(len(self.blocks)) if layers is None else layers
        head = LogitsHead(self.embedding.table, self.head.scale) if self.is_tied else self.head
        return Stage(
            self.embedding if layers.start == 0 else None,
            [self.blocks[layer] for layer in layers],
            (self.norm, head) if layers.stop == len(self.blocks) else None,
            self.embedding.hidden_size,
        )


class Stage(Layer):
    def __init__(
        self, embedding: Embedding | None, blocks: list[Block], end: tuple[Norm, LogitsHead] | None, hidden_size: int
    ) -> None:
        self.embedding, self.blocks, self.end, self.hidden_size = embedding, blocks, end, hidden_size

    def without_blocks(self) -> "Stage":
        return Stage(self.embedding, [], self.end, self.hidden_size)

    def bind(self, context: Context) -> Forward:
        """The function that a runner calls for each step, with a cache for each layer that declares one."""
        prepared = context.prepared_for(self)
        caching = [layer for layer in self.walk() if layer.cache(context.shard)]

        def forward(batch: Batch, caches: Sequence[LayerCache]) -> Activations:
            return self.forward(replace(prepared, batch=batch, caches=dict(zip(caching, caches, strict=True))))

        return forward

    def forward(self, context: Context) -> Activations:
        """Feed the batch's tokens. On the rank that samples, return the logits of the rows that do."""
        residual, x = self.embedding.forward(context) if self.embedding else self._receive(context), None
        for block in self.blocks:
            x = block.forward(residual, x, context)
        if self.end:
            norm, head = self.end
            x = norm.add_and_forward(residual, x, context)
            return context.ops.on_sampled_rows(
                lambda x, batch: head.forward(x, replace(context, batch=batch)), x, context.batch
            )
        assert context.communicator
        return context.ops.between_ranks(context.communicator.send_to_next_stage, residual, x)

    def _receive(self, context: Context) -> Activations:
        assert context.communicator
        residual = context.ops.new_rows(context.batch, self.hidden_size)
        context.ops.between_ranks(context.communicator.receive_from_previous_stage, residual)
        return residual
