"""The decoder that all families share: how a rank uses its parameters."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..backends.composite import Composite, Router, WideNorm
from ..backends.interface import Activations, Attention, Backend, Batch, LayerCache, Vector
from ..parallel.layout import Share
from .architecture import Architecture

if TYPE_CHECKING:
    from ..parallel.communicator import Communicator


class Decoder:
    def __init__(
        self,
        model: Architecture,
        share: Share,
        weights: Mapping[str, Any],
        rotary_table: Vector,
        ops: Backend,
        communicator: "Communicator | None",
    ) -> None:
        self._model, self._share, self._weights, self._ops = model, share, weights, ops
        self._communicator = communicator
        self._tensor_communicator = communicator if len(share.heads) < model.heads else None
        self._attention = {
            layer: Attention(
                head_starts=share.head_starts,
                head_size=model.head_size,
                rotary_size=2 * len(model.rotary.frequencies),
                rotary_table=rotary_table,
                window=model.windows[layer],
                q_norm=weights.get(f"{layer}.q_norm"),
                k_norm=weights.get(f"{layer}.k_norm"),
                norm_eps=model.norm_eps,
            )
            for layer in share.layers
        }

    def forward(self, batch: Batch, caches: Sequence[LayerCache]) -> Activations:
        """Feed the batch's tokens. On the rank that samples, return the logits of the rows that do."""
        ops, weights, eps = self._ops, self._weights, self._model.norm_eps
        residual, x = self._first_residual(batch), None
        for (layer, attention), cache in zip(self._attention.items(), caches, strict=True):
            x = ops.add_norm(residual, x, weights[f"{layer}.attention_norm"], eps)
            x = self._linear(x, f"{layer}.qkv")
            if self._model.wide_qk_norm:
                self._norm_across_heads(x, weights[f"{layer}.wide_norm"])
            ops.rotate_and_store(x, attention, cache, batch)
            x = ops.attend(x, attention, cache, batch)
            x = self._summed(self._linear(x, f"{layer}.out"))
            x = ops.add_norm(residual, x, weights[f"{layer}.mlp_norm"], eps)
            x = self._summed(self._mlp(x, layer, batch))
        if self._communicator and not self._share.outputs:
            return ops.between_ranks(self._communicator.pass_on, residual, x)
        return self._logits(ops.add_norm(residual, x, weights["final_norm"], eps), batch)

    def _first_residual(self, batch: Batch) -> Activations:
        ops = self._ops
        if self._communicator and not self._share.embeds:
            ops.between_ranks(self._communicator.take_over, residual := ops.new_rows(batch, self._model.hidden_size))
            return residual
        residual = ops.embed(self._weights["embedding"], batch, self._share.vocab.start)
        if self._tensor_communicator:
            ops.between_ranks(self._tensor_communicator.merge, residual)
        return residual

    def _norm_across_heads(self, qkv: Activations, weight: Vector) -> None:
        model, share, size = self._model, self._share, self._model.head_size
        heads = (len(share.heads), len(share.kv_heads), len(share.heads) + share.borrows_a_kv_head)
        widths = [count * size for count in (*heads, model.heads, model.kv_heads)]
        norm = WideNorm(weight, widths[0], widths[1], widths[2], widths[3], widths[4], model.norm_eps)
        self._ops.normalize(qkv, self._summed(self._ops.sum_squares(qkv, norm)), norm)

    def _mlp(self, x: Activations, layer: int, batch: Batch) -> Activations:
        ops, weights, experts = self._ops, self._weights, self._model.experts
        if not experts or layer not in experts.layers:
            return self._linear(self._linear(x, f"{layer}.gate_up", gated=True), f"{layer}.down")
        router = Router(experts.count, experts.chosen, experts.sigmoid, experts.renormalizes, self._share.experts)
        routes = ops.route(self._linear(x, f"{layer}.router"), weights.get(f"{layer}.choice_bias"), router, batch)
        for name in ("gate_up", "down"):
            x = ops.mixed_linear(x, weights[f"{layer}.{name}"], None, routes)
        return ops.combine(x, routes)

    def _summed(self, x: Activations) -> Activations:
        if self._tensor_communicator:
            self._ops.between_ranks(self._tensor_communicator.sum, x)
        return x

    def _logits(self, x: Activations, batch: Batch) -> Activations:
        ops, model = self._ops, self._model
        own = ops.logits(x, self._weights["embedding" if model.tied_embeddings else "output"], batch)
        if not self._tensor_communicator:
            return own
        if self._share.part:
            return ops.between_ranks(self._tensor_communicator.gather_logits, own)
        whole = ops.new_rows(batch, model.vocab_size, sampled_only=True)
        ops.between_ranks(self._tensor_communicator.gather_logits, own, whole)
        return whole

    def _linear(self, x: Activations, name: str, gated: bool = False) -> Activations:
        ops, matrix = self._ops, self._weights[name]
        op = ops.mixed_linear if isinstance(matrix, Composite) else ops.gated_linear if gated else ops.linear
        return op(x, matrix, self._weights.get(f"{name}.bias"))
