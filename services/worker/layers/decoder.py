"""A decoder is an embedding, a list of blocks, a norm and a head, and so is an encoder. A stage is a run of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ..backends.interface import Forward
from ..backends.ops import Activations, Batch, LayerCache
from .base import Context, Layer, Sublayer
from .block import Block
from .embedding import Embedding, LogitsHead
from .mtp import MtpLayer
from .norms import Norm
from .pooling import PooledHead

Head = LogitsHead | PooledHead


class SideInput(Sublayer):
    """Makes float32 rows from the embedding, which every block finds in its context. Stages pass them on."""

    width: int
    blocks: float = math.inf  # How many of the first blocks read it.


@dataclass(frozen=True)
class Decoder:
    embedding: Embedding
    blocks: Sequence[Block]
    norm: Norm
    head: Head
    is_tied: bool  # The head uses the embedding's table, in place of its own matrix.
    max_length: int
    side_input: SideInput | None = None
    joined_layers: int = 1  # This many of the last must be on one pipeline stage, since they share a KV cache.
    mtp: MtpLayer | None = None
    overflows_float16: bool = False  # Its activations do, which only the CPU holds in float32.

    def stage(self, layers: range | None = None) -> "Stage":
        """By default, all of it."""
        layers = range(len(self.blocks)) if layers is None else layers
        head = self.head.tied_to(self.embedding) if self.is_tied and isinstance(self.head, LogitsHead) else self.head
        side_blocks = self.side_input.blocks if self.side_input else 0
        return Stage(
            self.embedding if layers.start == 0 else None,
            [self.blocks[layer] for layer in layers],
            (self.norm, head) if layers.stop == len(self.blocks) else None,
            self.embedding.hidden_size,
            self.side_input if layers.start == 0 else None,
            self.side_input.width if self.side_input and layers.start < side_blocks else 0,
            layers.stop < side_blocks,
            (self.embedding, self.mtp) if self.mtp and layers.stop == len(self.blocks) else None,
        )


class Stage(Layer):
    def __init__(
        self,
        embedding: Embedding | None,
        blocks: list[Block],
        end: tuple[Norm, Head] | None,
        hidden_size: int,
        side_input: SideInput | None,
        side_width: int,
        sends_side_input: bool = False,
        mtp: tuple[Embedding, MtpLayer] | None = None,
    ) -> None:
        self.embedding, self.side_input, self.blocks, self.end = embedding, side_input, blocks, end
        self.mtp = mtp
        self.hidden_size, self.side_width, self._sends_side_input = hidden_size, side_width, sends_side_input

    def without_blocks(self) -> "Stage":
        return Stage(self.embedding, [], self.end, self.hidden_size, self.side_input, self.side_width, mtp=self.mtp)

    def bind(self, context: Context) -> tuple[Forward, Forward | None]:
        """What runners call for each step and each draft step, with a cache for each layer that declares one."""
        prepared = context.prepared_for(self)
        caching = [layer for layer in self.walk() if layer.cache(context.shard)]

        def bound(function: Callable[[Context], Activations]) -> Forward:
            def forward(batch: Batch, caches: Sequence[LayerCache]) -> Activations:
                own = replace(prepared, batch=batch, caches=dict(zip(caching, caches, strict=True)))
                return function(own if batch.has_adapters else replace(own, adapters={}))

            return forward

        return bound(self.forward), bound(self.draft) if self.mtp else None

    def draft(self, context: Context) -> Activations:
        assert self.mtp
        embedding, layer = self.mtp
        return self._logits(layer.draft(embedding.forward(context), context), context)

    def forward(self, context: Context) -> Activations:
        """Feed the batch's tokens. On the rank that samples, return the logits or the pooled rows."""
        residual, x = (
            self.embedding.forward(context) if self.embedding else self._receive(self.hidden_size, context),
            None,
        )
        if self.side_width:
            own = self.side_input
            context = replace(
                context, side_input=own.forward(residual, context) if own else self._receive(self.side_width, context)
            )
        for block in self.blocks:
            x = block.forward(residual, x, context)
        if self.end:
            x = self.end[0].add_and_forward(residual, x, context)
            if self.mtp:
                embedding, layer = self.mtp
                layer.store(embedding.forward(context), x, context)
            return self._logits(x, context)
        assert context.communicator
        send = context.communicator.send_to_next_stage
        context.ops.between_ranks(send, residual, *[] if x is None else [x])
        if self._sends_side_input:
            context.ops.between_ranks(send, context.side_input)
        return None

    def _logits(self, x: Activations, context: Context) -> Activations:
        assert self.end
        head = self.end[1]
        return context.ops.on_sampled_rows(
            lambda x, batch: head.forward(x, replace(context, batch=batch)), x, context.batch
        )

    def _receive(self, width: int, context: Context) -> Activations:
        assert context.communicator
        rows = context.ops.new_rows(context.batch, width)
        context.ops.between_ranks(context.communicator.receive_from_previous_stage, rows)
        return rows
