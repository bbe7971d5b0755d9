"""The shape of a decoder, whatever its family calls things."""

from dataclasses import dataclass

from ...common.errors import quoted
from .config import Config
from .rotary import Rotary, read_rotary


@dataclass(frozen=True)
class Architecture:
    name: str
    vocab_size: int
    hidden_size: int
    mlp_size: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rotary: Rotary
    tied_embeddings: bool
    windows: tuple[int, ...]  # For each layer: how many positions a token sees, itself included, or 0 for all.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False  # An RMS norm on each head's query and key.

    @property
    def layers(self) -> int:
        return len(self.windows)


def read_decoder(
    config: Config, name: str, *, vocab_size: int, mlp_size: int, positions: int, kv_heads: int = 0, head_size: int = 0
) -> Architecture:
    """Read the keys that all families share. The arguments are the family's defaults in transformers."""
    hidden_size, heads = config.size("hidden_size", 4096), config.size("num_attention_heads", 32)
    kv_heads = config.size_unless_null("num_key_value_heads", kv_heads or heads) or heads
    head_size = config.size("head_dim", head_size or hidden_size // heads)
    if heads % kv_heads:
        raise config.wrong("num_key_value_heads", f"it is {kv_heads}, which does not divide the {heads} heads")
    if head_size % 2:
        raise config.wrong("head_dim", f"it is {head_size}, and rotary positions need an even size")
    if (activation := config.get("hidden_act", str, "silu")) not in ("silu", "swish"):
        raise config.wrong(
            "hidden_act", f"it is {quoted(activation)}, and only silu is supported", "serve another model"
        )
    if (layers := config.size("num_hidden_layers", 32)) > 10_000:
        raise config.wrong("num_hidden_layers", f"it is {layers}, and the limit is 10,000")
    return Architecture(
        name=name,
        vocab_size=config.size("vocab_size", vocab_size),
        hidden_size=hidden_size,
        mlp_size=config.size("intermediate_size", mlp_size),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=config.positive("rms_norm_eps", 1e-6),
        rotary=read_rotary(config, head_size, config.size("max_position_embeddings", positions)),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        windows=(0,) * layers,
    )


def read_windows(config: Config, layers: int, window: int, first_windowed: int) -> tuple[int, ...]:
    """Each layer's window: by `layer_types` if the config has it, or else from `first_windowed` on."""
    full, sliding = "full_attention", "sliding_attention"
    kinds = config.get("layer_types", list[str], [sliding if i >= first_windowed else full for i in range(layers)])
    if len(kinds) != layers or not set(kinds) <= {full, sliding}:
        raise config.wrong("layer_types", f"it must say {full} or {sliding} for each of the {layers} layers")
    return tuple(window if kind == sliding else 0 for kind in kinds)
