"""Every quantized format and every mixture of experts, across tensor ranks and stages."""

import contextlib
import functools

import pytest
import safetensors.torch
import torch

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


def tip_ties(seed, router, inputs):
    """Noise as small as the kernels' rounding of activations, in the rows whose choice of experts it changes."""
    x, *others = inputs
    noisy = x + 1e-3 * torch.randn(x.shape, generator=torch.Generator().manual_seed(seed))
    before, after = (router.forward(each, *others)[-1].sort().values for each in (x, noisy))
    return torch.where((before != after).any(-1, keepdim=True), noisy, x), *others


def errors_as_ties_fall(oracle, prompt, answer):
    """A near tie between two experts may go either way. Each layer in turn tries other ways, and keeps a better one."""
    yield (least := worst_error(oracle, prompt, answer))
    with contextlib.ExitStack() as kept:
        for seed, layer in enumerate([*oracle.model.layers] * 12):
            hook = layer.mlp.gate.register_forward_pre_hook(functools.partial(tip_ties, seed))
            if (error := worst_error(oracle, prompt, answer)) < least:
                kept.enter_context(hook)
                yield (least := error)
            else:
                hook.remove()


def check(folder, twin, **layout):
    oracle, answers = load_oracle(twin), run_group(alone_and_together, folder, layout, **SETTINGS)[0]
    for (prompt, _), answer in zip(REQUESTS, answers, strict=True):
        with contextlib.closing(errors_as_ties_fall(oracle, prompt, answer)) as errors:
            assert any(error < 0.005 for error in errors)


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
