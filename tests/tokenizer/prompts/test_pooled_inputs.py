"""A pooling model's inputs, against transformers' own encoding and truncation."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.engines import SILENT
from tests.support.pooling import write_wordpiece
from tokenyard.protocol.tokenizer_pb2 import EncodeInputsRequest
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.prompts.encoder import PromptEncoder
from tokenyard.tokenizer.prompts.pooled_inputs import InputEncoder

# From Qwen3-Reranker's model card.
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct"
    ' provided. Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
TEXT = st.builds(
    lambda words, times: " ".join(words * times),
    st.lists(st.text("abz.É ", max_size=7), max_size=9),
    st.sampled_from([1, 3, 200]),
)


def encoder_of(folder, template=None):
    tokenizer = load_tokenizer(str(folder), SILENT)
    tokenizer.chat_template = template or tokenizer.chat_template
    encoder = InputEncoder(tokenizer, PromptEncoder(tokenizer, 100))

    def encode(text, query=None, **options):
        given = {"text": text} if isinstance(text, str) else {"messages": text}
        reply = encoder.encode(EncodeInputsRequest(inputs=[given], queries=[query] * (query is not None), **options))
        return reply.inputs[0] if reply.inputs else reply.refusal.reason

    return encode, transformers.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def wordpiece(tmp_path_factory):
    write_wordpiece(folder := tmp_path_factory.mktemp("wordpiece"))
    return encoder_of(folder)


@settings(max_examples=120)
@given(TEXT, st.none() | TEXT.map(lambda text: text[:100]), st.integers(5, 60), st.sampled_from(["left", "right"]))
def test_texts_and_pairs_are_cut_as_transformers_cuts_them(wordpiece, text, query, most, side):
    encode, oracle = wordpiece
    oracle.truncation_side, texts = side, [[text]] if query is None else [[query], [text]]
    expected = oracle(*texts, truncation=True, max_length=most)
    ours = encode(text, query, max_tokens=most, truncates=True, cuts_left=side == "left")
    assert list(ours.token_ids) == expected.input_ids[0]
    assert ours.second_segment == ([*expected.token_type_ids[0], 1].index(1) % len(ours.token_ids))
    uncut = encode(text, query, max_tokens=most)
    assert "maximum context length" in uncut if len(oracle(*texts).input_ids[0]) > most else uncut == ours


def test_qwen3s_reranker_gets_its_prompt_whose_end_outlasts_truncation(smol):
    encode, oracle = encoder_of(smol)
    usual = {"format": {"has_qwen3_prompt": True}, "max_tokens": 128}
    start = f"{PREFIX}<Instruct>: {INSTRUCTION}\n<Query>: Which tree?\n"
    expected = oracle(f"{start}<Document>: An oak.{SUFFIX}").input_ids
    assert list(encode("An oak.", "Which tree?", **usual).token_ids) == expected
    assert list(encode(f"<Document>: An oak.{SUFFIX}", start, **usual).token_ids) == expected
    assert "<Instruct>: Be kind\n" in oracle.decode(list(encode("a", "b", instruction="Be kind", **usual).token_ids))
    assert "maximum context length is 128" in encode("An oak. " * 50, "Which tree?", **usual)
    for document in ("An oak. " * 50, "An oak. " * 5000):
        cut = list(encode(document, "Which tree?", truncates=True, **usual).token_ids)
        assert (
            126 <= len(cut) <= 128
            and oracle.decode(cut).startswith(f"{start}<Document>: An oak.")
            and oracle.decode(cut).endswith(SUFFIX)
        )
    assert list(encode("An oak. " * 5000, "Which tree?", max_tokens_per_doc=3, **usual).token_ids) == expected


def test_a_template_with_roles_for_a_pair_makes_the_prompt_and_any_template_makes_a_chats(smol):
    template = (
        "{% for m in messages %}{{ {'query': 'Q', 'document': 'D'}.get(m.role, '') }}:{{ m.content }};{% endfor %}"
    )
    encode, oracle = encoder_of(smol, template)
    assert (
        list(encode("oak", "tree", instruction="be kind", max_tokens=64).token_ids)
        == oracle(":be kind;Q:tree;D:oak;").input_ids
    )
    turns, (encode, _) = [{"role": "user", "content": "Oak"}], encoder_of(smol)
    assert list(encode(turns, max_tokens=64).token_ids) == oracle.apply_chat_template(turns)["input_ids"]
    assert (
        list(encode("OAK", format={"prompt": "Find ", "lowercases": True}, max_tokens=64).token_ids)
        == oracle("find oak").input_ids
    )
