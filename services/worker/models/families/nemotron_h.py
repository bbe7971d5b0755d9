"""Nemotron-H and Nemotron 3. Each layer is one of: Mamba-2, attention with no positions, an MLP, or experts."""

from collections.abc import Callable
from dataclasses import replace

from ....common.errors import quoted
from ...checkpoint.config import Config
from ...checkpoint.parameters import Kind
from ...checkpoint.unsupported import unsupported
from ...layers.base import Sublayer
from ...layers.block import Block, SingleBlock
from ...layers.embedding import Embedding
from ...layers.experts import LatentExperts, MixtureOfExperts
from ...layers.linear import Linear
from ...layers.mlp import SquaredReLU
from ...layers.recurrent import CausalConvolution, RecurrentMixer
from ...layers.rotary import Rotary, RotaryEmbedding
from ...layers.sharding import Replicated, concatenated
from ..architecture import Architecture
from ..decoder_config import FULL, DecoderConfig, read_decoder
from ..hybrid_config import read_mixers, read_state_heads, read_taps
from .deepseek import read_grouped_routing

_MAMBA, _EXPERTS, _MLP = "linear_attention", "moe", "mlp"
_LETTERS = {"M": _MAMBA, "E": _EXPERTS, "*": FULL, "-": _MLP}
_DEFAULTS = {
    "vocab_size": 131072,
    "intermediate_size": 21504,
    "max_position_embeddings": 4096,
    "n_groups": 8,
    "mamba_num_heads": 128,
    "ssm_state_size": 128,
    "mamba_head_dim": 64,
    "n_routed_experts": 8,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
}
# The older name of each key, which wins.
_OLDER = {
    "n_groups": "mamba_n_groups",
    "conv_kernel": "mamba_d_conv",
    "use_conv_bias": "mamba_conv_bias",
    "time_step_limit": "mamba_dt_limit",
}
_ONLY = {"mlp_hidden_act": "relu2", "mamba_hidden_act": "silu"}
_NO_LIMIT = 1e30


def build(config: Config) -> Architecture:
    config = config.with_values(**{new: config.values[old] for new, old in _OLDER.items() if old in config.values})
    config = config.with_defaults(_DEFAULTS)
    for key, value in _ONLY.items():
        if (given := config.get(key, str, value)) != value:
            raise unsupported(config, key, f"it is {quoted(given)}, and only {value} is supported")
    pattern = [_LETTERS.get(letter, letter) for letter in config.get("hybrid_override_pattern", str, "ME*-")]
    key = next((key for key in ("layers_block_type", "layer_types") if config.values.get(key)), "")
    kinds = read_mixers(config, key or "layers_block_type", pattern, {_MAMBA, _EXPERTS, _MLP})
    base = _read_base(config, len(kinds))
    mixers: dict[str, Callable[[str], Sublayer]] = {
        _MAMBA: _read_mamba(config, base),
        FULL: base.attention,
        _MLP: lambda module: SquaredReLU(module, base.hidden_size, base.mlp_size, config.get("mlp_bias", bool, False)),
    }
    if _EXPERTS in kinds:
        mixers[_EXPERTS] = _read_experts(config, base)

    def block(layer: int, module: str) -> Block:
        return SingleBlock(base.norm(f"{module}.norm"), mixers[kinds[layer]](f"{module}.mixer"))

    embedding = Embedding("model.embeddings", base.vocab_size, base.hidden_size)
    decoder = replace(base.decoder(block), embedding=embedding, norm=base.norm("model.norm_f"))
    return Architecture(decoder, None, (("backbone.", "model."),), {r"mtp\..*": "for multi-token prediction"})


def _read_base(config: Config, layers: int) -> DecoderConfig:
    """Configs have settings for rotary positions, which the model does not use."""
    plain = config.with_values(
        num_hidden_layers=layers,
        rms_norm_eps=config.positive("layer_norm_epsilon", 1e-5),
        head_dim=config.size("head_dim", config.size("attention_head_dim", 128)),
        **dict.fromkeys(("rope_scaling", "rope_parameters", "partial_rotary_factor")),
    )
    base = read_decoder(plain, {"num_key_value_heads": 8})
    return replace(base, rotary=RotaryEmbedding(Rotary((), base.rotary.max_length)))


def _read_mamba(config: Config, base: DecoderConfig) -> Callable[[str], Sublayer]:
    _check_no_step_limit(config)
    heads = read_state_heads(config, "n_groups", "mamba_num_heads", "ssm_state_size", "mamba_head_dim")
    taps, conv_bias = read_taps(config, "conv_kernel", 4), config.get("use_conv_bias", bool, True)
    bias, hidden = config.get("use_bias", bool, False), Replicated(base.hidden_size)
    gate, x, b, c, step = concatenated(heads.value_dim, heads.value_dim, heads.key_dim, heads.key_dim, heads.head_dim)
    channels = concatenated(heads.value_dim, heads.key_dim, heads.key_dim)[::-1]

    def mamba(module: str) -> Sublayer:
        project = Linear([(f"{module}.in_proj", dim) for dim in (c, b, x, gate)], hidden, bias=bias)
        steps = Linear([(f"{module}.in_proj", step)], hidden, bias=bias, kind=Kind.FLOAT_MATRIX, role="steps")
        convolution = CausalConvolution(f"{module}.conv1d", channels, taps, conv_bias)
        return RecurrentMixer(module, heads, project, steps, convolution, base.norm_eps, is_mamba=True)

    return mamba


def _check_no_step_limit(config: Config) -> None:
    """transformers saves infinity as an object."""
    limit = config.values.get("time_step_limit") or [0, _NO_LIMIT]
    low, high = limit if isinstance(limit, list) and len(limit) == 2 else (None, None)
    if low != 0 or not (high == {"__float__": "Infinity"} or (isinstance(high, int | float) and high >= _NO_LIMIT)):
        raise unsupported(config, "time_step_limit", "only 0 to infinity is supported")


def _read_experts(config: Config, base: DecoderConfig) -> Callable[[str], Sublayer]:
    if config.get("mlp_bias", bool, False):
        raise unsupported(config, "mlp_bias", "it is true, which is not supported beside experts")
    routing, width = read_grouped_routing(config), config.size("moe_intermediate_size", 7688)
    shared_width, linears = config.size("moe_shared_expert_intermediate_size", 7688), ("up_proj", "down_proj")
    latent = config.size("moe_latent_size") if config.values.get("moe_latent_size") is not None else 0

    def experts(module: str) -> Sublayer:
        shared = SquaredReLU(f"{module}.shared_experts", base.hidden_size, shared_width, sums=False)
        if not latent:
            return MixtureOfExperts(module, linears, base.hidden_size, width, routing, shared=shared)
        routed = MixtureOfExperts(module, linears, latent, width, routing, routed_size=base.hidden_size)
        return LatentExperts(module, base.hidden_size, latent, routed, shared)

    return experts
