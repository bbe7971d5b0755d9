"""The config keys and the module names that families took over from Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ...common.errors import quoted
from ..checkpoint.config import Config
from ..checkpoint.parameters import Kind
from ..checkpoint.unsupported import supported_factor, unsupported
from ..layers.attention import Attention, output_projection, qkv_projection
from ..layers.base import Sublayer
from ..layers.block import Block
from ..layers.decoder import Decoder
from ..layers.embedding import Embedding, LogitsHead, vocabulary_matrix
from ..layers.experts import MOST_EXPERTS, Routing
from ..layers.mlp import SwiGLU
from ..layers.norms import RMSNorm
from ..layers.rotary import RotaryEmbedding, read_rotary
from ..layers.sharding import Heads

FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_LAYERS, _MOST_MTP_LAYERS = 10_000, 64
_LLAMA = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "max_position_embeddings": 2048,
    "rms_norm_eps": 1e-6,
}


@dataclass(frozen=True)
class DecoderConfig:
    vocab_size: int
    hidden_size: int
    mlp_size: int
    layers: int
    heads: Heads
    norm_eps: float
    rotary: RotaryEmbedding
    is_tied: bool
    norm_offset: float = 0.0  # Some families store their norms' weights less 1.

    def norm(self, module: str, size: int = 0) -> RMSNorm:
        return RMSNorm(module, size or self.hidden_size, self.norm_eps, offset=self.norm_offset)

    def head_norms(self, module: str) -> tuple[RMSNorm, RMSNorm]:
        return self.norm(f"{module}.q_norm", self.heads.size), self.norm(f"{module}.k_norm", self.heads.size)

    def attention(self, module: str, qkv_bias: bool = False, output_bias: bool = False, **options: Any) -> Attention:
        """`options` are those of `Attention`."""
        qkv = qkv_projection(module, self.hidden_size, self.heads, qkv_bias)
        out = output_projection(module, self.hidden_size, self.heads, output_bias)
        return Attention(qkv, out, self.heads, self.rotary, **options)

    def mlp(self, module: str, bias: bool = False) -> SwiGLU:
        return SwiGLU(module, self.hidden_size, self.mlp_size, bias)

    def block(self, module: str, attention: Sublayer, mlp: Sublayer) -> Block:
        before, between = self.norm(f"{module}.input_layernorm"), self.norm(f"{module}.post_attention_layernorm")
        return Block(before, attention, between, mlp)

    def decoder(
        self, block: Callable[[int, str], Block], embedding_scale: float = 1.0, logits_scale: float = 1.0
    ) -> Decoder:
        """`block` is given each layer's number and module name."""
        sizes = self.vocab_size, self.hidden_size
        return Decoder(
            Embedding("model.embed_tokens", *sizes, embedding_scale),
            [block(layer, f"model.layers.{layer}") for layer in range(self.layers)],
            self.norm("model.norm"),
            LogitsHead(vocabulary_matrix("lm_head", *sizes, Kind.OUTPUT_MATRIX), logits_scale),
            self.is_tied,
            self.rotary.max_length,
        )


def read_decoder(config: Config, defaults: Mapping[str, Any], partly_rotary: bool = False) -> DecoderConfig:
    """`defaults` are the family's in transformers, where they differ from Llama's."""
    own = {key: value for key, value in defaults.items() if key != "num_key_value_heads"}  # For which null is a value.
    config = config.with_defaults(_LLAMA | own)
    hidden_size, heads = config.size("hidden_size"), config.size("num_attention_heads")
    kv_heads = config.size_unless_null("num_key_value_heads", defaults.get("num_key_value_heads", heads)) or heads
    head_size = config.size("head_dim", hidden_size // heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"it is {kv_heads}, which does not divide the {heads} heads")
    if head_size % 2:
        raise config.wrong("head_dim", f"it is {head_size}, and rotary positions need an even size")
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise unsupported(config, "hidden_act", f"it is {quoted(activation)}, and only silu is supported")
    if not config.get("is_causal", bool, True):
        raise unsupported(config, "is_causal", "it is false, and only causal attention is supported")
    return DecoderConfig(
        vocab_size=config.size("vocab_size"),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size"),
        layers=read_layer_count(config),
        heads=Heads(heads, kv_heads, head_size),
        norm_eps=supported_factor(config, "rms_norm_eps", _LLAMA["rms_norm_eps"]),
        rotary=RotaryEmbedding(read_rotary(config, head_size, config.size("max_position_embeddings"), partly_rotary)),
        is_tied=config.get("tie_word_embeddings", bool, False),
    )


def read_layer_count(config: Config) -> int:
    if (layers := config.size("num_hidden_layers")) > _MOST_LAYERS:
        raise config.wrong("num_hidden_layers", f"it is {layers}, and the limit is {_MOST_LAYERS:,}")
    return layers


def read_routing(config: Config, experts: int, chosen: int, **options: Any) -> Routing:
    """The numbers are the family's defaults. `options` are those of `Routing`."""
    experts = config.size("num_local_experts", config.size("num_experts", experts))
    if experts > MOST_EXPERTS:
        raise config.wrong("num_local_experts", f"it is {experts}, and the limit is {MOST_EXPERTS}")
    if (chosen := config.size("num_experts_per_tok", chosen)) > experts:
        raise config.wrong("num_experts_per_tok", f"it is {chosen}, and there are {experts} experts")
    return Routing(experts, chosen, **options)


def read_window(config: Config, default: int = 0) -> int:
    """Null means that a token sees every position, which is 0 here."""
    if default or config.values.get("sliding_window") is not None:
        return config.size_unless_null("sliding_window", default) or 0
    return 0


def read_windows(config: Config, layers: int, window: int, first_windowed: int, period: int = 0) -> list[int]:
    return [window if kind == SLIDING else 0 for kind in read_layer_types(config, layers, first_windowed, period)]


def read_layer_types(config: Config, layers: int, first_windowed: int, period: int = 0) -> list[str]:
    """Without `layer_types`, the layers from `first_windowed` on have windows, but for the last of each `period`."""
    usual = [FULL if i < first_windowed or (period and (i + 1) % period == 0) else SLIDING for i in range(layers)]
    kinds = config.get("layer_types", list[str], usual)
    if len(kinds) != layers or not set(kinds) <= {FULL, SLIDING}:
        raise config.wrong("layer_types", f"it must say {FULL} or {SLIDING} for each of the {layers} layers")
    return kinds


def mtp_tensors(config: Config, key: str, layers: int, default: int = 0) -> dict[str, str]:
    """For `Architecture.unused`: the layers after the last, of which `key` has the number."""
    if not 0 <= (count := config.get(key, int, default)) <= _MOST_MTP_LAYERS:
        raise config.wrong(key, f"it is {count}, and must be from 0 to {_MOST_MTP_LAYERS}")
    return {rf"model\.layers\.{layers + index}\..*": "for multi-token prediction" for index in range(count)}
