"""Mistral's real tokenizers, against mistral-common's own encoding and decoding."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mistral_common.protocol.instruct.request import ChatCompletionRequest

from tests.support.checkpoints import edit_json
from tests.support.engines import SILENT
from tests.support.mistral_layout import TOKENIZERS
from tokenyard.common.errors import Diagnosis, RequestError
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.protocol.inference_pb2 import TokenizeRequest
from tokenyard.protocol.tokenizer_pb2 import OpenAnswer
from tokenyard.tokenizer.detokenizing.answer_text import AnswerText
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.prompts.mistral_encoder import MistralPromptEncoder

FILES = {"tekken.json": "tekken_240911.json", "tokenizer.model.v7m1": "mistral_instruct_tokenizer_241114.model.v7m1"}
CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "What does [INST] mean?"},
    {"role": "assistant", "content": "A turn."},
    {"role": "user", "content": "Merci 🙂"},
]


@pytest.fixture(scope="module", params=FILES)
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistral")
    shutil.copy(TOKENIZERS / FILES[request.param], folder / request.param)
    return load_tokenizer(str(folder), SILENT)


def encode(tokenizer, max_tokens=0, **request):
    return MistralPromptEncoder(tokenizer, tokenizer.longest_token).encode(TokenizeRequest(**request), max_tokens)


def test_a_chat_gets_mistral_commons_ids_and_its_text_cannot_forge_a_turn(tokenizer):
    expected = tokenizer.chat.encode_chat_completion(ChatCompletionRequest(messages=CHAT)).tokens
    assert encode(tokenizer, messages=CHAT) == expected
    assert encode(tokenizer, messages=[CHAT[0] | {"role": "developer"}, *CHAT[1:]]) == expected
    assert expected.count(tokenizer.text.get_special_token("[INST]")) == 2
    assert tokenizer.decode(expected).count("[INST]") == 3
    assert tokenizer.decode(expected, skip_special_tokens=True) == tokenizer.chat.decode(expected)


def test_a_prompt_gets_one_bos_unless_told(tokenizer):
    assert encode(tokenizer, prompt="Hello") == [1, *encode(tokenizer, prompt="Hello", add_special_tokens=False)]
    assert tokenizer.eos_token_id == 2 and tokenizer.decode([2, tokenizer.size]) == "</s>"


@given(st.text(st.characters(codec="utf-8") | st.sampled_from(" \nab🙂")))
def test_streamed_text_is_what_mistral_common_decodes(tokenizer, text):
    tokens = encode(tokenizer, prompt=text)
    answer = AnswerText(tokenizer, OpenAnswer(skip_special_tokens=True))
    streamed = "".join(answer.push([token], n == len(tokens))[0] for n, token in enumerate(tokens, 1))
    assert streamed == tokenizer.decode(tokens, skip_special_tokens=True) == tokenizer.chat.decode(tokens)


def test_what_cannot_be_encoded_fails_only_its_request(tokenizer):
    with pytest.raises(RequestError, match=r"messages: .*last role"):
        encode(tokenizer, messages=CHAT[:3])
    with pytest.raises(RequestError, match="is 12 tokens, and this text has"):
        encode(tokenizer, 12, messages=CHAT)
    with pytest.raises(RequestError, match="cannot fit"):
        encode(tokenizer, 1000, messages=[{"role": "user", "content": "word " * 100_000}])


def test_the_mode_chooses_between_two_tokenizers_in_a_folder(tiny, tmp_path):
    def opened(folder, mode):
        return load_tokenizer(str(folder), SILENT, TokenizerSettings(tokenizer_mode=mode))

    both = shutil.copytree(tiny, tmp_path / "both")
    shutil.copy(TOKENIZERS / "tokenizer.model.v1", both)
    assert len(opened(both, "auto")) == len(opened(both, "hf")) == 258 and opened(both, "mistral").size == 32000
    (both / "tekken.json").write_text("{}")
    edit_json(both / "config.json", model_type="mistral")  # transformers would now prefer tekken.json.
    assert len(opened(both, "auto")) == 258
    (both / "tokenizer.json").unlink()
    for folder, mode, said in [
        (both, "hf", "there is none of tokenizer.json"),
        (both, "auto", "cannot read tekken.json"),
        (tiny, "mistral", "neither tekken.json"),
    ]:
        with pytest.raises(Diagnosis) as caught:
            opened(folder, mode)
        assert said in str(caught.value)
