import json
import shutil

import pytest
import transformers

from tests.support.checkpoints import BOS, edit_json
from tests.support.engines import SILENT
from tokenyard.common.errors import Diagnosis, RequestError
from tokenyard.protocol.inference_pb2 import TokenizeRequest
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.prompts.encoder import PromptEncoder

HELLO = [{"role": "user", "content": "Hello {{ 1 + 1 }}"}]


def encode(folder, max_tokens=0, **request):
    return PromptEncoder(load_tokenizer(str(folder), SILENT), 4).encode(TokenizeRequest(**request), max_tokens)


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def test_a_conversation_gets_the_ids_that_transformers_gives(smol):
    messages = [{"role": "system", "content": "Be brief."}, *HELLO, {"role": "assistant", "content": "Hi"}, *HELLO]
    expected = transformers.AutoTokenizer.from_pretrained(smol).apply_chat_template(
        messages, add_generation_prompt=True
    )
    assert encode(smol, messages=messages) == expected["input_ids"]
    assert (
        encode(smol, messages=[{"role": "developer", "content": "Be brief."}, *messages[1:]]) == expected["input_ids"]
    )


def test_there_is_one_bos_whoever_writes_it(tiny):
    assert encode(tiny, messages=HELLO).count(BOS) == encode(tiny, prompt="Hello").count(BOS) == 1
    assert BOS not in encode(tiny, prompt="Hello", add_special_tokens=False)


def test_a_tokenizer_saved_with_truncation_cuts_no_prompt(folder):
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    edit_json(folder / "tokenizer.json", truncation=truncation)
    assert len(encode(folder, prompt="0123456789")) == 11


def test_a_text_that_cannot_fit_is_refused_untokenized(tiny):
    with pytest.raises(RequestError, match="41 characters cannot fit"):
        encode(tiny, 10, prompt="x" * 41)


def test_a_long_text_that_just_fits_gets_the_ids_of_the_whole(smol):
    tokenizer, request = load_tokenizer(str(smol), SILENT), TokenizeRequest(prompt="international " * 20_000)
    encoder, expected = PromptEncoder(tokenizer, 100), tokenizer.encode(request.prompt)
    assert encoder.encode(request, len(expected)) == expected
    with pytest.raises(RequestError, match=f"this text has {len(expected)}"):
        encoder.encode(request, len(expected) - 1)


def test_a_template_may_refuse_or_be_absent(tiny, folder):
    with pytest.raises(RequestError, match=r"messages: .*not that"):
        encode(tiny, messages=[{"role": "user", "content": "refuse"}])
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        encode(folder, messages=HELLO)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "tokenizer.json", "config.json"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_read_the_same(tiny, folder, name, encoding):
    (folder / name).write_text((tiny / name).read_text() + "\n", encoding, newline="\r\n")
    assert encode(folder, messages=HELLO) == encode(tiny, messages=HELLO)


@pytest.mark.parametrize("name", ["chat_template.jinja", "tokenizer_config.json", "vocab.json"])
def test_an_older_tokenizers_files_saved_on_windows_read_the_same(folder, name):
    (folder / "vocab.json").write_text(
        json.dumps(json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"])
    )
    (folder / "merges.txt").write_text("#version: 0.2\n")
    (folder / "tokenizer.json").unlink()
    edit_json(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    expected = encode(folder, messages=HELLO)
    (folder / name).write_text((folder / name).read_text(), "utf-8-sig", newline="\r\n")
    assert encode(folder, messages=HELLO) == expected


@pytest.mark.parametrize("content", [None, "{"])
def test_a_missing_or_broken_tokenizer_is_diagnosed(folder, content):
    (folder / "tokenizer.json").write_text(content) if content else (folder / "tokenizer.json").unlink()
    with pytest.raises(Diagnosis, match="cannot load the tokenizer"):
        load_tokenizer(str(folder), SILENT)
