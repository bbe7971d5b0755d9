"""--kv-cache-dtype fp8, against transformers with a cache that torch rounds."""

import functools
import shutil

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import families
from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import BACKENDS, generate, load, random_tokens
from tokenyard.common.errors import Diagnosis

PROMPT = random_tokens(20)
FP8 = {"dtype": "float32", "kv_cache_dtype": "fp8"}
WINDOWED = {"use_sliding_window": True, "sliding_window": 300, "max_window_layers": 1}
# A key's and a value's. Some make most codes subnormal, and some saturate.
BY_TENSOR = torch.tensor(90.0), torch.tensor([0.003])
BY_HEAD = torch.tensor([90.0, 0.7]).view(2, 1, 1), torch.tensor([0.3, 0.003]).view(2, 1, 1)


class RoundingCache(transformers.DynamicCache):
    def __init__(self, scales, layers):
        super().__init__()
        self.scales, self.rounded_layers = scales, layers

    def update(self, keys, values, layer, *arguments, **options):
        if layer in self.rounded_layers:
            keys, values = (
                (each / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale
                for each, scale in zip((keys, values), self.scales, strict=True)
            )
        return super().update(keys, values, layer, *arguments, **options)


def error_of(model, folder, scales=(1, 1), layers=(0, 1)):
    oracle = functools.partial(load_oracle(folder), cache=RoundingCache(scales, layers))
    return worst_error(oracle, PROMPT, generate(model, PROMPT, 3))


def with_scales(folder, to, scales):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors |= {f"model.layers.{i}.self_attn.{name}": each.clone() for name, each in scales.items() for i in (0, 1)}
    safetensors.torch.save_file(tensors, shutil.copytree(folder, to) / "model.safetensors")
    return to


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("qwen"), "Qwen2", **WINDOWED)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("names", "scales"),
    [
        ((), (1, 1)),
        (("k_proj.k_scale", "v_proj.v_scale"), BY_TENSOR),  # ModelOpt's.
        (("k_scale", "v_scale"), BY_HEAD),  # compressed-tensors'.
        (("kv_scale",), BY_TENSOR[:1] * 2),
    ],
)
def test_it_rounds_by_the_checkpoints_scales_which_are_otherwise_unused(qwen, tmp_path, backend, names, scales):
    folder = with_scales(qwen, tmp_path / "scaled", dict(zip(names, scales, strict=False)))
    model, plain = load(folder, **FP8, **backend), load(folder, dtype="float32", **backend)
    assert error_of(model, qwen, scales) < 5e-4 < 0.01 < error_of(model, qwen, layers=())
    assert error_of(plain, qwen, layers=()) < 5e-4
    assert model.info.model.fingerprint != plain.info.model.fingerprint


@pytest.mark.parametrize("backend", BACKENDS)
def test_latents_have_one_scale(tmp_path, backend):
    original = write_checkpoint(tmp_path / "original", "DeepseekV3", **families.DEEPSEEK)
    folder = with_scales(original, tmp_path / "scaled", {"k_scale": torch.tensor(90.0), "v_scale": torch.tensor(1.0)})
    assert error_of(load(folder, **FP8, **backend), original, (90, 90)) < 5e-4


@pytest.mark.parametrize(("skipped", "layers"), [(("0",), (1,)), (("sliding_window",), (0,))])
def test_layers_can_be_left_alone(qwen, skipped, layers):
    assert error_of(load(qwen, kv_cache_dtype_skip_layers=skipped, **FP8), qwen, layers=layers) < 5e-4


def test_the_transformers_implementation_has_it_too(qwen):
    assert error_of(load(qwen, model_impl="transformers", **FP8), qwen) < 5e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_it_holds_twice_the_tokens(qwen, backend):
    settings = {"kv_cache_memory_bytes": 1 << 22, "max_model_len": 256} | backend
    plain, fp8 = (load(qwen, kv_cache_dtype=kind, **settings).summary for kind in ("auto", "fp8"))
    plain, fp8 = (int(summary.rpartition(" ")[2].replace(",", "")) for summary in (plain, fp8))
    assert 2 * plain <= fp8 <= 2 * plain + 16


@pytest.mark.parametrize(
    ("scale", "said"), [([0.0], "not above 0"), ([torch.nan], "finite"), ([1.0] * 3, "wrong shape")]
)
def test_a_scale_that_cannot_be_right_is_refused(qwen, tmp_path, scale, said):
    with pytest.raises(Diagnosis, match=said):
        load(with_scales(qwen, tmp_path / "scaled", {"k_scale": torch.tensor(scale)}), **FP8)
