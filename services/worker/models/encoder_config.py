"""The config keys that encoders took over from BERT."""

from collections.abc import Mapping
from typing import NamedTuple

from ...common.errors import quoted
from ..backends.ops import Activation
from ..checkpoint.config import Config
from ..layers.sharding import Heads
from .decoder_config import read_layer_count

ANOTHER_SERVER = "serve this model with another server"
_ACTIVATIONS = {
    **dict.fromkeys(("gelu", "gelu_python"), Activation.GELU),
    **dict.fromkeys(("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), Activation.GELU_TANH),
    **dict.fromkeys(("silu", "swish"), Activation.SILU),
    "relu": Activation.RELU,
    "tanh": Activation.TANH,
}


class EncoderSizes(NamedTuple):
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: Heads
    positions: int


def read_encoder(config: Config, defaults: Mapping[str, int]) -> EncoderSizes:
    config = config.with_defaults(defaults)
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    if hidden_size % heads:
        raise config.wrong("num_attention_heads", f"it is {heads}, which does not divide the width of {hidden_size}")
    if config.get("is_decoder", bool, False):
        raise config.wrong("is_decoder", "it is true, and this family is served only as an encoder", ANOTHER_SERVER)
    if (kind := config.get("position_embedding_type", str, "absolute")) not in ("absolute", "sans_pos"):
        raise config.wrong("position_embedding_type", f"it is {quoted(kind)}, which is not supported", ANOTHER_SERVER)
    return EncoderSizes(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size"),
        layers=read_layer_count(config),
        heads=Heads(heads, heads, hidden_size // heads),
        positions=config.size("max_position_embeddings"),
    )


def read_activation(config: Config, key: str, default: str = "gelu") -> Activation:
    """It may also be the name of a class of torch's."""
    name = config.get(key, str, default)
    if (activation := _ACTIVATIONS.get(name.lower().rpartition(".")[2])) is None:
        because = f"it is {quoted(name)}, and the supported ones are {', '.join(_ACTIVATIONS)}"
        raise config.wrong(key, because, ANOTHER_SERVER)
    return activation
