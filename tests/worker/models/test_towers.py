"""Each image model, from a picture to logprobs, against code that we did not write."""

import functools
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import edit_json, worst_error
from tests.support.engines import BACKENDS, NATIVE, generate, load
from tests.support.image_models import (
    MiniCpmv,
    load_image_oracle,
    write_idefics3,
    write_llava_pixtral,
    write_minicpmv,
    write_pixtral,
)
from tests.support.image_prompts import answer, open_tokenizer
from tests.support.pictures import noise, normalized, turn
from tokenyard.common.errors import Diagnosis, RequestError
from tokenyard.protocol.image_pb2 import Image, Slice
from tokenyard.worker.checkpoint.config import Config
from tokenyard.worker.models.builtin import describe_builtin
from tokenyard.worker.models.interface import RankAssignment

TWO_IMAGES = turn("Compare ", noise(90, 50), " with ", noise(33, 70, seed=1), ".")
LIMIT = 3e-4


@pytest.fixture(scope="module")
def idefics3(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    return write_llava_pixtral(tmp_path_factory.mktemp("llava"))


@pytest.fixture(scope="module")
def minicpmv(tmp_path_factory):
    return write_minicpmv(tmp_path_factory.mktemp("minicpmv"))


def pixels_of(encoded):
    return [torch.from_numpy(each) for image in encoded.images for each in normalized(image)]


def error_of(folder, oracle, encoded, **settings):
    ours = answer(load(folder, dtype="float32", **settings), encoded)
    return worst_error(oracle, list(encoded.token_ids), ours)


def pixtral_oracle(folder, encoded):
    pixels = pixels_of(encoded)
    sizes = torch.tensor([each.shape[1:] for each in pixels])
    high, wide = sizes.amax(0).tolist()
    padded = [torch.nn.functional.pad(each, (0, wide - each.shape[2], 0, high - each.shape[1])) for each in pixels]
    return functools.partial(load_image_oracle(folder), pixel_values=torch.stack(padded), image_sizes=sizes)


def edited(folder, to, change):
    shutil.copytree(folder, to)
    safetensors.torch.save_file(change(safetensors.torch.load_file(to / "model.safetensors")), to / "model.safetensors")
    return to


@pytest.mark.parametrize("backend", BACKENDS)
def test_idefics3_matches_transformers(idefics3, backend):
    encoded = open_tokenizer(idefics3)(TWO_IMAGES)
    oracle = functools.partial(load_image_oracle(idefics3), pixel_values=torch.stack(pixels_of(encoded))[None])
    assert error_of(idefics3, oracle, encoded, **backend) < LIMIT


@pytest.mark.parametrize("backend", BACKENDS)
def test_pixtral_matches_transformers(llava, backend):
    encoded = open_tokenizer(llava)(TWO_IMAGES)
    assert error_of(llava, pixtral_oracle(llava, encoded), encoded, **backend) < LIMIT


@pytest.mark.parametrize("backend", BACKENDS)
def test_mistral3_matches_transformers(tmp_path, backend):
    folder = write_llava_pixtral(tmp_path, vision={"patch_size": 4}, family="Mistral3", spatial_merge_size=3)
    encoded = open_tokenizer(folder)(TWO_IMAGES)
    assert error_of(folder, pixtral_oracle(folder, encoded), encoded, **backend) < LIMIT


@pytest.mark.parametrize("family", ["llava", "idefics3", "minicpmv"])
def test_language_model_only_leaves_the_tower_out_and_changes_no_answer(request, family):
    whole, text = (load(request.getfixturevalue(family), language_model_only=only) for only in (False, True))
    assert generate(text, [1, 2, 3]) == generate(whole, [1, 2, 3])
    assert text.summary.split(" of ")[0] != whole.summary.split(" of ")[0]
    with pytest.raises(RequestError, match="at most 0"):
        open_tokenizer(request.getfixturevalue(family), language_model_only=True)(TWO_IMAGES)


@pytest.mark.parametrize("merges", [False, True], ids=["pixtral", "ministral3"])
def test_mistrals_format_matches_transformers(tmp_path, merges):
    folder = write_pixtral(tmp_path / "pixtral", tmp_path / "twin", merges)
    encoded = open_tokenizer(folder)(turn("Compare ", noise(250, 170), " with ", noise(48, 80, seed=1), "."))
    assert [image.slices[0].fine for image in encoded.images] == [True, False]
    assert error_of(folder, pixtral_oracle(tmp_path / "twin", encoded), encoded) < LIMIT


def test_pixtral_takes_transformers_defaults_and_its_newer_names(tmp_path):
    vision = {"hidden_act": "gelu", "num_hidden_layers": 3, "rope_parameters": {"rope_theta": 50.0}}
    original = write_llava_pixtral(tmp_path / "original", vision=vision, vision_feature_layer=-2)
    folder = edited(original, tmp_path / "new", lambda _: load_image_oracle(original).state_dict())
    config = json.loads((folder / "config.json").read_text())
    del config["vision_config"]["hidden_act"], config["vision_config"]["patch_size"]
    left_out = ["vision_feature_layer", "multimodal_projector_bias", "projector_hidden_act"]
    edit_json(folder / "config.json", left_out, vision_config=config["vision_config"])
    encoded = open_tokenizer(folder)(TWO_IMAGES)
    assert error_of(folder, pixtral_oracle(original, encoded), encoded) < LIMIT


@pytest.mark.parametrize("backend", BACKENDS)
def test_minicpmv_matches_its_oracle(minicpmv, backend):
    encoded = open_tokenizer(minicpmv, {"scale_resolution": 210})(turn(noise(330, 200), noise(30, 85), "Which?"))
    assert [len(image.slices) for image in encoded.images] == [3, 1]
    oracle = functools.partial(MiniCpmv(), slices=pixels_of(encoded))
    assert error_of(minicpmv, oracle, encoded, **backend) < LIMIT


def test_minicpmv_drops_its_last_vision_layer_unless_told_not_to(minicpmv, tmp_path):
    folder = shutil.copytree(minicpmv, tmp_path / "model")
    edit_json(folder / "config.json", remove=["drop_vision_last_layer"])
    encoded, oracle = open_tokenizer(folder, {"scale_resolution": 70})(turn(noise(50, 40))), MiniCpmv()
    del oracle.vpm.encoder.layers[-1]
    assert error_of(folder, functools.partial(oracle, slices=pixels_of(encoded)), encoded) < LIMIT


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("Idefics3", {"scale_factor": 1}),
        ("Llava", {"vision_config": {"model_type": "pixtral"}, "vision_feature_select_strategy": "full"}),
    ],
)
def test_an_empty_config_has_transformers_defaults(name, config):
    model = describe_builtin(Config(config | {"architectures": [f"{name}ForConditionalGeneration"]}))
    theirs = getattr(transformers, f"{name}Config")(**config)
    tower, vision, text = model.architecture.tower.sizes, theirs.vision_config, theirs.text_config
    decoder = model.architecture.decoder
    assert (decoder.embedding.hidden_size, decoder.norm.eps, model.layers) == (text.hidden_size, text.rms_norm_eps, 32)
    sizes = vision.hidden_size, vision.intermediate_size, vision.num_attention_heads, vision.patch_size
    assert (tower.width, tower.mlp_size, tower.heads, tower.patch_size) == sizes
    assert tower.side == vision.image_size // vision.patch_size
    assert tower.layers == vision.num_hidden_layers + getattr(theirs, "vision_feature_layer", -1) + 1


@pytest.mark.parametrize("backend", NATIVE)
def test_features_are_the_same_bits_on_any_number_of_threads(minicpmv, backend):
    (image,) = open_tokenizer(minicpmv, {"scale_resolution": 210})(turn(noise(330, 200))).images
    one, three = (load(minicpmv, cpu_threads=threads, **backend).engine.encoder for threads in (1, 3))
    features = one.encode(image)
    assert np.array_equal(features, three.encode(image))
    image.slices.append(image.slices[1])
    del image.slices[0]
    assert np.array_equal(three.encode(image), np.concatenate([features[64:], features[64:128]]))


def test_only_the_first_rank_holds_the_tower(idefics3):
    model = describe_builtin(Config(json.loads((idefics3 / "config.json").read_text())))
    plan, text = model.plan(None, None), replace(model, architecture=replace(model.architecture, tower=None))
    ranks = [RankAssignment(2, [1, 1], rank) for rank in range(4)]
    more = [plan.footprint(each).weight_bytes > text.plan(None, None).footprint(each).weight_bytes for each in ranks]
    assert more == [True, False, False, False]


def test_the_towers_weights_are_in_the_fingerprint(minicpmv, tmp_path):
    other = edited(minicpmv, tmp_path / "other", lambda own: own | {"resampler.proj": own["resampler.proj"] * 2})
    assert load(minicpmv).info.model.fingerprint != load(other).info.model.fingerprint


def test_random_weights_give_finite_features(minicpmv):
    encoded = open_tokenizer(minicpmv, {"scale_resolution": 70})(turn(noise(50, 40)))
    assert answer(load(minicpmv, load_format="dummy"), encoded).finish_reason == "length"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda own: {k: v for k, v in own.items() if "ln_kv.bias" not in k},
            "lacks the tensor 'resampler.ln_kv.bias'",
        ),
        (lambda own: own | {"resampler.query": torch.ones(3, 256)}, "resampler.query has the wrong shape"),
        (lambda own: own | {"vpm.head.probe": torch.ones(3)}, "also holds the tensor 'vpm.head.probe'"),
        (lambda own: own | {"lm_head.weight": torch.ones(3)}, "holds 'lm_head.weight' twice"),
    ],
)
def test_a_faulty_tower_is_found_in_the_headers(minicpmv, tmp_path, change, words):
    with pytest.raises(Diagnosis, match=words):
        load(edited(minicpmv, tmp_path / "model", change))


@pytest.mark.parametrize(
    ("config", "key"),
    [
        ({"architectures": ["MiniCPMV"], "version": 2.5}, "version"),
        ({"architectures": ["LlavaForConditionalGeneration"]}, "vision_config.model_type"),
        ({"architectures": ["Idefics3ForConditionalGeneration"], "scale_factor": 3}, "scale_factor"),
        ({"architectures": ["Idefics3ForConditionalGeneration"], "vision_config": {"hidden_act": "x"}}, "hidden_act"),
        ({"architectures": ["Idefics3ForConditionalGeneration"], "text_config": {"model_type": "x"}}, "model_type"),
    ],
)
def test_an_unsupported_config_names_its_key(config, key):
    with pytest.raises(Diagnosis, match=f"{key}` in config.json"):
        describe_builtin(Config(config))


@pytest.mark.parametrize(
    ("height", "width", "size"), [(32, 32, 5), (0, 0, 0), (64, 64, 12288), (8, 8, 192), (-16, -16, 768)]
)
def test_a_malformed_slice_never_reaches_the_kernels(idefics3, height, width, size):
    image = Image(slices=[Slice(height=height, width=width, pixels=bytes(size))], mean=[0] * 3, deviation=[1] * 3)
    with pytest.raises(ValueError, match="cannot"):
        load(idefics3).engine.encoder.encode(image)
