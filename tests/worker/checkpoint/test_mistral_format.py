"""params.json and consolidated*.safetensors, against transformers."""

import json
import shutil

import pytest
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer

from tests.support.checkpoints import edit_json, load_oracle, worst_error, write_checkpoint
from tests.support.engines import generate, load, random_tokens
from tests.support.mistral_layout import TOKENIZERS, write_mistral
from tests.support.quantized import quantize
from tests.support.ranks import run_group
from tests.support.scenarios import REQUESTS, alone_and_together
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import FolderSource
from tokenyard.worker.checkpoint.formats import read_config

SETTINGS = {"device": "cpu", "dtype": "float32", "max_model_len": 304, "enable_prefix_caching": False}
PROMPT = random_tokens(200)
YARN = {"factor": 4.0, "original_max_position_embeddings": 256}
ROPE = {"rope_type": "yarn", "rope_theta": 500.0, "beta_fast": 8.0, "beta_slow": 2.0, **YARN}
ALTERNATING = {"sliding_window": 37, "num_hidden_layers": 4, "layer_types": ["full_attention", "sliding_attention"] * 2}
# The family, its config, and what params.json says beyond the sizes.
CASES = {
    "window": ("Mistral", {"sliding_window": 37}, {"sliding_window": 37, "rope_theta": None}),
    "no base": (
        "Llama",
        {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}},
        {"rope_theta": None, "head_dim": None},
    ),
    "alternating windows": ("Ministral", ALTERNATING | {"head_dim": 8}, {"sliding_window": [None, 37]}),
    "experts": (
        "Mixtral",
        {"num_local_experts": 5, "num_experts_per_tok": 3},
        {"moe": {"num_experts": 5, "num_experts_per_tok": 3}},
    ),
    "tied": ("Llama", {"tie_word_embeddings": True}, {"tied_embeddings": True, "causal": True, "lora": None}),
    "yarn": ("Llama", {"rope_parameters": ROPE}, {"yarn": YARN | {"beta": 8, "alpha": 2}}),
    "yarn, unscaled": (
        "Llama",
        {"rope_parameters": ROPE | {"attention_factor": 1.0}},
        {"yarn": YARN | {"beta": 8, "alpha": 2, "apply_scale": False}},
    ),
    "q in several chunks": (
        "Llama",
        {"head_dim": 80, "hidden_size": 1200, "num_hidden_layers": 1, "dtype": torch.float32},
        {},
    ),
}


@pytest.fixture(scope="module")
def interleaved(tmp_path_factory):
    """Ernie 4.5 is Llama with Mistral's rotary pairs, so its tensors are only renamed, and it is the oracle."""
    original = write_checkpoint(tmp_path_factory.mktemp("ernie"), "Ernie4_5", head_dim=12, tie_word_embeddings=False)
    return write_mistral(original, tmp_path_factory.mktemp("own"), interleave=False, shards=3), load_oracle(original)


@pytest.fixture
def folder(tiny, tmp_path):
    return write_mistral(tiny, tmp_path / "model")


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"tensor_parallel_size": 3}, {"pipeline_parallel_size": 2}], ids=str)
def test_one_rank_tensor_ranks_and_a_pipeline_match_transformers(interleaved, layout):
    folder, oracle = interleaved
    answers, *_ = (
        run_group(alone_and_together, folder, layout, **SETTINGS)
        if layout
        else alone_and_together(load(folder, **SETTINGS))
    )
    assert max(worst_error(oracle, prompt, each) for (prompt, _), each in zip(REQUESTS, answers, strict=True)) < 0.002


@pytest.mark.parametrize("case", CASES)
def test_each_key_of_params_json_has_its_meaning(tmp_path, case):
    family, config, params = CASES[case]
    original = write_checkpoint(tmp_path / "original", family, **config)
    model = load(write_mistral(original, tmp_path / "own", **params), **SETTINGS)
    assert worst_error(load_oracle(original), PROMPT, generate(model, PROMPT)) < 0.002


@pytest.mark.slow
def test_smollm2_in_mistrals_layout_gives_the_same_bits_and_a_sensible_answer(smol, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer = generate(load(write_mistral(smol, tmp_path), max_model_len=128), prompt, 12)
    shutil.rmtree(tmp_path)
    assert "Paris" in tokenizer.decode(answer.tokens)
    assert answer == generate(load(smol, max_model_len=128), prompt, 12)


@pytest.mark.slow
def test_a_model_whose_tower_merges_patches_serves_its_text(processes, tmp_path):
    original = write_checkpoint(tmp_path / "original", "Mistral", vocab_size=32768, sliding_window=None)
    vision = dict.fromkeys(["vision_encoder.ln_pre.weight", "patch_merger.merging_layer.weight"])
    folder = write_mistral(
        original,
        tmp_path / "pixtral",
        shards=2,
        more_tensors={name: torch.ones(4) for name in vision},
        vision_encoder={"hidden_size": 4, "spatial_merge_size": 2},
    )
    path = shutil.copy(TOKENIZERS / "mistral_instruct_tokenizer_241114.model.v7m1", folder / "tokenizer.model.v7m1")
    typed = "--config-format mistral --load-format mistral --tokenizer_mode mistral --limit_mm_per_prompt image=10"
    front = processes.serve(folder, *typed.split(), "--tensor-parallel-size", "2", "--dtype=float32")
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    body = {"messages": messages, "temperature": 0, "max_tokens": 8, "return_token_ids": True}
    _, reply = front.call("/v1/chat/completions", body)

    tokenizer = MistralTokenizer.from_file(path)
    prompt = tokenizer.encode_chat_completion(ChatCompletionRequest(messages=messages)).tokens
    tokens = load_oracle(original).generate(torch.tensor([prompt]), max_new_tokens=8)[0].tolist()
    assert reply["choices"][0]["token_ids"] == tokens[len(prompt) :]
    assert tokenizer.decode(tokens) == tokenizer.decode(prompt) + reply["choices"][0]["message"]["content"]
    assert "vision encoder is not loaded" in front.process.output


@pytest.mark.parametrize(
    ("settings", "is_mistrals", "length"),
    [
        ({}, False, 1024),
        ({"load_format": "runai_streamer"}, False, 1024),
        ({"load_format": "mistral"}, True, 512),
        ({"config_format": "mistral"}, True, 512),
        ({"config_format": "hf", "load_format": "mistral"}, True, 1024),
        ({"config_format": "mistral", "load_format": "safetensors"}, False, 512),
    ],
)
def test_of_two_formats_in_a_folder_one_is_read(tiny, tmp_path, settings, is_mistrals, length):
    other = write_checkpoint(tmp_path / "other", "Llama", seed=1)
    both = write_mistral(other, shutil.copytree(tiny, tmp_path / "both"), max_seq_len=512)
    model = load(both, **settings)
    assert generate(model, PROMPT) == generate(load(other if is_mistrals else tiny), PROMPT)
    assert model.info.model.max_model_len == length


@pytest.mark.parametrize(
    ("params", "said"),
    [
        ({"dim": None}, "`dim` in params.json"),
        ({"n_kv_heads": 4}, "`n_kv_heads` in params.json"),
        ({"head_dim": 5}, "`head_dim` in params.json"),
        ({"sliding_window": [4, 8]}, "only one size"),
        ({"sliding_window": [4, None, None]}, "repeat evenly"),
        ({"quantization": {"qformat_weight": "int3"}}, "`quantization.qformat_weight` in params.json"),
        ({"llama_4_scaling": {"beta": 0.1}}, "`llama_4_scaling.original_max_position_embeddings` in params.json"),
        ({"causal": False}, "`causal` in params.json"),
        ({"model_type": "mamba"}, "it is 'mamba'"),
        ({"moe": {"num_experts": 2, "num_shared_experts": 1}}, "`moe.num_shared_experts` in params.json"),
        ({"n_layers": 1}, "also holds the tensor 'model.layers.1"),
        ({"hidden_dim": 78}, "consolidated.safetensors holds [77, 60]"),
    ],
)
def test_a_params_json_that_cannot_be_honoured_is_refused(folder, params, said):
    edit_json(folder / "params.json", **params)
    with pytest.raises(Diagnosis) as caught:
        load(folder)
    assert said in str(caught.value)


def test_a_format_that_is_asked_for_must_be_there(tiny, folder):
    for model, settings, said in [
        (tiny, {"config_format": "mistral"}, "there is no params.json"),
        (tiny, {"load_format": "mistral"}, "there is no consolidated.safetensors"),
        (folder, {"config_format": "hf"}, "there is no config.json"),
        (folder, {"load_format": "safetensors"}, "there is no model.safetensors"),
    ]:
        with pytest.raises(Diagnosis) as caught:
            load(model, **settings)
        assert said in str(caught.value) and "leave out --" in str(caught.value)


@pytest.mark.parametrize("name", ["layers.0.attention.wq.qshift", "model.norm.weight"])
def test_a_tensor_with_no_rule_is_refused(tiny, tmp_path, name):
    with pytest.raises(Diagnosis, match=name):
        load(write_mistral(tiny, tmp_path, more_tensors={name: torch.ones(60)}))


@pytest.mark.parametrize(("filename", "method"), [("quantize_config.json", "gptq"), ("quant_config.json", "awq")])
def test_a_quantizers_own_file_stands_in_for_quantization_config(tmp_path, filename, method):
    def read(config, own):
        (tmp_path / "config.json").write_text(json.dumps(config))
        (tmp_path / filename).write_text(json.dumps(own))
        return read_config(FolderSource("model", tmp_path), WorkerSettings()).config.values["quantization_config"]

    assert read({}, {"bits": 4}) == {"bits": 4, "quant_method": method}
    assert read({}, {"quant_method": "other"}) == {"quant_method": "other"}
    assert read({"quantization_config": {"bits": 8}}, {"bits": 4}) == {"bits": 8}


@pytest.mark.parametrize("strategy", ["tensor", "channel"])
def test_fp8_weights_and_their_scales_under_mistrals_names(tmp_path, strategy):
    original = write_checkpoint(tmp_path / "original", "Mistral", sliding_window=None)
    quantized, twin = quantize(original, tmp_path, "fp8", strategy=strategy)
    folder = write_mistral(quantized, tmp_path / "mistral", quantization={"qformat_weight": "fp8_e4m3"})
    assert worst_error(load_oracle(twin), PROMPT, generate(load(folder, dtype="float32"), PROMPT)) < 1e-3
