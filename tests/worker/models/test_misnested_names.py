"""Trainers and quantizers have saved Qwen3.5 with its decoder nested three times, and its tower within the decoder."""

import re
import shutil

import pytest
import safetensors.torch

from tests.support.engines import generate, load
from tests.support.vision_families import write_vision_family


@pytest.mark.parametrize("language_model_only", [False, True])
def test_it_is_the_same_model(tmp_path, language_model_only):
    usual = write_vision_family(tmp_path / "usual", "qwen3.5")
    path, renamed = shutil.copytree(usual, tmp_path / "misnested") / "model.safetensors", {}
    for name, tensor in safetensors.torch.load_file(usual / path.name).items():
        name = re.sub(r"^model\.(language_model\.)+", "model." + "language_model." * 3, name)
        renamed[re.sub(r"^(model\.)?visual\.", "model.language_model.visual.", name)] = tensor
    assert {name.split(".")[2] for name in renamed if name != "lm_head.weight"} == {"language_model", "visual"}
    safetensors.torch.save_file(renamed, path, {"format": "pt"})
    settings = {"max_model_len": 128, "max_num_seqs": 2, "language_model_only": language_model_only}
    expected, model = load(usual, **settings), load(path.parent, **settings)
    assert bool(model.engine.encoder) != language_model_only
    assert model.info.model.fingerprint == expected.info.model.fingerprint
    assert generate(model, [1, 2, 3]) == generate(expected, [1, 2, 3])
