"""Every quantized format and every mixture of experts, across tensor ranks and stages."""

import pytest
import safetensors.torch

from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.quantized import quantize
from tests.support.ranks import run_group
from tests.support.scenarios import REQUESTS, alone_and_together

pytestmark = pytest.mark.slow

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
    ("family", "config", "expert_parallel"),
    [
        ("Mixtral", {"num_local_experts": 3}, False),
        ("Qwen3Moe", {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 64}, True),
    ],
)
def test_every_format_over_two_tensor_ranks_in_two_stages(tmp_path, family, config, expert_parallel):
    plain = write_checkpoint(tmp_path / "plain", family, num_hidden_layers=len(FORMATS) + 1, **SHAPE | config)
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "enable_expert_parallel": expert_parallel}
    check(*in_every_format(plain, tmp_path), **layout)


def test_minimax_in_act_order_over_three_ranks_that_share_kv_heads_and_their_variance(tmp_path):
    config = SHAPE | ROTARY | {"num_local_experts": 5, "num_experts_per_tok": 3, "intermediate_size": 128}
    plain = write_checkpoint(tmp_path / "plain", "MiniMaxM2", **config)
    options = {"sym": False, "desc_act": True, "checkpoint_format": "gptq_v2", "overrides": {"v_proj": {"bits": 8}}}
    check(*quantize(plain, tmp_path, "gptq", **options), tensor_parallel_size=3)
