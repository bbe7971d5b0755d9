"""What would run wrongly is refused, and where it can be, from config.json alone."""

import dataclasses
import json

import pytest
import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import RAGGED, edit_json, write_checkpoint
from tests.support.engines import SILENT
from tests.worker.models.transformers.remote_model import AUTO_MAP
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.parallel import ParallelSettings
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_source
from tokenyard.worker.startup.description import describe

CHUNKS = {"attention_chunk_size": 64, "attn_temperature_tuning": False, "num_local_experts": 2, "head_dim": 16}
CONFIGS = {
    "Gemma2ForCausalLM": ({}, "soft-caps its scores"),
    "GptOssForCausalLM": ({"num_local_experts": 4}, "has sinks"),
    "Lfm2ForCausalLM": ({"layer_types": ["conv", "full_attention"]}, "layers of the type conv"),
    "FalconForCausalLM": ({"alibi": True}, "ALiBi"),
    "BloomForCausalLM": ({}, "does not call attention through"),
    "T5ForConditionalGeneration": ({"is_encoder_decoder": True}, "encoder-decoder"),
    "BertLMHeadModel": ({}, "not causal"),
    "RobertaForCausalLM": ({"is_decoder": True}, "a packed batch changes its answers"),
    "Llama4ForCausalLM": (CHUNKS, "neither causal nor a sliding window"),
    "GemmaForCausalLM": ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "it is quantized"),
    "GPT2LMHeadModel": ({"n_inner": "wide"}, "n_inner"),
    "GemmaForSequenceClassification": ({}, "transformers only generates"),
    "GemmaForTokenClassification": ({}, "not a model that generates text"),
    "NobodysForCausalLM": ({"model_type": "llama"}, "neither Tokenyard nor transformers"),
}


def described(folder, **settings):
    return describe(open_source(str(folder), SILENT), WorkerSettings(**settings))


def refusal(attempt, *arguments, **settings):
    with pytest.raises(Diagnosis) as raised:
        attempt(*arguments, **settings)
    return str(raised.value)


def only_config(folder, architecture, **values):
    (folder / "config.json").write_text(json.dumps(RAGGED | {"architectures": [architecture]} | values))
    return folder


@pytest.mark.parametrize("architecture", CONFIGS)
def test_a_model_is_refused_for_what_it_needs(tmp_path, architecture):
    values, reason = CONFIGS[architecture]
    said = refusal(described, only_config(tmp_path, architecture, **values), model_impl="transformers")
    assert architecture in said and reason in said


def test_chunked_attention_is_served_within_one_chunk(tmp_path):
    assert described(only_config(tmp_path, "Llama4ForCausalLM", **CHUNKS), max_model_len=64).model.layers == 2


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ("ignores position_ids", "a packed batch changes its answers"),
        ("remembers the last token", "a packed batch changes its answers"),
        ("minds the longest sequence", "the longest sequence in the batch"),
        ("makes its own mask", "mask of its own"),
        ("squashes its scores", "more than a softmax"),
    ],
)
def test_a_flaw_that_no_list_names_is_found_by_dry_run(heron, flaw, reason):
    edit_json(heron / "config.json", flaw=flaw)
    assert reason in refusal(described, heron, trust_remote_code=True)


def test_positions_past_a_models_table_are_found_by_dry_run(heron):
    edit_json(heron / "config.json", max_position_embeddings=129)
    assert "fails at position 128" in refusal(described, heron, trust_remote_code=True)


def test_remote_code_runs_only_when_trusted_and_needed(heron, tmp_path, monkeypatch):
    monkeypatch.setenv("HERON_MARK", str(mark := tmp_path / "ran"))
    with (heron / "configuration_heron.py").open("a") as code:
        code.write("# No other test has imported this.\n")
    said = refusal(described, heron)
    assert "--trust-remote-code" in said and "modeling_heron.py" in said
    own = (heron / "config.json").read_text()
    for known in ("LlamaForCausalLM", "GemmaForCausalLM"):
        only_config(heron, known, auto_map=AUTO_MAP, model_type="heron")
        for impl in ("auto", "transformers"):
            assert described(heron, trust_remote_code=True, model_impl=impl).model.name == known
    assert not mark.exists()
    (heron / "config.json").write_text(own)
    assert "its own remote code" in described(heron, trust_remote_code=True).notice and mark.exists()


@pytest.mark.parametrize(
    ("reference", "reason"),
    [
        ("../heron/modeling_heron.HeronForCausalLM", "MODULE.CLASS"),
        ("someone/else--modeling_egret.EgretForCausalLM", "another repository"),
        ("modeling_egret.EgretForCausalLM", "there is no modeling_egret.py"),
        ("modeling_heron.EgretForCausalLM", "AttributeError"),
    ],
)
def test_remote_code_that_cannot_be_loaded_is_named(heron, reference, reason):
    edit_json(heron / "config.json", auto_map={"AutoModelForCausalLM": reference})
    assert reason in refusal(described, heron, trust_remote_code=True)


def test_a_config_cannot_choose_code_to_fetch(tmp_path):
    choices = dict.fromkeys(["attn_implementation", "_attn_implementation_internal"], "not a kernel")
    with_choices = repr(described(only_config(tmp_path, "GemmaForCausalLM", **choices)).model)
    assert with_choices == repr(described(only_config(tmp_path, "GemmaForCausalLM")).model)


def test_the_flag_chooses_the_code_and_the_notice_says_what_is_lacking(tiny, tmp_path):
    assert not described(tiny).notice
    notice = described(tiny, model_impl="transformers").notice
    assert f"transformers {transformers.__version__}" in notice and "not reproducible" in notice and "-tp" in notice
    assert "is not supported" in refusal(described, only_config(tmp_path, "GemmaForCausalLM"), model_impl="tokenyard")


def test_a_variant_that_the_builtin_code_lacks_runs_on_transformers_and_says_why(tmp_path):
    found = described(only_config(tmp_path, "LlamaForCausalLM", hidden_act="gelu"))
    assert not found.model.is_builtin and "`hidden_act`" in found.notice and "not reproducible" in found.notice


def test_a_refusal_points_to_the_code_that_has_the_model(tmp_path):
    for architecture, values, impl, fix in (
        ("LlamaForCausalLM", {"hidden_act": "gelu"}, "tokenyard", "try --model-impl transformers"),
        ("LlamaForCausalLM", {"hidden_act": "gelu", "quantization_config": {"bits": 4}}, "auto", "try --model-impl"),
        ("LlavaForConditionalGeneration", {}, "auto", "try --model-impl transformers, which serves text"),
        ("MiniCPMV", {}, "transformers", "leave out --model-impl"),
        ("GemmaForCausalLM", {}, "tokenyard", "leave out --model-impl"),
    ):
        assert fix in refusal(described, only_config(tmp_path, architecture, **values), model_impl=impl)


def test_ranks_are_refused(tiny):
    model, alone = described(tiny, model_impl="transformers").model, ParallelSettings(data_parallel_size=2)
    model.check_layout(alone, 2)
    assert "lower -dp" in refusal(model.check_layout, alone, 1)
    for flag in ("tensor_parallel_size", "pipeline_parallel_size"):
        assert "leave out -tp" in refusal(model.check_layout, dataclasses.replace(alone, **{flag: 2}), None)


EXPERT = "model.layers.1.block_sparse_moe.experts.2.w1.weight"


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model.norm.weight": None}, "lacks the tensor 'model.norm.weight'"),
        ({"model.spare.weight": torch.ones(3)}, "also holds the tensor 'model.spare.weight'"),
        ({"model.norm.weight": torch.ones(61)}, "model.norm.weight has the wrong shape"),
        ({"model.norm.weight": torch.ones(60, dtype=torch.int32)}, "model.norm.weight has an unsupported type"),
        ({EXPERT: None}, "cannot make model.layers.1.mlp.experts.gate_up_proj"),
    ],
)
def test_the_headers_are_checked_against_the_model(tmp_path, changes, reason):
    file = write_checkpoint(tmp_path, "Mixtral", num_local_experts=3) / "model.safetensors"
    tensors = safetensors.torch.load(file.read_bytes()) | changes
    safetensors.torch.save_file({name: each for name, each in tensors.items() if each is not None}, file)
    assert reason in refusal(lambda: described(tmp_path, model_impl="transformers").load_plan)
