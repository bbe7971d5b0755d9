"""ModernBERT: a pre-norm encoder with rotary positions, a gated MLP, and a window in two layers of three."""

from ...backends.encoders import PoolingType
from ...checkpoint.config import Config
from ...layers.block import Block
from ...layers.decoder import Decoder
from ...layers.embedding import Embedding
from ...layers.encoder import EncoderNorm, SequenceAttention
from ...layers.linear import Linear
from ...layers.mlp import MLP
from ...layers.pooling import Dense, PooledHead, dense
from ...layers.rotary import RotaryEmbedding, read_rotary
from ...layers.sharding import Replicated, Sharded, concatenated
from ..architecture import Architecture
from ..decoder_config import FULL, SLIDING, read_layer_types
from ..encoder_config import EncoderSizes, read_activation, read_encoder

_DEFAULTS = {
    "vocab_size": 50368,
    "hidden_size": 768,
    "intermediate_size": 1152,
    "num_hidden_layers": 22,
    "num_attention_heads": 12,
    "max_position_embeddings": 8192,
}
_THETAS = {FULL: ("global_rope_theta", 160_000.0), SLIDING: ("local_rope_theta", 10_000.0)}
_UNUSED = {r"(head|decoder)\..*": "it predicts masked tokens"}


def build(config: Config, labels: int) -> Architecture:
    sizes, activation = read_encoder(config, _DEFAULTS), read_activation(config, "hidden_activation")
    size, heads, period = sizes.hidden_size, sizes.heads, config.size("global_attn_every_n_layers", 3)
    hidden, inner = Replicated(size), Sharded(sizes.mlp_size, "MLP rows")
    bias, mlp_bias = config.get("attention_bias", bool, False), config.get("mlp_bias", bool, False)
    usual = [SLIDING if layer % period else FULL for layer in range(sizes.layers)]
    kinds = read_layer_types(config.with_defaults({"layer_types": usual}), sizes.layers, 0)
    rotaries = {kind: _rotary(config, sizes, kind) for kind in _THETAS}
    if not (reach := config.size("local_attention", 128) // 2):
        raise config.wrong("local_attention", "a window has at least 2 tokens")

    def norm(module: str, replaces: bool = False) -> EncoderNorm:
        has_bias = config.get("norm_bias", bool, False)
        return EncoderNorm(module, size, config.positive("norm_eps", 1e-5), has_bias, replaces)

    def block(layer: int, kind: str) -> Block:
        module = f"model.layers.{layer}"
        qkv = Linear([(f"{module}.attn.Wqkv", dim) for dim in concatenated(*[heads.query_dim] * 3)], hidden, bias=bias)
        out = Linear([(f"{module}.attn.Wo", hidden)], heads.query_dim, bias=bias)
        attention = SequenceAttention(qkv, out, heads, rotaries[kind], reach=reach * (kind == SLIDING))
        gate, up = (
            Linear([(f"{module}.mlp.Wi", half)], hidden, bias=mlp_bias, role=role)
            for half, role in zip(concatenated(inner, inner), ("gate", "up"), strict=True)
        )
        mlp = MLP(up, Linear([(f"{module}.mlp.Wo", hidden)], inner, bias=mlp_bias), activation, gate)
        first = norm(f"{module}.attn_norm") if layer else norm("model.embeddings.norm", replaces=True)
        return Block(first, attention, norm(f"{module}.mlp_norm"), mlp)

    steps: list[Dense | EncoderNorm] = []
    if labels:
        own = read_activation(config, "classifier_activation"), config.get("classifier_bias", bool, False)
        steps = [dense("head.dense", size, size, *own), norm("head.norm", True), dense("classifier", size, labels)]
    is_mean = labels and config.get("classifier_pooling", str, "cls") == "mean"
    decoder = Decoder(
        Embedding("model.embeddings.tok_embeddings", sizes.vocab_size, size),
        [block(layer, kind) for layer, kind in enumerate(kinds)],
        norm("model.final_norm"),
        PooledHead(PoolingType.MEAN if is_mean else PoolingType.CLS, size, steps),
        is_tied=False,
        max_length=rotaries[FULL].max_length,
    )
    return Architecture(decoder, unused=_UNUSED)


def _rotary(config: Config, sizes: EncoderSizes, kind: str) -> RotaryEmbedding:
    options = config.section("rope_parameters").section(kind).values | config.section("rope_scaling").values
    own = config.with_values(rope_parameters=options, rope_scaling=None, rope_theta=config.positive(*_THETAS[kind]))
    return RotaryEmbedding(read_rotary(own, sizes.heads.size, sizes.positions))
