"""Tiny configs of the families that differ most from Llama, with their settings off the defaults."""

SLIDING, FULL = "sliding_attention", "full_attention"
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
GEMMA = {"head_dim": 16, "sliding_window": 37, "pad_token_id": 0}
GEMMA3 = GEMMA | {
    "query_pre_attn_scalar": 90,
    "layer_types": [SLIDING, FULL],
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "linear", "rope_theta": 900.0, "factor": 3.0},
    },
}
GEMMA4 = GEMMA | {
    "head_dim": 8,
    "global_head_dim": 16,
    "layer_types": [SLIDING, FULL],
    "final_logit_softcapping": 4.0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 300.0},
        FULL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.4, "factor": 2.0},
    },
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
GEMMA4_EXPERTS = {"enable_moe_block": True, "num_experts": 7, "top_k_experts": 3, "moe_intermediate_size": 21}
GEMMA4_SMALL = {
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, SLIDING, FULL, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 12,
    "vocab_size_per_layer_input": 301,
}
GPT_OSS = {
    "head_dim": 16,
    "sliding_window": 37,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "swiglu_limit": 1.5,
    "swiglu_alpha": 1.3,
    "rope_parameters": YARN | {"truncate": False},
}
GROUPED = {
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "n_shared_experts": 2,
    "moe_intermediate_size": 21,
    "routed_scaling_factor": 1.7,
    "first_k_dense_replace": 1,
}
LATENT = {
    "num_key_value_heads": 6,
    "q_lora_rank": 26,
    "kv_lora_rank": 43,
    "qk_nope_head_dim": 9,
    "qk_rope_head_dim": 6,
    "v_head_dim": 11,
}
DEEPSEEK = GROUPED | LATENT | {"rope_parameters": YARN | {"mscale": 0.8, "mscale_all_dim": 1.2}}
GLM = GROUPED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}
MINISTRAL = {
    "head_dim": 16,
    "rope_parameters": YARN | {"original_max_position_embeddings": 64, "llama_4_scaling_beta": 0.3},
}
LINEAR = "linear_attention"
DELTA_NET = {
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "head_dim": 16,
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 11,
    "linear_value_head_dim": 37,
}
GATED_EXPERTS = {
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 21,
    "shared_expert_intermediate_size": 27,
}
MAMBA = {
    "num_hidden_layers": 5,
    "layers_block_type": [LINEAR, "moe", FULL, "mlp", LINEAR],
    "head_dim": 16,
    "n_groups": 3,
    "mamba_num_heads": 6,
    "mamba_head_dim": 13,
    "ssm_state_size": 35,
    "moe_shared_expert_intermediate_size": 27,
    **{key: value for key, value in GROUPED.items() if key not in ("n_shared_experts", "first_k_dense_replace")},
}
SHORT_CONVOLUTIONS = {"num_hidden_layers": 3, "layer_types": ["conv", FULL, "conv"]}
LFM2_EXPERTS = {"num_dense_layers": 1, "num_experts": 7, "moe_intermediate_size": 21, "routed_scaling_factor": 1.3}
HYBRIDS = {
    "qwen3.5": ("Qwen3_5", DELTA_NET | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3.5, with experts": ("Qwen3_5Moe", DELTA_NET | GATED_EXPERTS | {"linear_conv_kernel_dim": 2}),
    "qwen3-next": ("Qwen3Next", DELTA_NET | GATED_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False}),
    "nemotron": ("NemotronH", MAMBA),
    "nemotron, latent": ("NemotronH", MAMBA | {"moe_latent_size": 22, "use_bias": True, "use_conv_bias": False}),
    "lfm2": ("Lfm2", SHORT_CONVOLUTIONS | {"block_multiple_of": 7, "block_ffn_dim_multiplier": 1.5, "conv_bias": True}),
    "lfm2, with experts": ("Lfm2Moe", SHORT_CONVOLUTIONS | LFM2_EXPERTS),
}
NO_TABLES = {"hidden_size_per_layer_input": 0}

CASES = {
    "gemma3": ("Gemma3", GEMMA3),
    "gemma3, untied, capped, with biases": (
        "Gemma3",
        GEMMA3 | {"tie_word_embeddings": False, "final_logit_softcapping": 3.0, "attention_bias": True},
    ),
    "gemma4, with experts": ("Gemma4", GEMMA4 | KEYS_AS_VALUES | GEMMA4_EXPERTS | NO_TABLES),
    "gemma4, small": ("Gemma4", GEMMA4 | GEMMA4_SMALL),
    "gemma4, unified": ("Gemma4Unified", GEMMA4 | KEYS_AS_VALUES | {"attention_bias": True}),
    "gpt-oss": ("GptOss", GPT_OSS),
    "glm": ("Glm4Moe", GLM),
    "glm, flash": ("Glm4MoeLite", GROUPED | LATENT | {"n_group": 1, "topk_group": 1, "norm_topk_prob": False}),
    "deepseek": ("DeepseekV3", DEEPSEEK),
    "deepseek, with whole queries": (
        "DeepseekV3",
        DEEPSEEK | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True},
    ),
    "ministral3": ("Ministral3", MINISTRAL | {"sliding_window": 300}),
    **HYBRIDS,
}
# With sizes that suit every format's groups, and the CUDA kernels.
WHOLE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
WHOLE_EXPERTS = WHOLE | {"moe_intermediate_size": 32}
WHOLE_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 64, "qk_nope_head_dim": 24, "qk_rope_head_dim": 16, "v_head_dim": 16}
WIDER_HEADS = {"head_dim": 16, "global_head_dim": 32}
QUANTIZABLE = {
    "gpt-oss": ("GptOss", GPT_OSS | WHOLE),
    "gemma4": ("Gemma4", GEMMA4 | KEYS_AS_VALUES | GEMMA4_EXPERTS | NO_TABLES | WHOLE_EXPERTS | WIDER_HEADS),
    "deepseek": ("DeepseekV3", DEEPSEEK | WHOLE_EXPERTS | WHOLE_LATENT | {"num_key_value_heads": 4}),
}
WHOLE_STATES = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 32}
WHOLE_STATES |= {"linear_value_head_dim": 48, "shared_expert_intermediate_size": 32}
WHOLE_MAMBA = {"n_groups": 2, "mamba_num_heads": 4, "mamba_head_dim": 16, "ssm_state_size": 64, "moe_latent_size": 32}
WHOLE_HYBRIDS = {
    "qwen3.5": ("Qwen3_5Moe", DELTA_NET | GATED_EXPERTS | WHOLE_EXPERTS | WHOLE_STATES),
    "qwen3-next": ("Qwen3Next", DELTA_NET | GATED_EXPERTS | WHOLE_EXPERTS | WHOLE_STATES),
    "nemotron": ("NemotronH", MAMBA | WHOLE_EXPERTS | WHOLE_MAMBA | {"moe_shared_expert_intermediate_size": 32}),
    "lfm2": ("Lfm2", SHORT_CONVOLUTIONS | WHOLE | {"block_multiple_of": 32, "conv_bias": True}),
}
