"""The shape of a decoder, whatever its family calls things."""

from dataclasses import dataclass

from ...common.errors import quoted
from ..vision.tower import Tower
from .config import TRY_TRANSFORMERS, Config
from .rotary import Rotary, read_rotary

MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # For each token.
    width: int
    layers: tuple[int, ...]  # The others have a plain MLP.
    module: str = "block_sparse_moe"
    linears: tuple[str, ...] = ("w1", "w3", "w2")  # The gate, what it gates, and the way down.
    sigmoid: bool = False  # Or else a softmax.
    renormalizes: bool = True
    choice_bias: bool = False  # It changes which experts are chosen, and not their weights.
    whole: bool = False  # Tensor ranks each take some of the experts, and not some of each.

    def terms(self) -> dict[str, object]:
        return {
            "sizes": [self.count, self.chosen, self.width],
            "layers": self.layers,
            "sigmoid": self.sigmoid,
            "renormalizes": self.renormalizes,
            "choice bias": self.choice_bias,
            "whole": self.whole,
        }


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
    wide_qk_norm: bool = False  # One over all the heads' queries, and one over their keys.
    experts: Experts | None = None
    spare_layers: int = 0  # How many a checkpoint may hold past the last.
    group_size: int = 0  # Of quantized weights: where tensor ranks are best split.
    tower: Tower | None = None  # Rank 0 has all of it.
    prefixes: tuple[tuple[str, str], ...] = ()  # Of tensors' names: as stored, and as the parameters have them.

    @property
    def layers(self) -> int:
        return len(self.windows)

    def terms(self, max_model_len: int, is_split: bool) -> dict[str, object]:
        """For the fingerprint. Names of tensors, and limits on lengths, change no bit."""
        rotary = self.rotary.for_length(max_model_len)
        return {
            "sizes": [self.vocab_size, self.hidden_size, self.mlp_size, self.heads, self.kv_heads, self.head_size],
            "norm epsilon": self.norm_eps,
            "rotary": [rotary.frequencies, rotary.magnitude],
            "tied embeddings": self.tied_embeddings,
            "windows": self.windows,
            "qkv bias": self.qkv_bias,
            "output bias": self.output_bias,
            "mlp bias": self.mlp_bias,
            "qk norm": self.qk_norm,
            "wide qk norm": self.wide_qk_norm,
            "experts": self.experts and self.experts.terms(),
            "split at": is_split and self.group_size,
            "tower": self.tower and self.tower.terms(),
        }


def read_decoder(
    config: Config,
    name: str,
    *,
    vocab_size: int,
    mlp_size: int,
    positions: int,
    kv_heads: int = 0,
    head_size: int = 0,
    partly_rotary: bool = False,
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
        raise config.wrong("hidden_act", f"it is {quoted(activation)}, and only silu is supported", TRY_TRANSFORMERS)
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
        rotary=read_rotary(config, head_size, config.size("max_position_embeddings", positions), partly_rotary),
        tied_embeddings=config.get("tie_word_embeddings", bool, False),
        windows=(0,) * layers,
    )


def read_experts(config: Config, base: Architecture, count: int, chosen: int) -> Experts:
    """In every layer, and as wide as the MLP."""
    count = config.size("num_local_experts", config.size("num_experts", count))
    if count > MOST_EXPERTS:
        raise config.wrong("num_local_experts", f"it is {count}, and the limit is {MOST_EXPERTS}")
    if (chosen := config.size("num_experts_per_tok", chosen)) > count:
        raise config.wrong("num_experts_per_tok", f"it is {chosen}, and there are {count} experts")
    return Experts(count, chosen, base.mlp_size, tuple(range(base.layers)))


def read_windows(config: Config, layers: int, window: int, first_windowed: int) -> tuple[int, ...]:
    """Each layer's window: by `layer_types` if the config has it, or else from `first_windowed` on."""
    full, sliding = "full_attention", "sliding_attention"
    kinds = config.get("layer_types", list[str], [sliding if i >= first_windowed else full for i in range(layers)])
    if len(kinds) != layers or not set(kinds) <= {full, sliding}:
        raise config.wrong("layer_types", f"it must say {full} or {sliding} for each of the {layers} layers")
    return tuple(window if kind == sliding else 0 for kind in kinds)
