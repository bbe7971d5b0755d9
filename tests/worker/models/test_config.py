"""Our reading of config.json, against transformers' own."""

import copy
import itertools

import numpy as np
import pytest
import torch
import transformers

from tokenyard.common.errors import Diagnosis
from tokenyard.worker.checkpoint.config import Config
from tokenyard.worker.checkpoint.generation_config import read_default_sampling, read_eos_ids
from tokenyard.worker.layers.base import all_parameters
from tokenyard.worker.layers.sharding import Shard
from tokenyard.worker.models.builtin import describe_builtin
from tokenyard.worker.models.interface import RankAssignment

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
VARIANTS = [
    {},
    {"num_attention_heads": 64, "hidden_size": 1024},
    {"rope_theta": 1000000, "rope_scaling": None, "sliding_window": None},
    {"rope_theta": 5e5, "max_position_embeddings": 131072, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    {"rope_scaling": {"type": "linear", "factor": 2.0}},
    {"rope_scaling": {"type": "yarn", "factor": 4.0}},
    {"rope_theta": 1e6, "rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}},
    {"rope_theta": 7.0, "rope_parameters": {"rope_type": "default", "rope_theta": 12345.0}},
    {"use_sliding_window": True},
    {"use_sliding_window": False, "sliding_window": 100, "max_window_layers": 0},
    {"head_dim": 96, "tie_word_embeddings": True, "rms_norm_eps": 1e-5},
]
FACTORS = {"long_factor": [3.0] * 48, "short_factor": [1.5] * 48}
PHI3_VARIANTS = [
    {},
    {"sliding_window": 2047, "num_key_value_heads": 8},
    *(
        {"max_position_embeddings": 131072, "rope_scaling": {"type": kind, **FACTORS}}
        for kind in ("longrope", "su", "yarn")
    ),
    {"num_attention_heads": 24, "partial_rotary_factor": 0.75, "rope_scaling": {"type": "longrope", **FACTORS}},
]


def describe(family="Llama", **values):
    return describe_builtin(Config({"architectures": [f"{family}ForCausalLM"], **values}))


@pytest.mark.parametrize(
    ("family", "values"),
    [
        *itertools.product(["Llama", "Qwen2", "Qwen3", "Mistral", "Granite"], VARIANTS),
        *itertools.product(["Phi3"], PHI3_VARIANTS),
    ],
)
def test_keys_and_defaults_are_those_of_transformers(family, values):
    ours, theirs = describe(family, **values), getattr(transformers, f"{family}Config")(**copy.deepcopy(values))
    module = getattr(getattr(transformers.models, family.lower()), f"modeling_{family.lower()}")
    rotary = getattr(module, f"{family}RotaryEmbedding")(theirs)
    decoder = ours.architecture.decoder
    attention, mlp = decoder.blocks[0].attention, decoder.blocks[0].mlp
    attention, mlp = (getattr(each, "inner", each) for each in (attention, mlp))
    np.testing.assert_allclose(attention.rotary.rotary.for_length(2).frequencies, rotary.inv_freq, rtol=2e-6)
    assert attention.rotary.rotary.magnitude == pytest.approx(rotary.attention_scaling)
    for name, own in {
        "vocab_size": ours.vocab_size,
        "hidden_size": decoder.embedding.hidden_size,
        "intermediate_size": mlp.down.inputs[0].size,
        "num_hidden_layers": ours.layers,
        "num_attention_heads": attention.heads.queries,
        "num_key_value_heads": attention.heads.kv,
        "rms_norm_eps": decoder.norm.eps,
        "tie_word_embeddings": decoder.is_tied,
    }.items():
        assert own == getattr(theirs, name), name
    every_layer = ["sliding_attention" if family in ("Mistral", "Phi3") else "full_attention"] * ours.layers
    kinds = getattr(theirs, "layer_types", every_layer)
    windows = [theirs.sliding_window or 0 if kind == "sliding_attention" else 0 for kind in kinds]
    assert [spec.window for spec in ours.plan(None, None).footprint(RankAssignment()).caches] == windows


@pytest.mark.parametrize(
    ("scaling", "length"),
    [
        (None, 1000),
        ({"type": "linear", "factor": 2}, 2000),
        ({"type": "dynamic", "factor": 2}, 1000),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 1000}, 4000),
        ({"type": "yarn", "factor": 4, "original_max_position_embeddings": 250}, 1000),
    ],
)
def test_a_scaling_sets_the_longest_context(scaling, length):
    assert describe(max_position_embeddings=1000, rope_scaling=scaling).max_length == length


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"architectures": ["BertModel"]}, "BertModel"),
        ({"architectures": None}, "names no architecture"),
        ({"hidden_size": "wide"}, "`hidden_size`"),
        ({"num_attention_heads": 0}, "`num_attention_heads`"),
        ({"num_key_value_heads": 5}, "does not divide"),
        ({"head_dim": 7}, "`head_dim`"),
        ({"hidden_act": "gelu"}, "`hidden_act`"),
        ({"rms_norm_eps": float("nan")}, "`rms_norm_eps`"),
        ({"tie_word_embeddings": "false"}, "`tie_word_embeddings`"),
        ({"rms_norm_eps": 0}, "--model-impl transformers"),
        ({"is_causal": False}, "`is_causal`"),
        ({"partial_rotary_factor": 0.5}, "`partial_rotary_factor`"),
        ({"rope_scaling": {"type": "spiral"}}, "spiral"),
        ({"rope_scaling": {"type": "linear"}}, "`rope_scaling.factor`"),
        ({"family": "Mixtral", "num_experts_per_tok": 9}, "there are 8 experts"),
        ({"family": "MiniMaxM2", "rotary_dim": 7}, "an even part of a head"),
        ({"family": "MiniMaxM2", "scoring_func": "softmax"}, "`scoring_func`"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(values, named):
    with pytest.raises(Diagnosis) as caught:
        describe(**values)
    assert named in str(caught.value)


def test_end_tokens_come_from_both_configs():
    assert read_eos_ids(100, Config({"eos_token_id": 2}), Config({"eos_token_id": [9, 2, 100]})) == [2, 9]


def test_sampling_defaults_are_checked():
    defaults = read_default_sampling(Config({"temperature": 0.5, "top_k": 20, "top_p": None}))
    assert [(field.name, value) for field, value in defaults.ListFields()] == [("temperature", 0.5), ("top_k", 20)]
    with pytest.raises(Diagnosis, match="top_p"):
        read_default_sampling(Config({"top_p": 7}))


@pytest.mark.parametrize(
    ("family", "values"),
    [
        *((family, {"num_hidden_layers": 4}) for family in ("Qwen3_5", "Qwen3_5Moe", "Qwen3Next")),
        ("NemotronH", {}),
        ("Lfm2", {"full_attn_idxs": [1], "block_ff_dim": 1000}),
        ("Lfm2Moe", {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}),
    ],
)
def test_a_hybrids_defaults_give_it_as_many_weights_as_in_transformers(family, values):
    model_class = getattr(transformers, f"{family}ForCausalLM")
    with torch.device("meta"):
        theirs = model_class(model_class.config_class(**values))
    decoder = describe(family, **values).architecture.decoder
    biases = sum(each.numel() for name, each in theirs.named_buffers() if name.endswith("_bias"))
    ours = sum(each.elements * (len(each.experts) or 1) for each in all_parameters(decoder.stage(), Shard()))
    assert ours == theirs.num_parameters() + biases
    assert decoder.max_length == theirs.config.max_position_embeddings
