"""BERT, and the encoders that differ from it only in their names, their positions and their heads."""

from typing import Any, NamedTuple

from ...backends.encoders import PoolingType
from ...backends.ops import Activation
from ...checkpoint.config import Config
from ...layers.block import Block
from ...layers.decoder import Decoder
from ...layers.encoder import EncoderNorm, PositionedEmbedding, RelativeBias, SequenceAttention
from ...layers.linear import Linear
from ...layers.mlp import MLP
from ...layers.pooling import PooledHead, dense
from ...layers.sharding import Replicated, Sharded
from ..architecture import Architecture
from ..encoder_config import read_activation, read_encoder

_BERT = {
    "vocab_size": 30522,
    "hidden_size": 768,
    "intermediate_size": 3072,
    "num_hidden_layers": 12,
    "num_attention_heads": 12,
    "max_position_embeddings": 512,
}
_DISTILBERT_KEYS = {
    "hidden_size": "dim",
    "intermediate_size": "hidden_dim",
    "num_hidden_layers": "n_layers",
    "num_attention_heads": "n_heads",
    "hidden_act": "activation",
}
_UNUSED = {
    r"(cls|lm_head|vocab_transform|vocab_layer_norm|vocab_projector)\..*": "it predicts masked tokens",
    r"(\w+\.)?pooler\..*": "only BERT's own classifier reads it",
    r"embeddings\.token_type_ids": "it is a buffer of zeros",
}


class _Names(NamedTuple):
    base: str = "bert"
    layers: str = "encoder.layer"
    qkv: tuple[str, ...] = ("attention.self.query", "attention.self.key", "attention.self.value")
    out: str = "attention.output.dense"
    attention_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    mlp_norm: str = "output.LayerNorm"
    head: tuple[str, str] = ("pooler.dense", "classifier")
    head_activation: Activation = Activation.TANH


_ROBERTA = _Names("roberta", head=("classifier.dense", "classifier.out_proj"))
_MPNET = _ROBERTA._replace(
    base="mpnet",
    qkv=("attention.attn.q", "attention.attn.k", "attention.attn.v"),
    out="attention.attn.o",
    attention_norm="attention.LayerNorm",
)
_DISTILBERT = _Names(
    base="distilbert",
    layers="transformer.layer",
    qkv=("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    out="attention.out_lin",
    attention_norm="sa_layer_norm",
    up="ffn.lin1",
    down="ffn.lin2",
    mlp_norm="output_layer_norm",
    head=("pre_classifier", "classifier"),
    head_activation=Activation.RELU,
)


def build(config: Config, labels: int) -> Architecture:
    return _build(config, labels, _Names(), segments=config.size("type_vocab_size", 2))


def build_roberta(config: Config, labels: int) -> Architecture:
    """XLM-R and CamemBERT too. Positions start after the padding's id, so the context is shorter than their table."""
    first, segments = config.get("pad_token_id", int, 1) + 1, config.size("type_vocab_size", 2)
    return _build(config.with_defaults({"vocab_size": 50265}), labels, _ROBERTA, first, segments)


def build_mpnet(config: Config, labels: int) -> Architecture:
    return _build(config.with_defaults({"vocab_size": 30527}), labels, _MPNET, first_position=2, is_relative=True)


def build_distilbert(config: Config, labels: int) -> Architecture:
    renamed: dict[str, Any] = {ours: config.values.get(theirs) for ours, theirs in _DISTILBERT_KEYS.items()}
    own = config.with_defaults(renamed).with_defaults({"num_hidden_layers": 6}).with_values(layer_norm_eps=None)
    return _build(own, labels, _DISTILBERT)


def _build(
    config: Config, labels: int, names: _Names, first_position: int = 0, segments: int = 0, is_relative: bool = False
) -> Architecture:
    sizes, activation = read_encoder(config, _BERT), read_activation(config, "hidden_act")
    eps, heads = config.positive("layer_norm_eps", 1e-12), sizes.heads
    if not 0 <= first_position < sizes.positions - 1:
        raise config.wrong("pad_token_id", f"positions start after it, and there are {sizes.positions}")
    hidden, inner = Replicated(size := sizes.hidden_size), Sharded(sizes.mlp_size, "MLP rows")
    bias = RelativeBias("encoder.relative_attention_bias", heads.queries) if is_relative else None

    blocks, norm = [], EncoderNorm("embeddings.LayerNorm", size, eps)
    for module in (f"{names.layers}.{layer}" for layer in range(sizes.layers)):
        qkv = Linear([(f"{module}.{name}", heads.query_dim) for name in names.qkv], hidden, bias=True)
        out = Linear([(f"{module}.{names.out}", hidden)], heads.query_dim, bias=True)
        up = Linear([(f"{module}.{names.up}", inner)], hidden, bias=True)
        down = Linear([(f"{module}.{names.down}", hidden)], inner, bias=True)
        between = EncoderNorm(f"{module}.{names.attention_norm}", size, eps)
        blocks.append(Block(norm, SequenceAttention(qkv, out, heads, bias=bias), between, MLP(up, down, activation)))
        norm = EncoderNorm(f"{module}.{names.mlp_norm}", size, eps)

    positions = range(first_position, sizes.positions)
    embedding = PositionedEmbedding("embeddings", sizes.vocab_size, size, positions, segments)
    classifier = dense(names.head[0], size, size, names.head_activation), dense(names.head[1], size, labels)
    head = PooledHead(PoolingType.CLS, size, classifier if labels else ())
    return Architecture(
        Decoder(embedding, blocks, norm, head, False, len(positions)),
        prefixes=((f"{names.base}.", ""),),
        unused=_UNUSED,
    )
