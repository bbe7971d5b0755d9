"""Every quantized format and every mixture of experts, across tensor ranks and stages."""

import pytest
import safetensors.torch

from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import generate, load
from tests.support.quantized import quantize
from tests.support.ranks import run_group
from tests.support.scenarios import REQUESTS, alone_and_together

# Two ranks split its heads and its experts in the middle of a group.
SHAPE = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 6, "head_dim": 32}
ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}}
FORMATS = [
    ("gptq", {"sym": False, "group_size": 64}),
    ("gptq", {"bits": 8, "group_size": 128}),
    ("awq", {"group_size": 64}),
    ("compressed-tensors", {"group_size": 64}),
    ("compressed-tensors", {"sym": False, "actorder": "group"}),
    ("fp8", {"strategy": "tensor"}),
    ("fp8", {"strategy": "channel"}),
    ("fp8", {"strategy": "block"}),
]
SETTINGS = {"device": "cpu", "dtype": "float32", "max_model_len": 304, "enable_prefix_caching": False}


def in_every_format(plain, scratch):
    """A checkpoint whose layers each have their own, and its twin. The last layer stays plain."""
    made = [quantize(plain, scratch / str(index), kind, **options) for index, (kind, options) in enumerate(FORMATS)]
    for folders in zip(*made, strict=True):
        tensors = safetensors.torch.load_file(plain / "model.safetensors")
        for index, folder in enumerate(folders):
            layer, own = f"model.layers.{index}.", safetensors.torch.load_file(folder / "model.safetensors")
            tensors = {name: each for name, each in tensors.items() if not name.startswith(layer)}
            tensors |= {name: each.clone() for name, each in own.items() if name.startswith(layer)}
        safetensors.torch.save_file(tensors, scratch / "stitched", {"format": "pt"})
        (scratch / "stitched").replace(folders[0] / "model.safetensors")
    return made[0]


def check(folder, twin, **layout):
    oracle, answers = load_oracle(twin), run_group(alone_and_together, folder, layout, **SETTINGS)[0]
    assert max(worst_error(oracle, prompt, each) for (prompt, _), each in zip(REQUESTS, answers, strict=True)) < 0.005


@pytest.mark.parametrize(
    ("family", "config", "whole_experts"),
    [
        ("Mixtral", {"num_local_experts": 3}, False),
        ("Qwen3Moe", {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}, True),
    ],
)
def test_every_format_over_two_tensor_ranks_in_two_stages(tmp_path, family, config, whole_experts):
    plain = write_checkpoint(tmp_path / "plain", family, num_hidden_layers=len(FORMATS) + 1, **SHAPE | config)
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": whole_experts}
    check(*in_every_format(plain, tmp_path), **layout)


def test_minimax_in_act_order_over_three_ranks_that_share_kv_heads_and_their_variance(tmp_path):
    config = SHAPE | ROTARY | {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 128}
    plain = write_checkpoint(tmp_path / "plain", "MiniMaxM2", **config)
    options = {"sym": False, "desc_act": True, "checkpoint_format": "gptq_v2", "overrides": {"v_proj": {"bits": 8}}}
    check(*quantize(plain, tmp_path, "gptq", **options), tensor_parallel_size=3)


def test_62_layers_of_minimax_in_gptq_serve_on_seven_uneven_stages(processes, tmp_path):
    config = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= ROTARY | {"head_dim": 16, "num_hidden_layers": 62, "num_local_experts": 3, "num_experts_per_tok": 2}
    plain = write_checkpoint(tmp_path / "plain", "MiniMaxM2", **config)
    folder, twin = quantize(plain, tmp_path, "gptq", overrides={r"layers\.37\.self_attn\.k_proj": None}, shards=4)
    flags = (
        "--max-num-seqs 32 --max-model-len 320 --tensor-parallel-size 1 -pp 7 --enable-expert-parallel --dtype float32"
    )
    server = processes.serve(folder, *flags.split(), env={"VLLM_PP_LAYER_PARTITION": "8,6,23,6,6,6,7"})
    assert "7 stages of 8,6,23,6,6,6,7 layers" in server.process.output
    prompt = REQUESTS[3][0]
    alone = generate(load(folder, dtype="float32"), prompt, allowed_token_ids=range(256))
    served = server.complete(prompt=prompt, max_tokens=8, logprobs=0, logit_bias={"256": -100, "257": -100})["choices"][
        0
    ]
    assert served["token_ids"] == alone.tokens and worst_error(load_oracle(twin), prompt, alone) < 0.005
    assert served["logprobs"]["token_logprobs"] == [each.chosen for each in alone.logprobs]
