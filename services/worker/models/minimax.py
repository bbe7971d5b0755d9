from dataclasses import replace

from .architecture import Architecture, read_decoder, read_experts
from .config import Config

_DEFAULTS = {"hidden_size": 3072, "num_hidden_layers": 62, "num_attention_heads": 48, "rope_theta": 5e6}
# The publisher's config names variants that no checkpoint uses.
_ONLY = {"scoring_func": "sigmoid", "qk_norm_type": "per_layer", "use_qk_norm": True, "use_routing_bias": True}


def describe(config: Config) -> Architecture:
    config = config.with_defaults(_DEFAULTS)
    for key, value in _ONLY.items():
        if config.get(key, type(value), value) != value:
            raise config.wrong(key, f"only {value} is supported", "serve another model")
    sizes = {"vocab_size": 200064, "mlp_size": 1536, "positions": 196608, "kv_heads": 8, "head_size": 128}
    base = read_decoder(config, "MiniMaxM2ForCausalLM", **sizes, partly_rotary=True)
    experts = replace(read_experts(config, base, count=256, chosen=8), sigmoid=True, choice_bias=True)
    if not 0 <= (spare_layers := config.get("num_mtp_modules", int, 0)) <= 64:
        raise config.wrong("num_mtp_modules", f"it is {spare_layers}, and must be from 0 to 64")
    return replace(base, experts=experts, wide_qk_norm=True, spare_layers=spare_layers)
