"""Where images stand in a prompt, whatever text is around them, and which prompts are refused."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.image_models import FIRST_ADDED, write_idefics3
from tests.support.image_prompts import open_tokenizer
from tests.support.pictures import noise, saved, turn
from tokenyard.common.errors import RequestError
from tokenyard.protocol.common_pb2 import Message
from tokenyard.protocol.image_pb2 import Image, Slice
from tokenyard.tokenizer.images import decoding, prompt
from tokenyard.tokenizer.images.cache import ImageCache

FIRST, SECOND = saved(noise(8, 8)), saved(noise(8, 8, seed=1))
ONE_SLICE = {"do_image_splitting": False}
OVERVIEW = FIRST_ADDED + 3  # <global-img>, which comes just before an image's 4 placeholders.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def encode(folder):
    return open_tokenizer(folder, ONE_SLICE)


def refusal(encode, *messages, **request):
    with pytest.raises(RequestError) as raised:
        encode(*messages, **request)
    return str(raised.value)


@settings(max_examples=60)
@given(
    st.lists(st.sampled_from([FIRST, SECOND, "<image>", "<ima", "ge>", "<fake_token_around_image>", "a"]), min_size=1)
)
def test_typed_placeholders_neither_move_nor_make_a_place(encode, parts):
    encoded = encode(Message(role="system", content="<image>"), turn(*parts))
    starts = [position + 1 for position, token in enumerate(encoded.token_ids) if token == OVERVIEW]
    assert [(list(each.starts), list(each.counts)) for each in encoded.image_places] == [([at], [4]) for at in starts]
    files = [part for part in parts if isinstance(part, bytes)]
    assert [place.hash for place in encoded.image_places] == [encode(turn(file)).images[0].hash for file in files]
    assert len({image.hash for image in encoded.images}) == len(encoded.images) == len(set(files))


def test_a_template_that_takes_only_parts_gets_plain_text_as_a_part(encode):
    assert encode(Message(role="user", content="Hello")).token_ids == encode(turn("Hel", "lo")).token_ids
    assert len(encode(turn("Hello")).token_ids) == len("suser:Hello;assistant:")


def test_tools_are_described_beside_an_image(encode):
    calls = Message(role="assistant", tool_calls=[{"id": "a", "name": "look", "arguments": "{}"}])
    messages = [Message(role="system", content="Hi"), turn(FIRST), calls, Message(role="tool", tool_call_id="a")]
    for chat in (messages, messages[1:]):
        plain, encoded = encode(*chat), encode(*chat, chat={"tools": [{"name": "look"}], "tool_choice": "required"})
        assert len(encoded.token_ids) > len(plain.token_ids) + 50
        assert encoded.token_ids[encoded.image_places[0].starts[0] - 1] == OVERVIEW


def test_results_that_are_put_in_order_keep_their_own_images(encode):
    calls = Message(role="assistant", tool_calls=[{"id": name, "name": "look", "arguments": "{}"} for name in "ab"])
    a, b = (
        Message(role="tool", tool_call_id=name, parts=turn(name, file).parts)
        for name, file in zip("ab", (FIRST, SECOND), strict=True)
    )
    assert encode(turn("Hi"), calls, b, a) == encode(turn("Hi"), calls, a, b)


@pytest.mark.parametrize(
    "content", ["{{ m.content }}", "{% for part in m.content %}{{ part.text or image_token }}{% endfor %}"]
)
def test_another_template_places_images_too(folder, content):
    template = "{% for m in messages %}" + content + "{% endfor %}"
    encoded = open_tokenizer(folder, ONE_SLICE, chat_template=template)(turn(FIRST, "<image>"))
    assert list(encoded.image_places[0].starts) == [2] and list(encoded.token_ids).count(FIRST_ADDED) == 5


def test_an_image_that_the_template_drops_is_refused(folder):
    encode = open_tokenizer(folder, chat_template="{{ messages[-1].content }}")
    assert "leave this message" in refusal(encode, turn(FIRST), turn("Yes", role="assistant"), turn("<image>"))


def test_a_hash_names_the_pixels_and_how_they_are_normalized(folder, encode):
    name = encode(turn(FIRST)).images[0].hash
    assert len(name) == 16 and name == encode(turn(saved(noise(8, 8), "WEBP", lossless=True))).images[0].hash
    assert name != open_tokenizer(folder, ONE_SLICE | {"image_mean": [0, 0, 0]})(turn(FIRST)).images[0].hash


def test_truncation_drops_whole_images_and_cuts_none(encode):
    whole = encode(message := turn(FIRST, SECOND))
    length, (second,) = len(whole.token_ids), whole.image_places[1].starts
    cut = encode(message, truncate_to=length - second)
    assert list(cut.images) == [whole.images[1]] and [list(place.starts) for place in cut.image_places] == [[0]]
    assert "image 2 cannot be used: truncate_prompt_tokens" in refusal(encode, message, truncate_to=length - second - 1)


def test_a_refusal_says_which_image_and_why(encode):
    for file, why in ((b"<svg/>", "it is not a PNG"), (saved(noise(64, 64))[:5000], "it is a damaged PNG file")):
        said = refusal(encode, turn(FIRST), turn("Well?", role="assistant"), turn("And", file))
        assert said.startswith(f"messages[2].content[1]: image 2 cannot be used: {why}")


def test_the_number_of_images_is_limited(folder, encode):
    assert len(encode(turn(*[FIRST] * 32)).image_places) == 32
    assert "image 33 cannot be used: a prompt may have at most 32" in refusal(encode, turn(*[FIRST] * 33))
    assert "at most 1 (--limit" in refusal(
        open_tokenizer(folder, limit_mm_per_prompt="video=0,image=1"), turn(FIRST, FIRST)
    )


def test_a_prompts_pixels_and_bytes_are_limited(encode, monkeypatch):
    monkeypatch.setattr(prompt, "MOST_PROMPT_PIXELS", 2 * 64)
    monkeypatch.setattr(prompt, "MOST_PROMPT_BYTES", 4000)
    assert len(encode(turn(FIRST, FIRST)).image_places) == 2
    assert "image 3 cannot be used: a prompt's images may have 128 pixels" in refusal(encode, turn(*[FIRST] * 3))
    assert "image 2 cannot be used: once resized" in refusal(encode, turn(FIRST, SECOND))


def test_a_text_model_refuses_an_image(tiny):
    assert refusal(open_tokenizer(tiny), turn(FIRST)).endswith("this model takes only text")


def test_an_image_is_decoded_once_and_only_if_its_prompt_fits(encode, monkeypatch):
    decoded, decode = [], decoding.decode
    monkeypatch.setattr(decoding, "decode", lambda file: decoded.append(file) or decode(file))
    file = saved(noise(9, 9))
    assert "20 tokens" in refusal(encode, turn(file), max_tokens=20) and not decoded
    assert encode(turn(file, "One")).images == encode(turn(file, "Two")).images and decoded == [file]


def test_the_cache_forgets_the_least_recently_used():
    prepared = []
    cache = ImageCache(lambda file: prepared.append(file) or Image(slices=[Slice(pixels=bytes(50_000))]), 120_000)
    for file in b"a b a c a b".split():
        cache.get(file)
    assert prepared == b"a b c b".split()


def test_a_text_model_imports_no_image_library():
    code = "import sys, tokenyard.tokenizer.images; sys.exit('PIL' in sys.modules or 'numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
