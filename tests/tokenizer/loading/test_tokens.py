"""A text gets the tokens that the model's own files give, by the tokenizers library and mistral-common."""

import json
import shutil

import pytest
import tokenizers
import transformers
from hypothesis import example, given
from hypothesis import strategies as st
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers.integrations.mistral.tokenizer import MistralConverter

from tests.support.checkpoints import edit_json
from tests.support.engines import SILENT
from tests.support.mistral_layout import TOKENIZERS
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.protocol.inference_pb2 import TokenizeRequest
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.loading.fingerprint import fingerprint
from tokenyard.tokenizer.prompts.encoder import PromptEncoder

PIECES = ["\n", "\r\n", "  ", "\t", "12345", "1.", "def f(x):", "'s", "'The'", "CamelCase", "e\u0301", "木", "🙂", "//"]
TEXTS = st.lists(st.sampled_from(PIECES) | st.text(st.characters(codec="utf-8"), max_size=4), max_size=12).map("".join)
# Each names a class of transformers' that has rules of its own.
CLAIMS = {
    "llama": "GPT2Tokenizer",
    "minimax": None,
    "qwen2": "Qwen2Tokenizer",
    "mistral": "LlamaTokenizerFast",
    "gemma": "GemmaTokenizer",
}


def encoder_of(folder, reporter=SILENT):
    encoder = PromptEncoder(load_tokenizer(str(folder), reporter), 1000)
    return lambda text: encoder.encode(TokenizeRequest(prompt=text))


@pytest.fixture(scope="module", params=CLAIMS)
def claimed(request, smol, tmp_path_factory):
    folder = tmp_path_factory.mktemp("claimed")
    shutil.copytree(smol, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
    edit_json(folder / "config.json", model_type=request.param)
    edit_json(folder / "tokenizer_config.json", tokenizer_class=CLAIMS[request.param])
    return encoder_of(folder), tokenizers.Tokenizer.from_file(str(smol / "tokenizer.json"))


@given(text=TEXTS)
@example(text="Steps:\n\n1. Mix")
def test_tokenizer_json_is_the_truth_whatever_class_is_named(claimed, text):
    ours, theirs = claimed
    assert ours(text) == theirs.encode(text).ids


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """The start of Mistral's vocabulary, as they published it: beside a tokenizer.json with another model's pattern."""
    folder = tmp_path_factory.mktemp("tekken")
    tekken = json.loads((TOKENIZERS / "tekken_240911.json").read_text())
    tekken["vocab"] = tekken["vocab"][:9000]
    tekken["config"] |= {"default_vocab_size": 10000, "num_vocab_tokens": 9000}
    (folder / "tekken.json").write_text(json.dumps(tekken))
    rules = json.loads(MistralConverter(str(folder / "tekken.json")).converted().to_str())
    wrong = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    rules["pre_tokenizer"]["pretokenizers"][0]["pattern"]["Regex"] = wrong
    (folder / "tokenizer.json").write_text(json.dumps(rules | {"post_processor": None}))
    return encoder_of(folder), Tekkenizer.from_file(folder / "tekken.json"), folder


@given(text=TEXTS)
def test_mistrals_own_pattern_wins_where_tekken_json_is_there(converted, text):
    ours, theirs, _ = converted
    assert ours(text) == theirs.encode(text, bos=False, eos=False)


def test_without_a_readable_tekken_json_the_file_stands_and_a_warning_says_why(converted, tmp_path):
    ours, _, folder = converted
    shutil.copy(folder / "tokenizer.json", tmp_path)
    (tmp_path / "tekken.json").write_text("version https://git-lfs.github.com/spec/v1")
    reports, text = [], "'The' end;\n// CamelCase"
    expected = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json")).encode(text).ids
    assert encoder_of(tmp_path, Reporter(reports.append))(text) == expected != ours(text)
    assert "cannot read tekken.json" in reports[0].notice


def test_special_tokens_come_from_the_settings_or_else_from_the_family(smol, tmp_path):
    shutil.copy(smol / "tokenizer.json", tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    assert load_tokenizer(str(tmp_path), SILENT).eos_token == "<|endoftext|>"
    added = {"49152": {"content": "<|end|>", "special": True}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>", "added_tokens_decoder": added}))
    assert encoder_of(tmp_path)("<|end|>") == [load_tokenizer(str(tmp_path), SILENT).eos_token_id] == [49152]


OLD_FILES = {
    "special_tokens_map.json": {"eos_token": {"content": "<e>", "rstrip": True}, "additional_special_tokens": ["<z>"]},
    "added_tokens.json": {"<e>": 1000, "<plain>": 1001},
}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"pad_token": {"__type": "AddedToken", "content": "<p>", "lstrip": True}, "add_eos_token": True}, {}),
        ({"extra_special_tokens": {"boi": "<b>"}, "additional_special_tokens": ["<q>"], "image_token": "<i>"}, {}),
        ({"extra_special_tokens": ["<r>"], "additional_special_tokens": ["<q>"], "unk_token": None}, {}),
        ({"eos_token": "<old>"}, OLD_FILES),
        ({"added_tokens_decoder": {"1000": {"content": "<n>", "special": False}}}, OLD_FILES),
        ({"chat_template": [{"name": "default", "template": "a"}, {"name": "tool_use", "template": "b"}]}, {}),
        ({"chat_template": "a"}, {"chat_template.jinja": "b", "additional_chat_templates/tool_use.jinja": "c"}),
    ],
)
def test_the_files_beside_tokenizer_json_mean_what_they_do_to_transformers(tiny, tmp_path, config, files):
    shutil.copy(tiny / "tokenizer.json", tmp_path)
    (tmp_path / "additional_chat_templates").mkdir()
    for name, content in (files | {"tokenizer_config.json": config}).items():
        (tmp_path / name).write_text(json.dumps(content))
    theirs = transformers.TokenizersBackend.from_pretrained(tmp_path)
    assert fingerprint(load_tokenizer(str(tmp_path), SILENT)) == fingerprint(theirs)


@pytest.mark.parametrize("bad", [{"hidden_size": "big"}, {"rope_scaling": {"type": "odd"}}, {"model_type": ["llama"]}])
@pytest.mark.parametrize("vocabulary", ["tokenizer.json", "tokenizer.model"])
def test_a_bad_value_in_config_json_is_not_the_tokenizers_fault(tiny, tmp_path, bad, vocabulary):
    shutil.copy(tiny / "config.json", tmp_path)
    shutil.copy(tiny / vocabulary if "json" in vocabulary else TOKENIZERS / "tokenizer.model.v1", tmp_path / vocabulary)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    expected = encoder_of(tmp_path)("Hello")
    edit_json(tmp_path / "config.json", **bad)
    assert encoder_of(tmp_path)("Hello") == expected
