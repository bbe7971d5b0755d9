"""--quantization on a plain checkpoint, against transformers on the weights that it should come to."""

import functools
import math
import tracemalloc

import pytest
import safetensors.torch

from tests.support import families
from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import BACKENDS, SILENT, generate, load, random_tokens
from tests.support.quantized import quantize, twin_of_converted
from tests.support.ranks import run_group
from tests.support.scenarios import REQUESTS, alone_and_together
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.loader import LoaderOptions
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_source
from tokenyard.worker.models.interface import RankAssignment
from tokenyard.worker.startup.description import describe

METHODS = ["fp8", "int8", "int4"]
# Two ranks split its heads in the middle of a group, and three its MLP.
WHOLE = {"hidden_size": 96, "intermediate_size": 160, "num_attention_heads": 6, "head_dim": 16}
MODELS = {
    "tied": ("Qwen2", WHOLE | {"tie_word_embeddings": True}),
    "ragged": ("Llama", {"hidden_size": 156, "intermediate_size": 139, "attention_bias": True, "mlp_bias": True}),
    "fused": ("Phi3", WHOLE | {"pad_token_id": None}),
    "experts": ("Mixtral", WHOLE | {"num_local_experts": 3}),
    "deepseek": families.QUANTIZABLE["deepseek"],
    "lfm2": families.WHOLE_HYBRIDS["lfm2"],
}
PROMPT = random_tokens(45)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return functools.cache(
        lambda name: write_checkpoint(tmp_path_factory.mktemp(name), MODELS[name][0], **MODELS[name][1])
    )


@pytest.fixture(scope="module")
def oracle(plain, tmp_path_factory):
    return functools.cache(
        lambda name, method: load_oracle(twin_of_converted(plain(name), tmp_path_factory.mktemp("twin") / "it", method))
    )


def described(folder, **settings):
    return describe(open_source(str(folder), SILENT), WorkerSettings(**settings))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", MODELS)
def test_logprobs_are_those_of_the_rounded_weights_and_repeat_in_a_batch(plain, oracle, name, method, backend):
    model = load(plain(name), quantization=method, dtype="float32", enable_prefix_caching=False, **backend)
    assert worst_error(oracle(name, method), PROMPT, generate(model, PROMPT)) < 0.003
    assert method in model.summary
    if backend["backend"] == "cpu":
        alone_and_together(model, 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "method", "layout"),
    [
        ("tied", "int4", {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}),
        ("ragged", "int8", {"tensor_parallel_size": 3}),
        ("experts", "fp8", {"tensor_parallel_size": 2}),
    ],
)
def test_every_layout_of_ranks_has_the_same_weights(plain, oracle, name, method, layout):
    settings = {"device": "cpu", "dtype": "float32", "max_model_len": 304, "enable_prefix_caching": False}
    answers = run_group(alone_and_together, plain(name), layout, quantization=method, **settings)[0]
    errors = [
        worst_error(oracle(name, method), prompt, each) for (prompt, _), each in zip(REQUESTS, answers, strict=True)
    ]
    assert max(errors) < 0.005


def test_each_method_has_its_own_fingerprint_however_the_files_are_read(plain):
    def fingerprints(**settings):
        return [load(plain("tied"), quantization=each, **settings).info.model.fingerprint for each in (None, *METHODS)]

    assert len(set(direct := fingerprints())) == 4
    assert fingerprints(model_loader_extra_config=LoaderOptions(memory_limit=0)) == direct


@pytest.mark.parametrize(
    ("method", "backend", "of_layers", "of_vocabulary"),
    [("int4", "auto", 4.5, 8.5), ("int4", "reference", 5, 8.5), ("int8", "auto", 8.5, 8.5), ("fp8", "auto", 8.25, 16)],
)
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_plan_counts_each_weights_bits(tmp_path, method, backend, of_layers, of_vocabulary, load_format):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    folder = write_checkpoint(tmp_path, "Llama", **sizes, vocab_size=320)
    plan = described(folder, quantization=method, backend=backend, load_format=load_format).load_plan
    bits = 2 * 7 * 128 * 128 * of_layers + 2 * 320 * 128 * of_vocabulary + 5 * 128 * 32
    assert plan.footprint(RankAssignment()).weight_bytes == bits / 8


def test_no_matrix_is_held_whole_on_its_way(tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", hidden_size=192, vocab_size=1 << 16, tie_word_embeddings=True)
    load(folder, quantization="int4")  # Imports would count too.
    tracemalloc.start()
    try:
        load(folder, quantization="int4", max_num_seqs=1, model_loader_extra_config=LoaderOptions(concurrency=2))
        assert tracemalloc.get_traced_memory()[1] < 2 * 192 * (1 << 16) / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [math.nan, -math.inf, 1e30])
def test_a_weight_that_cannot_be_quantized_is_named(tmp_path, value, method, backend):
    tensors = safetensors.torch.load_file(write_checkpoint(tmp_path, "Llama") / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][70, 59] = value
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(Diagnosis, match=r"layers\.1\.mlp\.up_proj\.weight is damaged"):
        load(tmp_path, quantization=method, **backend)


def test_vllms_other_names_for_fp8_are_taken_with_a_notice(plain):
    found = described(plain("tied"), quantization="FP8_per_tensor")
    assert found.load_plan.types == "fp8 and bfloat16" and "runs as fp8" in found.notice
    assert not described(plain("tied"), quantization="FP8").notice


def test_what_cannot_be_converted_is_refused(plain, tmp_path):
    with pytest.raises(Diagnosis, match="can only be converted to fp8, int8, int4"):
        described(plain("tied"), quantization="bitsandbytes")
    with pytest.raises(Diagnosis, match="runs on transformers' model code"):
        described(plain("tied"), quantization="int8", model_impl="transformers")
    with pytest.raises(Diagnosis, match="is in gptq already"):
        described(quantize(plain("tied"), tmp_path, "gptq")[0], quantization="fp8")
