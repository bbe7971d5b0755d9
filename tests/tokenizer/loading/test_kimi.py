"""A tokenizer in the form in which Kimi's is published: tiktoken.model, and a class that Tokenyard does without."""

import base64
import json
import random

import pytest
import tiktoken

from tests.support.engines import SILENT
from tests.support.mistral_layout import TOKENIZERS
from tests.support.remote_code import remote_code_in
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.common.sources import FolderSource
from tokenyard.protocol.inference_pb2 import TokenizeRequest
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.loading.checks import check_tokenizer
from tokenyard.tokenizer.loading.fingerprint import fingerprint
from tokenyard.tokenizer.loading.kimi import PATTERN
from tokenyard.tokenizer.loading.vocabulary import Vocabulary
from tokenyard.tokenizer.parser_choice import choose_parsers
from tokenyard.tokenizer.prompts.encoder import PromptEncoder

SIZE = 6000
NAMED = {"[BOS]": 0, "[EOS]": 1, "<|im_end|>": 2, "<|tool_call_begin|>": 13}
TEMPLATE = (
    "{% if tools %}{{ tools_ts_str or tools|tojson }}{% endif %}{% for m in messages %}"
    "{% if m.tool_call_id %}## Return of {{ m.tool_call_id }} {% endif %}{{ m.content }}"
    "{% if m.tool_calls %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}<|tool_call_begin|>{{ c.id }}"
    "<|tool_call_argument_begin|>{{ c.function.arguments|tojson }}<|tool_call_end|>{% endfor %}"
    "<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
)
DECLARATIONS = "def encode_tools_to_typescript_style(tools):\n    return f'namespace {[*tools[0]]} {tools}'\n"
TOOLS = [{"name": "get", "parameters": '{"type": "object", "properties": {"b": {}, "a": {}}}'}]


@pytest.fixture(scope="module")
def ranks():
    """The start of a real vocabulary in tiktoken's form, which mistral-common ships."""
    tokens = json.loads((TOKENIZERS / "tekken_240911.json").read_text())["vocab"][:SIZE]
    return {base64.b64decode(each["token_bytes"]): each["rank"] for each in tokens}


@pytest.fixture(scope="module")
def folder(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kimi")
    (folder / "tiktoken.model").write_text(
        "".join(f"{base64.b64encode(raw).decode()} {n}\n" for raw, n in ranks.items())
    )
    config = {
        "added_tokens_decoder": {SIZE + n: {"content": text, "special": n < 3} for text, n in NAMED.items()},
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "tokenizer_class": "TikTokenTokenizer",
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "config.json").write_text(json.dumps({"model_type": "kimi_k2", "vocab_size": SIZE + 256}))
    (folder / "tokenization_kimi.py").write_text("raise SystemExit('This must never run.')")
    (folder / "tool_declaration_ts.py").write_text(DECLARATIONS)
    return folder


@pytest.fixture(scope="module")
def kimi(folder):
    return load_tokenizer(str(folder), SILENT)


def render(tokenizer, messages):
    request = TokenizeRequest(messages=messages, chat={"tools": TOOLS})
    return tokenizer.backend_tokenizer.decode(PromptEncoder(tokenizer, 99).encode(request), False)


def test_texts_get_tiktokens_ids_and_tokens_their_bytes(kimi, ranks):
    special = {text: SIZE + n for text, n in NAMED.items()}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    chance, vocabulary = random.Random(0), Vocabulary(kimi.backend_tokenizer)
    pieces = [*"的是一。ÉéßЖжآ🦩\u0301 \t\r\n'/1", " the", "The", "ING", "'S", "'ll", "2024", "  ", *NAMED]
    for _ in range(300):
        text = "".join(chance.choices(pieces, k=12))
        assert PromptEncoder(kimi, 99).encode(TokenizeRequest(prompt=text)) == theirs.encode(
            text, allowed_special="all"
        )
    assert [vocabulary.token_bytes(token) for token in range(SIZE)] == list(ranks)
    assert (vocabulary.size, kimi.eos_token_id, vocabulary.find("<|tool_call_begin|>")) == (
        SIZE + 256,
        SIZE + 1,
        SIZE + 13,
    )
    assert vocabulary.decode([SIZE + 2, SIZE + 13, SIZE + 200], skip_special_tokens=True) == "<|tool_call_begin|>"


def test_calls_go_back_with_kimis_own_ids_whatever_the_client_sent(kimi):
    asking = {"role": "assistant", "tool_calls": [{"id": "x", "name": "get"}, {"id": "y", "name": "put"}]}
    results = [{"role": "tool", "tool_call_id": each, "content": each.upper()} for each in "yx"]
    text = render(kimi, [{"role": "user", "content": "Go"}, asking, *results, asking, results[0]])
    assert "<|tool_call_begin|>functions.put:1<" in text and "## Return of functions.get:0 X" in text
    assert text.endswith("## Return of functions.put:3 Y<|im_end|>")
    choice = choose_parsers(TokenizerSettings(), PromptEncoder(kimi, 99), Vocabulary(kimi.backend_tokenizer))
    assert choice.default_tool_parser == "kimi_k2"


@pytest.fixture
def modules_cache(tmp_path):
    with remote_code_in(tmp_path):
        yield


def test_tools_are_declared_by_the_models_code_only_if_it_is_trusted(kimi, folder, modules_cache):
    trusted, ask = load_tokenizer(str(folder), SILENT, TokenizerSettings(trust_remote_code=True)), [{"role": "user"}]
    assert render(kimi, ask).startswith('[{"function": {"name": "get", "parameters": {"properties": {"a": {}, "b"')
    assert render(trusted, ask).startswith("namespace ['function', 'type']")
    assert fingerprint(kimi) != fingerprint(trusted)
    for tokenizer, count in ((kimi, 1), (trusted, 0)):
        reports = []
        check_tokenizer(
            str(folder), FolderSource(str(folder), folder), tokenizer, TokenizerSettings(), Reporter(reports.append)
        )
        assert ["--trust-remote-code" in each.notice for each in reports] == [True] * count
