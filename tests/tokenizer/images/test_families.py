"""Pixels and token ids, against each publisher's processor."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers import image as mistral_image
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from transformers.models.pixtral.image_processing_pil_pixtral import PixtralImageProcessorPil

from tests.support.checkpoints import edit_json
from tests.support.image_models import (
    FIRST_ADDED,
    PIXTRALS_TOKENIZER,
    load_smolvlm_processor,
    write_idefics3,
    write_llava_pixtral,
    write_minicpmv,
)
from tests.support.image_prompts import open_tokenizer
from tests.support.mistral_layout import TOKENIZERS
from tests.support.pictures import noise, normalized, openai_turn, turn
from tokenyard.common.errors import Diagnosis

SIZES = [(1, 1), (32, 32), (96, 96), (97, 31), (64, 200), (200, 133), (150, 3), (35, 36)]


@pytest.fixture(scope="module")
def idefics3(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def minicpmv(tmp_path_factory):
    folder = write_minicpmv(tmp_path_factory.mktemp("minicpmv"))
    return open_tokenizer(folder), transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def positions(encoded):
    runs = [run for place in encoded.image_places for run in zip(place.starts, place.counts, strict=True)]
    return [position for start, count in runs for position in range(start, start + count)]


def where(ids, token):
    return [position for position, each in enumerate(ids) if each == token]


@pytest.mark.parametrize(
    "kwargs", [{}, {"do_image_splitting": False}, {"size": {"longest_edge": 50}, "resample": 2}], ids=str
)
def test_idefics3_matches_transformers(idefics3, kwargs):
    theirs = load_smolvlm_processor(idefics3, tokens=4, **kwargs)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What?"}]}]
    text, encode = theirs.apply_chat_template(chat, add_generation_prompt=True), open_tokenizer(idefics3, kwargs)
    for size in SIZES:
        expected = theirs(text=text, images=[picture := noise(*size)], add_special_tokens=False)
        encoded = encode(turn(picture, "What?"))
        assert list(encoded.token_ids) == expected["input_ids"][0]
        assert positions(encoded) == where(encoded.token_ids, FIRST_ADDED)
        np.testing.assert_allclose(list(normalized(encoded.images[0])), expected["pixel_values"][0], atol=1e-5)


def test_pixtral_matches_transformers(tmp_path):
    folder = write_llava_pixtral(tmp_path)
    theirs, encode = PixtralImageProcessorPil.from_pretrained(folder), open_tokenizer(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    for size in SIZES:
        encoded, pixels = encode(turn("a", picture := noise(*size))), theirs([picture])["pixel_values"]
        np.testing.assert_allclose(list(normalized(encoded.images[0])), pixels, atol=1e-5)
        rows = ["[IMG]" * (pixels[0].shape[2] // 16)] * (pixels[0].shape[1] // 16)  # Its processor needs torchvision.
        assert tokenizer.decode(list(encoded.token_ids)) == f"<s>user:a{'[IMG_BREAK]'.join(rows)}[IMG_END];assistant:"
        assert positions(encoded) == where(encoded.token_ids, FIRST_ADDED)


def mistral_folder(folder, tokenizer=PIXTRALS_TOKENIZER, name="tokenizer.model.v7m1", patch=16):
    (folder / "params.json").write_text(json.dumps({"vision_encoder": {"image_size": 1024, "patch_size": patch}}))
    return shutil.copy(tokenizer, folder / name)


def test_pixtral_matches_mistral_common(tmp_path, monkeypatch):
    def transform(picture, size):
        """mistral-common's own needs OpenCV, whose cubic filter torch has too."""
        values = torch.from_numpy(np.float32(picture)).permute(2, 0, 1)[None]
        values = torch.nn.functional.interpolate(values, size[::-1], mode="bicubic")[0].permute(1, 2, 0)
        return mistral_image.normalize(values.numpy(), mistral_image.DATASET_MEAN, mistral_image.DATASET_STD)

    monkeypatch.setattr(mistral_image, "transform_image", transform)
    theirs, encode = MistralTokenizer.from_file(mistral_folder(tmp_path)), open_tokenizer(tmp_path)
    chats = [("It goes first. [IMG]", noise(*size)) for size in [*SIZES, (1500, 47), (25, 1550)]]
    for parts in [*chats, ("One", noise(20, 40), "and", "two", noise(50, 10), "stay.")]:
        expected = theirs.encode_chat_completion(ChatCompletionRequest(messages=[openai_turn(*parts)]))
        encoded = encode(turn(*parts))
        assert list(encoded.token_ids) == expected.tokens and positions(encoded) == where(expected.tokens, 10)
        for image, pixels in zip(encoded.images, expected.images, strict=True):
            np.testing.assert_allclose(next(normalized(image)), pixels, atol=1e-3)


@pytest.mark.parametrize(
    ("size", "columns", "rows", "patches"),
    [
        ((448, 448), 0, 0, [(32, 32)]),
        ((640, 480), 2, 1, [(28, 37), (39, 26)]),
        ((800, 500), 2, 1, [(25, 40), (36, 29)]),
        ((1920, 1080), 4, 2, [(24, 43), (34, 30)]),
        ((1344, 1344), 3, 3, [(32, 32), (32, 32)]),
        ((300, 2000), 1, 4, [(83, 12), (41, 25)]),
    ],
)
def test_minicpmv_has_its_publishers_grids(minicpmv, size, columns, rows, patches):
    encode, tokenizer = minicpmv
    encoded = encode(turn(noise(5, 5), noise(4, 4).resize(size), "What?"))
    grid = "\n".join(["<slice>U</slice>" * columns] * rows)
    images = f"<image_id>0</image_id><image>U</image>\n<image_id>1</image_id><image>U</image>{grid}"
    assert tokenizer.decode(list(encoded.token_ids)).replace("<unk>" * 64, "U") == f"<s>user:{images}\nWhat?;assistant:"
    shapes = [(each.height / 14, each.width / 14) for each in encoded.images[1].slices]
    assert shapes == patches[:1] + patches[1:] * columns * rows
    assert positions(encoded) == where(encoded.token_ids, FIRST_ADDED)


def test_minicpmvs_slices_go_row_by_row(minicpmv):
    corners = noise(2, 2)
    (image,) = minicpmv[0](turn(corners.resize((800, 800), resample=0))).images
    assert [each.pixels[len(each.pixels) // 6 * 3 + 672 :][:3] for each in image.slices[1:]] == [
        corners.tobytes()[at : at + 3] for at in range(0, 12, 3)
    ]


@pytest.mark.parametrize(
    ("kwargs", "words"),
    [
        ({"max_slice_nums": 1}, "(?s)no setting 'max_slice_nums'.*do_image_splitting"),
        ({"size": 512}, '`size`: it is 512, and must be {"longest_edge": N}'),
        ({"size": {"longest_edge": 5000}}, "from 2 to 4096"),
        ({"max_image_size": {"longest_edge": 24}}, "a multiple of 16"),
        ({"do_image_splitting": "no"}, "true or false"),
        ({"image_std": [1, 1, 0]}, "three numbers from 0.001"),
    ],
)
def test_a_bad_processor_setting_stops_the_start(idefics3, kwargs, words):
    with pytest.raises(Diagnosis, match=words) as raised:
        open_tokenizer(idefics3, kwargs)
    assert raised.value.message.error == "cannot use --mm-processor-kwargs"


def test_a_text_model_has_no_processor_settings(tiny):
    with pytest.raises(Diagnosis, match="takes no images"):
        open_tokenizer(tiny, {"size": 1})


def test_a_processor_that_we_would_not_match_stops_the_start(idefics3, tmp_path):
    folder = shutil.copytree(idefics3, tmp_path / "model")
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"do_normalize": False}}))
    with pytest.raises(Diagnosis, match="`do_normalize` of the image processor"):
        open_tokenizer(folder)


def test_a_tokenizer_that_cannot_write_images_stops_the_start(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_json(folder / "config.json", architectures=["Idefics3ForConditionalGeneration"], scale_factor=1)
    with pytest.raises(Diagnosis, match="no token <image>"):
        open_tokenizer(folder)
    mistral_folder(tmp_path, TOKENIZERS / "mistral_instruct_tokenizer_241114.model.v7", "tokenizer.model.v7")
    with pytest.raises(Diagnosis, match="it takes no images"):
        open_tokenizer(tmp_path)
    mistral_folder(tmp_path, patch=14)
    with pytest.raises(Diagnosis, match="patches are 14 wide"):
        open_tokenizer(tmp_path)
