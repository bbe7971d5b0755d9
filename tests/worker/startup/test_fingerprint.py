"""The fingerprint changes when bits can, and else survives an upgrade."""

import pytest

from tokenyard.worker.checkpoint.config import Config
from tokenyard.worker.models.builtin import describe_builtin
from tokenyard.worker.models.interface import RankAssignment
from tokenyard.worker.startup.fingerprint import digest

TEXT = {
    "vocab_size": 300,
    "hidden_size": 256,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 4,
    "rms_norm_eps": 1e-5,
    "rope_theta": 4.0,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
DELTA_NET = dict.fromkeys(
    ("linear_num_key_heads", "linear_key_head_dim", "linear_value_head_dim", "linear_conv_kernel_dim"), 2
)
MULTIPLIERS = ("embedding_multiplier", "attention_multiplier", "residual_multiplier", "logits_scaling")
VISION = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 4, "hidden_act": "gelu"}
SIGLIP = VISION | {"layer_norm_eps": 1e-6}
# For each architecture, a config in which every key can change a bit.
CONFIGS = {
    "LlamaForCausalLM": TEXT | {"attention_bias": False, "mlp_bias": False},
    "GraniteForCausalLM": TEXT | dict.fromkeys(MULTIPLIERS, 1.0),
    "Phi3ForCausalLM": TEXT | {"sliding_window": 8, "partial_rotary_factor": 0.5, "head_dim": 8},
    "MistralForCausalLM": TEXT | {"sliding_window": 8},
    "MixtralForCausalLM": TEXT | EXPERTS | {"sliding_window": 8},
    "MiniMaxM2ForCausalLM": TEXT | EXPERTS | {"head_dim": 8, "rotary_dim": 4},
    "Qwen2ForCausalLM": TEXT | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "Qwen3ForCausalLM": TEXT | {"attention_bias": False},
    "Qwen3MoeForCausalLM": TEXT
    | EXPERTS
    | {"decoder_sparse_step": 2, "moe_intermediate_size": 8, "norm_topk_prob": True},
    "Qwen3_5ForCausalLM": TEXT
    | DELTA_NET
    | {"head_dim": 16, "partial_rotary_factor": 0.5, "num_hidden_layers": 4, "full_attention_interval": 2},
    "NemotronHForCausalLM": {
        "n_groups": 2,
        "mamba_num_heads": 8,
        "ssm_state_size": 8,
        "mamba_head_dim": 8,
        "conv_kernel": 2,
        "use_conv_bias": False,
        "layer_norm_epsilon": 1e-5,
        "moe_latent_size": 8,
    },
    "Idefics3ForConditionalGeneration": {"vision_config": SIGLIP, "scale_factor": 2, "tie_word_embeddings": False},
    "MiniCPMV": TEXT | {"vision_config": SIGLIP, "query_num": 4, "drop_vision_last_layer": False},
    "LlavaForConditionalGeneration": {
        "vision_config": VISION | {"rope_theta": 4.0},
        "projector_hidden_act": "gelu",
        "multimodal_projector_bias": True,
        "vision_feature_layer": -1,
    },
}
FIXED = {"version": 2.6, "vision_feature_select_strategy": "full", "text_config": TEXT}


def terms(name, values, length=1024, placement=RankAssignment()):  # noqa: B008
    values = FIXED | values | {"vision_config": values.get("vision_config", {}) | {"model_type": "pixtral"}}
    values = {key: own for key, own in values.items() if key != "text_config" or not name.endswith("ForCausalLM")}
    return describe_builtin(Config(values | {"architectures": [name]})).plan(None, None).identity(placement, length)


def of(name, values, *where):
    return digest(terms(name, values, *where))


def variants(values):
    """Each key, at any depth, with the whole in which only that one is changed."""
    for key, own in values.items():
        if isinstance(own, dict):
            yield from ((name, values | {key: other}) for name, other in variants(own))
        else:
            yield key, values | {key: not own if isinstance(own, bool) else "silu" if own == "gelu" else own * 2}


@pytest.mark.parametrize("name", CONFIGS)
def test_every_key_that_can_change_a_bit_counts(name):
    assert not [key for key, other in variants(CONFIGS[name]) if of(name, other) == of(name, CONFIGS[name])]


def test_limits_and_unused_tensors_do_not_count():
    name = "MiniMaxM2ForCausalLM"
    assert of(name, CONFIGS[name] | {"max_position_embeddings": 2000, "num_mtp_modules": 3}) == of(name, CONFIGS[name])


def test_how_experts_are_split_counts_only_where_they_are_split():
    name = "MixtralForCausalLM"
    alone, split = (
        {of(name, CONFIGS[name], 9, RankAssignment(tp, (), 0, ep)) for ep in (False, True)} for tp in (1, 2)
    )
    assert (len(alone), len(split)) == (1, 2)


def test_the_terms_do_not_change_by_accident():
    """If this fails, a worker could not go on with the answers of the release before. Is that meant?"""
    assert of("MixtralForCausalLM", CONFIGS["MixtralForCausalLM"]) == "39388fbb95c49439"


def test_a_new_term_that_is_off_changes_nothing():
    own = terms("LlamaForCausalLM", TEXT)
    assert "window" not in own and digest(own | {"sinks": False}) == digest(own)


def test_a_length_counts_only_where_it_chooses_the_frequencies():
    scaling = {"type": "longrope", "long_factor": [1, 1], "short_factor": [1, 2], "attention_factor": 1}
    longrope, name = TEXT | {"rope_scaling": scaling, "original_max_position_embeddings": 512}, "LlamaForCausalLM"
    assert of(name, TEXT, 100) == of(name, TEXT) == of(name, longrope) != of(name, longrope, 100)
    assert of(name, longrope, 100) == of(name, longrope, 512)
