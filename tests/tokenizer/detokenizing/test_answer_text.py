import cProfile
import itertools
import pstats
import shutil
from importlib import resources

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import SILENT
from tokenyard.protocol.tokenizer_pb2 import OpenAnswer, Parsing
from tokenyard.tokenizer.detokenizing.answer_text import AnswerText
from tokenyard.tokenizer.detokenizing.stop_strings import StopMatcher
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.loading.mistral import MistralTokenizer
from tokenyard.tokenizer.loading.vocabulary import Vocabulary
from tokenyard.tokenizer.parsing.answer_parser import AnswerParser

EMOJI, COLOURS = [10813, 116, 119], [455, 28, 543, 272, 28, 4231]


@pytest.fixture(scope="module")
def byte_level(smol):
    return Vocabulary(load_tokenizer(str(smol), SILENT).backend_tokenizer)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    shutil.copy(resources.files("mistral_common") / "data/tokenizer.model.v1", folder / "tokenizer.model")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    return load_tokenizer(str(folder), SILENT).backend_tokenizer


def stream(vocabulary, tokens, **opened):
    """The text sent after each token."""
    answer = AnswerText(vocabulary, OpenAnswer(**opened))
    return [answer.push([token], index == len(tokens) - 1)[0] for index, token in enumerate(tokens)]


def test_a_character_is_sent_whole_and_nothing_is_held_back_for_ever(byte_level):
    emoji = byte_level.decode(EMOJI)
    assert stream(byte_level, EMOJI) == [" " * (len(emoji) - 1), "", emoji[-1]]
    assert "".join(stream(byte_level, EMOJI[:2])) == byte_level.decode(EMOJI[:2])
    assert stream(byte_level, [24211, 455])[0] == "\ufffd"


def test_an_answer_completes_a_character_that_its_prompt_began(byte_level):
    assert stream(byte_level, EMOJI[2:], prompt_tail=EMOJI[:2]) == [byte_level.decode(EMOJI)[-1]]


@given(st.lists(st.one_of(st.integers(0, 300), st.integers(0, 49151)), min_size=1), st.booleans())
def test_streamed_text_equals_the_ids_decoded_together(byte_level, tokens, skip):
    assert "".join(stream(byte_level, tokens, skip_special_tokens=skip)) == byte_level.decode(tokens, skip)


def test_with_sentencepiece_prompt_plus_answer_equals_the_ids_decoded_together(sentencepiece):
    vocabulary = Vocabulary(sentencepiece)

    @given(st.lists(st.sampled_from(["Oak", " tree", " ", "\n", "é", "🦩", "語", "\ufffd"])), st.booleans())
    def check(words, skip):
        tokens = [1, *sentencepiece.encode("".join(words), add_special_tokens=False).ids]
        for cut in range(1, len(tokens)):
            prompt = vocabulary.decode(tokens[:cut], skip)
            if "\ufffd" not in prompt:
                answer = stream(vocabulary, tokens[cut:], prompt_tail=tokens[:cut], skip_special_tokens=skip)
                assert prompt + "".join(answer) == vocabulary.decode(tokens, skip)

    check()


@pytest.mark.parametrize("kind", ["tokenizers", "mistral-common"])
@pytest.mark.parametrize("stop", [[], [" Oak", "tree!"]])
def test_with_sentencepiece_a_new_turn_starts_with_no_space_wherever_it_is_replayed(sentencepiece, kind, stop):
    file = resources.files("mistral_common") / "data/tokenizer.model.v1"
    vocabulary = Vocabulary(sentencepiece) if kind == "tokenizers" else MistralTokenizer(file)
    words = [sentencepiece.token_to_id(piece) for piece in ("▁Oak", "▁tree", "▁tree")]
    tokens, opened = [1, *words], {"prompt_tail": words, "skip_special_tokens": True}
    assert "".join(stream(vocabulary, tokens, **opened)) == " Oak tree tree"
    for cut, is_parsed in itertools.product(range(len(tokens)), [False, True]):
        sent = AnswerText(vocabulary, OpenAnswer(**opened, stop=stop, starts_text=True)).push(tokens[:cut], False)[0]
        replayed = OpenAnswer(**opened, stop=stop, starts_text=True, replayed_ids=tokens[:cut])
        moved = AnswerText(vocabulary, replayed, AnswerParser(Parsing(), 0) if is_parsed else None)
        assert sent + moved.push(tokens[cut:], True)[0] == "Oak tree tree"


def test_a_space_that_a_byte_level_model_writes_first_is_kept(byte_level):
    assert stream(byte_level, COLOURS[-1:], prompt_tail=COLOURS, starts_text=True) == [" gold"]


@pytest.mark.parametrize(
    ("opened", "expected"),
    [
        ({"stop": ["eal, g"]}, ("red, t", 6)),
        ({"stop": ["eal, g"], "include_stop_str_in_output": True}, ("red, teal, g", 6)),
        ({"stop": ["goldfish"]}, ("red, teal, gold", 0)),
        ({"stop": ["gold", ","]}, ("red", 2)),
        ({"stop_token_ids": [4231]}, ("red, teal,", 0)),
        ({"stop_token_ids": [4231], "include_stop_str_in_output": True}, ("red, teal, gold", 0)),
    ],
)
def test_an_answer_ends_at_its_stop_and_says_which_token_completed_it(byte_level, opened, expected):
    assert AnswerText(byte_level, OpenAnswer(**opened)).push(COLOURS, last=True) == expected
    assert "".join(stream(byte_level, COLOURS, **opened)) == expected[0]


@given(st.lists(st.text("ab", max_size=4)), st.lists(st.text("ab", min_size=1, max_size=6), min_size=1, max_size=3))
def test_stop_strings_are_found_wherever_the_text_is_cut(pieces, stops):
    matcher, sent, seen = StopMatcher(stops, include_stop=False), "", ""
    for piece in pieces:
        text, stopped = matcher.push(piece)
        sent, seen = sent + text, seen + piece
        ends = [end for end in range(len(seen) + 1) if seen[:end].endswith(tuple(stops))]
        assert stopped == bool(ends)
        if stopped:
            assert sent == seen[: ends[0] - max(len(stop) for stop in stops if seen[: ends[0]].endswith(stop))]
            return
        assert any(stop.startswith(seen[len(sent) :]) for stop in stops), "it holds back more than it must"
    assert sent + matcher.flush() == seen


def test_the_calls_that_a_token_costs_do_not_grow_with_the_text_held_back():
    def calls(length):
        matcher = StopMatcher(["a" * length + "b", *(f"ab{i}".ljust(length, "c") for i in range(63))], False)
        matcher.push("a" * length)
        with cProfile.Profile() as profile:
            assert matcher.push("a") == ("a", False)
        return pstats.Stats(profile).total_calls

    assert calls(1023) <= calls(8)


@pytest.mark.slow
@given(st.data(), st.booleans(), st.booleans())
def test_an_answer_goes_on_from_its_replayed_tokens_as_if_it_had_not_moved(byte_level, data, skip, include):
    tokens = data.draw(st.lists(st.sampled_from([1, 2, *EMOJI, *EMOJI, *COLOURS[:2]]), min_size=30, max_size=80))
    text = byte_level.decode(tokens, skip)
    ends = data.draw(st.lists(st.tuples(st.integers(0, len(text)), st.integers(1, 6)), max_size=4))
    opened = {
        "stop": [text[start : start + length] + "never"[: length % 3 + 1] for start, length in ends]
        + [text[-7:] or "x"],
        "prompt_tail": EMOJI[:2],
        "skip_special_tokens": skip,
        "stop_token_ids": [2],
        "include_stop_str_in_output": include,
    }
    for cut in range(len(tokens)):
        moved = AnswerText(byte_level, OpenAnswer(**opened, replayed_ids=tokens[:cut]))
        stayed = AnswerText(byte_level, OpenAnswer(**opened))
        if stayed.push(tokens[:cut], last=False)[1]:
            break
        assert moved.push(tokens[cut:], last=True) == stayed.push(tokens[cut:], last=True)


def test_the_calls_that_a_moved_answer_costs_do_not_grow_with_its_length(byte_level):
    def calls(repeats):
        opened = OpenAnswer(stop=["goldfish"], replayed_ids=COLOURS * repeats)
        with cProfile.Profile() as profile:
            AnswerText(byte_level, opened)
        return pstats.Stats(profile).total_calls

    assert calls(100) >= calls(10_000)
