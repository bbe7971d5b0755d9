"""The decoder that all families share: which parameters it has, and how it uses them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..backends.interface import Activations, Attention, Backend, Batch, LayerCache, Vector
from ..checkpoint.parameters import Kind, Parameter, Source
from .architecture import Architecture


def list_parameters(model: Architecture) -> Iterator[Parameter]:
    hidden, queries, keys = model.hidden_size, model.heads * model.head_size, model.kv_heads * model.head_size
    yield from _linear("embedding", {"model.embed_tokens": model.vocab_size}, hidden)
    for layer in range(model.layers):
        block = f"model.layers.{layer}"
        attention, mlp = f"{block}.self_attn", f"{block}.mlp"
        qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
        gate_up = {f"{mlp}.gate_proj": model.mlp_size, f"{mlp}.up_proj": model.mlp_size}
        yield _norm(f"{layer}.attention_norm", f"{block}.input_layernorm", hidden)
        yield from _linear(f"{layer}.qkv", qkv, hidden, model.qkv_bias)
        if model.qk_norm:
            yield _norm(f"{layer}.q_norm", f"{attention}.q_norm", model.head_size)
            yield _norm(f"{layer}.k_norm", f"{attention}.k_norm", model.head_size)
        yield from _linear(f"{layer}.out", {f"{attention}.o_proj": hidden}, queries, model.output_bias)
        yield _norm(f"{layer}.mlp_norm", f"{block}.post_attention_layernorm", hidden)
        yield from _linear(f"{layer}.gate_up", gate_up, hidden, model.mlp_bias, Kind.GATED_MATRIX)
        yield from _linear(f"{layer}.down", {f"{mlp}.down_proj": hidden}, model.mlp_size, model.mlp_bias)
    yield _norm("final_norm", "model.norm", hidden)
    if not model.tied_embeddings:
        yield from _linear("output", {"lm_head": model.vocab_size}, hidden)


def skip_rules(model: Architecture) -> dict[str, str]:
    """Patterns of tensors that a checkpoint may hold and the decoder does not read, each with its reason."""
    rules = {r".*\.rotary_emb\.(inv_freq|cos_cached|sin_cached)": "computed from the config"}
    if model.tied_embeddings:
        rules[r"lm_head\.weight"] = "tied to the embedding"
    return rules


def _norm(name: str, module: str, size: int) -> Parameter:
    return Parameter(name, Kind.VECTOR, (Source(f"{module}.weight", (size,)),))


def _linear(
    name: str, modules: dict[str, int], inputs: int, bias: bool = False, kind: Kind = Kind.MATRIX
) -> Iterator[Parameter]:
    yield Parameter(name, kind, tuple(Source(f"{module}.weight", (rows, inputs)) for module, rows in modules.items()))
    if bias:
        sources = tuple(Source(f"{module}.bias", (rows,)) for module, rows in modules.items())
        yield Parameter(f"{name}.bias", Kind.VECTOR, sources)


class Decoder:
    def __init__(self, model: Architecture, weights: Mapping[str, Any], rotary_table: Vector, ops: Backend) -> None:
        self.model, self._weights, self._ops = model, weights, ops
        self.attention = [
            Attention(
                head_starts=tuple(range(0, model.heads + 1, model.heads // model.kv_heads)),
                head_size=model.head_size,
                rotary_size=2 * len(model.rotary.frequencies),
                rotary_table=rotary_table,
                window=window,
                q_norm=weights.get(f"{layer}.q_norm"),
                k_norm=weights.get(f"{layer}.k_norm"),
                norm_eps=model.norm_eps,
            )
            for layer, window in enumerate(model.windows)
        ]

    def forward(self, batch: Batch, caches: Sequence[LayerCache]) -> Activations:
        """Feed the batch's tokens. Return the logits of its rows that sample."""
        ops, weights, eps = self._ops, self._weights, self.model.norm_eps
        residual, x = ops.embed(weights["embedding"], batch), None
        for layer, (attention, cache) in enumerate(zip(self.attention, caches, strict=True)):
            x = ops.add_norm(residual, x, weights[f"{layer}.attention_norm"], eps)
            x = ops.linear(x, *self._with_bias(f"{layer}.qkv"))
            ops.rotate_and_store(x, attention, cache, batch)
            x = ops.attend(x, attention, cache, batch)
            x = ops.linear(x, *self._with_bias(f"{layer}.out"))
            x = ops.add_norm(residual, x, weights[f"{layer}.mlp_norm"], eps)
            x = ops.gated_linear(x, *self._with_bias(f"{layer}.gate_up"))
            x = ops.linear(x, *self._with_bias(f"{layer}.down"))
        x = ops.add_norm(residual, x, weights["final_norm"], eps)
        return ops.logits(x, weights["embedding" if self.model.tied_embeddings else "output"], batch)

    def _with_bias(self, name: str) -> tuple[Any, Vector | None]:
        return self._weights[name], self._weights.get(f"{name}.bias")
