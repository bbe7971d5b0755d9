"""Qwen's and Gemma's pixels and token ids, against transformers' processors."""

import functools
import json
import shutil

import numpy as np
import pytest
import transformers

from tests.support.checkpoints import edit_json, write_tokenizer
from tests.support.image_models import FIRST_ADDED, write_llava_pixtral
from tests.support.image_prompts import open_tokenizer
from tests.support.pictures import noise, normalized, turn
from tests.support.templates import published_templates
from tests.support.vision_families import as_patches, image_processor, preprocess, write_vision_family
from tokenyard.common.errors import Diagnosis, RequestError

SIZES = [(1, 1), (32, 32), (20, 28), (97, 31), (64, 200), (200, 133), (450, 3), (2, 300), (35, 36)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return functools.cache(lambda case: write_vision_family(tmp_path_factory.mktemp("model"), case))


def text_of(folder, encoded):
    return transformers.AutoTokenizer.from_pretrained(folder).decode(list(encoded.token_ids))


@pytest.mark.parametrize(
    ("ours", "least", "most"),
    [({}, 600, 4000), ({"min_pixels": 64, "max_pixels": 900}, 64, 900), ({"size": {"longest_edge": 9000}}, 600, 9000)],
    ids=str,
)
def test_qwen_matches_transformers(checkpoint, ours, least, most):
    encode = open_tokenizer(folder := checkpoint("qwen3-vl"), ours)
    for size in SIZES:
        encoded = encode(turn(picture := noise(*size)))
        theirs = preprocess(folder, [picture], size={"shortest_edge": least, "longest_edge": most})
        (_, high, wide), (place,) = theirs["image_grid_thw"][0].tolist(), encoded.image_places
        assert (list(place.counts), place.columns) == ([high * wide // 4], wide // 2)
        expected = theirs["pixel_values"].view(high // 2, wide // 2, 2, 2, 3, 2, 4, 4)[..., 0, :, :].transpose(1, 2)
        np.testing.assert_allclose(as_patches(*normalized(encoded.images[0]), 4).ravel(), expected.ravel(), atol=1e-5)


@pytest.mark.parametrize("budget", [70, 280])
def test_gemma4_matches_transformers(checkpoint, budget):
    encode = open_tokenizer(folder := checkpoint("gemma4"), {"max_soft_tokens": budget})
    for size in SIZES:
        encoded, theirs = encode(turn(picture := noise(*size))), preprocess(folder, [picture], max_soft_tokens=budget)
        tokens, patches = int(theirs["num_soft_tokens_per_image"][0]), as_patches(*normalized(encoded.images[0]), 4)
        assert list(encoded.token_ids).count(FIRST_ADDED) == tokens
        assert patches.shape[1] == 1 + theirs["image_position_ids"][0, :, 0].max()
        expected = theirs["pixel_values"][0, : 4 * tokens].ravel()
        np.testing.assert_allclose(np.moveaxis(patches, 2, 4).ravel(), expected, atol=1e-6)


@pytest.mark.parametrize("pans", [False, True])
def test_gemma3_matches_transformers(checkpoint, pans):
    folder, kwargs = checkpoint("gemma3"), {"do_pan_and_scan": pans, "pan_and_scan_min_crop_size": 30}
    names = {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, extra_special_tokens=names)
    theirs = transformers.Gemma3Processor(image_processor(folder), tokenizer, image_seq_length=49)
    encode, text = open_tokenizer(folder, kwargs), "<s>user:a<start_of_image>b;assistant:"
    for size in SIZES:
        encoded = encode(turn("a", picture := noise(*size), "b"))
        expected = theirs(text=text, images=[picture], add_special_tokens=False, **kwargs)
        assert list(encoded.token_ids) == list(expected["input_ids"][0])
        np.testing.assert_allclose(list(normalized(encoded.images[0])), expected["pixel_values"], atol=1e-5)


@pytest.mark.parametrize(
    ("case", "template", "image"),
    [
        *(
            ("qwen3-vl", name, "<|vision_start|>@<|vision_end|>")
            for name in ("qwen2_5_vl", "qwen3_vl", "qwen3_5_think")
        ),
        ("gemma3", "gemma3", "\n\n<start_of_image>@<end_of_image>\n\n"),
        ("gemma4", "gemma4_v10", "<|image>@<image|>"),
    ],
)
def test_published_templates_place_an_image_between_its_neighbours(checkpoint, case, template, image):
    encoded = open_tokenizer(checkpoint(case), chat_template=published_templates()[template])(
        turn("a", noise(40, 30), "b")
    )
    placeholder = transformers.AutoTokenizer.from_pretrained(checkpoint(case)).decode(FIRST_ADDED)
    assert f"a{image.replace('@', placeholder * encoded.image_places[0].counts[0])}b" in text_of(
        checkpoint(case), encoded
    )


@pytest.mark.parametrize(
    ("case", "kwargs", "words"),
    [
        ("qwen3-vl", {"max_pixels": 1 << 30}, "`max_pixels`"),
        ("qwen3-vl", {"size": {"height": 5}}, "no setting 'height'"),
        ("qwen3-vl", {"size": 5}, "`size`"),
        ("qwen3-vl", {"fps": 2}, "no setting 'fps'"),
        ("gemma3", {"pan_and_scan_min_ratio_to_activate": "wide"}, "`pan_and_scan_min_ratio_to_activate`"),
        ("gemma4", {"max_soft_tokens": 100}, "one of 70, 140"),
    ],
)
def test_a_bad_setting_is_named(checkpoint, case, kwargs, words):
    with pytest.raises(Diagnosis) as raised:
        open_tokenizer(checkpoint(case), kwargs)
    assert words in raised.value.message.because


def test_qwen_refuses_an_image_that_is_too_thin(checkpoint):
    with pytest.raises(RequestError, match=r"image 1 cannot be used: .* at most 200 to 1"):
        open_tokenizer(checkpoint("qwen3-vl"))(turn(noise(402, 2)))


def test_qwen_guesses_no_colours_without_its_processors_file(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3-vl"), tmp_path / "model")
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(RequestError, match="takes only text"):
        open_tokenizer(folder)(turn(noise(8, 8)))
    assert open_tokenizer(folder, {"image_mean": [0.5] * 3})(turn(noise(8, 8))).images


@pytest.mark.parametrize("fault", ["tokenizer", "processor"])
def test_gemma_serves_text_with_its_processors_template_if_it_cannot_take_images(checkpoint, tmp_path, fault):
    folder = shutil.copytree(checkpoint("gemma3"), tmp_path / "model")
    if fault == "tokenizer":
        write_tokenizer(folder)
        (folder / "chat_template.jinja").unlink()
    else:
        edit_json(folder / "preprocessor_config.json", do_center_crop=True)
    encode = open_tokenizer(folder)
    assert text_of(folder, encode(turn("Hi"))) == "<s>user:Hi;assistant:"
    with pytest.raises(RequestError, match="takes only text"):
        encode(turn(noise(8, 8)))


def test_mistral3_with_a_tower_that_we_lack_gets_its_processors_template(tmp_path):
    folder = write_llava_pixtral(tmp_path, family="Mistral3")
    vision = json.loads((folder / "config.json").read_text())["vision_config"]
    edit_json(folder / "config.json", vision_config=vision | {"model_type": "siglip_vision_model"})
    assert text_of(folder, open_tokenizer(folder)(turn("Hi"))) == "<s>user:Hi;assistant:"
