"""The parameters of the decoder that all families share: which a rank has, and their names in a checkpoint."""

from collections.abc import Iterator

from ..checkpoint.leftovers import BUFFERS, TRAINING_HEADS
from ..checkpoint.parameters import Kind, Parameter, Source
from ..parallel.layout import Share
from .architecture import Architecture, Experts

Extent = tuple[int, range]  # A dimension's size, and the part of it that is kept.


def list_parameters(model: Architecture, share: Share) -> Iterator[Parameter]:
    hidden, vocab = _whole(model.hidden_size), (model.vocab_size, share.vocab)
    if share.embeds or (share.outputs and model.tied_embeddings):
        yield from _linear("embedding", {"model.embed_tokens": vocab}, hidden, kind=Kind.TABLE)
    for layer in share.layers:
        block = f"model.layers.{layer}"
        yield _vector(f"{layer}.attention_norm", {f"{block}.input_layernorm.weight": hidden})
        yield from _attention(model, share, layer, f"{block}.self_attn")
        yield _vector(f"{layer}.mlp_norm", {f"{block}.post_attention_layernorm.weight": hidden})
        if model.experts and layer in model.experts.layers:
            yield from _experts(model.experts, share, layer, f"{block}.{model.experts.module}", hidden)
        else:
            yield from _mlp(model, share, layer, f"{block}.mlp")
    if share.outputs:
        yield _vector("final_norm", {"model.norm.weight": hidden})
        if not model.tied_embeddings:
            yield from _linear("output", {"lm_head": vocab}, hidden)
    if model.tower and share.embeds and share.part == 0:
        yield from model.tower.parameters()


def skip_rules(model: Architecture) -> dict[str, str]:
    """Patterns of tensors that a checkpoint may hold and the decoder does not read, each with its reason."""
    rules = {BUFFERS: "not weights", TRAINING_HEADS: "only training uses them"}
    if model.spare_layers:
        numbers = "|".join(str(model.layers + index) for index in range(model.spare_layers))
        rules[rf"model\.layers\.({numbers})\..*"] = "for predicting several tokens at once"
    return rules | (model.tower.skip_rules() if model.tower else {})


def _attention(model: Architecture, share: Share, layer: int, module: str) -> Iterator[Parameter]:
    def of_heads(count: int, own: range) -> Extent:
        return count * model.head_size, range(own.start * model.head_size, own.stop * model.head_size)

    hidden, head = _whole(model.hidden_size), _whole(model.head_size)
    queries, keys = of_heads(model.heads, share.heads), of_heads(model.kv_heads, share.kv_heads)
    qkv = {f"{module}.q_proj": queries, f"{module}.k_proj": keys, f"{module}.v_proj": keys}
    yield from _linear(f"{layer}.qkv", qkv, hidden, model.qkv_bias)
    if model.qk_norm:
        yield _vector(f"{layer}.q_norm", {f"{module}.q_norm.weight": head})
        yield _vector(f"{layer}.k_norm", {f"{module}.k_norm.weight": head})
    if model.wide_qk_norm:
        yield _vector(f"{layer}.wide_norm", {f"{module}.q_norm.weight": queries, f"{module}.k_norm.weight": keys})
    # Tensor ranks sum this product, so only the first adds its bias.
    yield from _linear(f"{layer}.out", {f"{module}.o_proj": hidden}, queries, model.output_bias and share.part == 0)


def _mlp(model: Architecture, share: Share, layer: int, module: str) -> Iterator[Parameter]:
    hidden, inner = _whole(model.hidden_size), (model.mlp_size, share.mlp)
    gate_up = {f"{module}.gate_proj": inner, f"{module}.up_proj": inner}
    yield from _linear(f"{layer}.gate_up", gate_up, hidden, model.mlp_bias, Kind.GATED_MATRIX)
    yield from _linear(f"{layer}.down", {f"{module}.down_proj": hidden}, inner, model.mlp_bias and share.part == 0)


def _experts(experts: Experts, share: Share, layer: int, module: str, hidden: Extent) -> Iterator[Parameter]:
    def stack(name: str, kind: Kind, linears: tuple[str, ...], *extents: Extent) -> Parameter:
        names = (f"{module}.experts.{expert}.{linear}.weight" for expert in share.experts for linear in linears)
        return Parameter(f"{layer}.{name}", kind, tuple(_source(each, *extents) for each in names), share.experts)

    every, inner = _whole(experts.count), (experts.width, share.expert_width)
    yield from _linear(f"{layer}.router", {f"{module}.gate": every}, hidden, kind=Kind.FLOAT_MATRIX)
    if experts.choice_bias:
        yield _vector(f"{layer}.choice_bias", {f"{module}.e_score_correction_bias": every})
    yield stack("gate_up", Kind.GATED_MATRIX, experts.linears[:2], inner, hidden)
    yield stack("down", Kind.MATRIX, experts.linears[2:], hidden, inner)


def _whole(size: int) -> Extent:
    return size, range(size)


def _source(tensor: str, *extents: Extent) -> Source:
    return Source(tensor, tuple(size for size, _ in extents), tuple(kept for _, kept in extents))


def _vector(name: str, tensors: dict[str, Extent]) -> Parameter:
    return Parameter(name, Kind.VECTOR, tuple(_source(*each) for each in tensors.items()))


def _linear(
    name: str, modules: dict[str, Extent], inputs: Extent, bias: bool = False, kind: Kind = Kind.MATRIX
) -> Iterator[Parameter]:
    yield Parameter(name, kind, tuple(_source(f"{module}.weight", rows, inputs) for module, rows in modules.items()))
    if bias:
        yield _vector(f"{name}.bias", {f"{module}.bias": rows for module, rows in modules.items()})
