"""The decoder that all families share: which parameters a rank has, and how it uses them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ..backends.interface import Activations, Attention, Backend, Batch, LayerCache, Vector
from ..checkpoint.parameters import Kind, Parameter, Source
from ..parallel.layout import Share
from .architecture import Architecture

if TYPE_CHECKING:
    from ..parallel.team import Team

Extent = tuple[int, range]  # A dimension's size, and the part of it that is kept.


def list_parameters(model: Architecture, share: Share) -> Iterator[Parameter]:
    def of_heads(count: int, own: range) -> Extent:
        return count * model.head_size, range(own.start * model.head_size, own.stop * model.head_size)

    hidden, vocab, inner = _whole(model.hidden_size), (model.vocab_size, share.vocab), (model.mlp_size, share.mlp)
    queries, keys = of_heads(model.heads, share.heads), of_heads(model.kv_heads, share.kv_heads)
    adds_bias = share.part == 0  # To a product that tensor ranks then sum.
    if share.embeds or (share.outputs and model.tied_embeddings):
        yield from _linear("embedding", {"model.embed_tokens": vocab}, hidden)
    for layer in share.layers:
        block = f"model.layers.{layer}"
        attention, mlp = f"{block}.self_attn", f"{block}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        yield _norm(f"{layer}.attention_norm", f"{block}.input_layernorm", model.hidden_size)
        yield from _linear(f"{layer}.qkv", qkv, hidden, model.qkv_bias)
        if model.qk_norm:
            yield _norm(f"{layer}.q_norm", f"{attention}.q_norm", model.head_size)
            yield _norm(f"{layer}.k_norm", f"{attention}.k_norm", model.head_size)
        yield from _linear(f"{layer}.out", {f"{attention}.o_proj": hidden}, queries, model.output_bias and adds_bias)
        yield _norm(f"{layer}.mlp_norm", f"{block}.post_attention_layernorm", model.hidden_size)
        yield from _linear(f"{layer}.gate_up", gate_up, hidden, model.mlp_bias, Kind.GATED_MATRIX)
        yield from _linear(f"{layer}.down", {f"{mlp}.down_proj": hidden}, inner, model.mlp_bias and adds_bias)
    if share.outputs:
        yield _norm("final_norm", "model.norm", model.hidden_size)
        if not model.tied_embeddings:
            yield from _linear("output", {"lm_head": vocab}, hidden)


def skip_rules(model: Architecture) -> dict[str, str]:
    """Patterns of tensors that a checkpoint may hold and the decoder does not read, each with its reason."""
    rules = {r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)": "computed from the config"}
    if model.tied_embeddings:
        rules[r"lm_head\.weight"] = "tied to the embedding"
    return rules


def _whole(size: int) -> Extent:
    return size, range(size)


def _source(tensor: str, *extents: Extent) -> Source:
    return Source(tensor, tuple(size for size, _ in extents), tuple(kept for _, kept in extents))


def _norm(name: str, module: str, size: int) -> Parameter:
    return Parameter(name, Kind.VECTOR, (_source(f"{module}.weight", _whole(size)),))


def _linear(
    name: str, modules: dict[str, Extent], inputs: Extent, bias: bool = False, kind: Kind = Kind.MATRIX
) -> Iterator[Parameter]:
    yield Parameter(name, kind, tuple(_source(f"{module}.weight", rows, inputs) for module, rows in modules.items()))
    if bias:
        sources = tuple(_source(f"{module}.bias", rows) for module, rows in modules.items())
        yield Parameter(f"{name}.bias", Kind.VECTOR, sources)


class Decoder:
    def __init__(
        self,
        model: Architecture,
        share: Share,
        weights: Mapping[str, Any],
        rotary_table: Vector,
        ops: Backend,
        team: "Team | None",
    ) -> None:
        self._model, self._share, self._weights, self._ops = model, share, weights, ops
        self._team = team
        self._tensor_team = team if len(share.heads) < model.heads else None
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
            x = ops.linear(x, *self._with_bias(f"{layer}.qkv"))
            ops.rotate_and_store(x, attention, cache, batch)
            x = ops.attend(x, attention, cache, batch)
            x = self._summed(ops.linear(x, *self._with_bias(f"{layer}.out")))
            x = ops.add_norm(residual, x, weights[f"{layer}.mlp_norm"], eps)
            x = ops.gated_linear(x, *self._with_bias(f"{layer}.gate_up"))
            x = self._summed(ops.linear(x, *self._with_bias(f"{layer}.down")))
        if self._team and not self._share.outputs:
            return ops.between_ranks(self._team.pass_on, residual, x)
        return self._logits(ops.add_norm(residual, x, weights["final_norm"], eps), batch)

    def _first_residual(self, batch: Batch) -> Activations:
        ops = self._ops
        if self._team and not self._share.embeds:
            ops.between_ranks(self._team.take_over, residual := ops.new_rows(batch, self._model.hidden_size))
            return residual
        residual = ops.embed(self._weights["embedding"], batch, self._share.vocab.start)
        if self._tensor_team:
            ops.between_ranks(self._tensor_team.merge, residual)
        return residual

    def _summed(self, x: Activations) -> Activations:
        if self._tensor_team:
            self._ops.between_ranks(self._tensor_team.sum, x)
        return x

    def _logits(self, x: Activations, batch: Batch) -> Activations:
        ops, model = self._ops, self._model
        own = ops.logits(x, self._weights["embedding" if model.tied_embeddings else "output"], batch)
        if not self._tensor_team:
            return own
        if self._share.part:
            return ops.between_ranks(self._tensor_team.gather_logits, own)
        whole = ops.new_rows(batch, model.vocab_size, sampled_only=True)
        ops.between_ranks(self._tensor_team.gather_logits, own, whole)
        return whole

    def _with_bias(self, name: str) -> tuple[Any, Vector | None]:
        return self._weights[name], self._weights.get(f"{name}.bias")
