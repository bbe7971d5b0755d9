"""A tower in torch, in the weights' type, beside a decoder on the kernels."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch

from tests.support.checkpoints import worst_error
from tests.support.image_models import load_image_oracle, write_llava_pixtral
from tests.support.image_prompts import answer, open_tokenizer
from tests.support.pictures import noise, normalized, turn
from tests.worker.backends.cuda.test_models import SMALL, load_on_gpu


def test_pixtral_matches_transformers(gpu, tmp_path):
    folder = write_llava_pixtral(tmp_path, text=SMALL | {"num_hidden_layers": 1})
    encoded, model = open_tokenizer(folder)(turn(noise(60, 40), "What?")), load_on_gpu(folder, dtype="float16")
    with ThreadPoolExecutor(1) as beside:
        features = beside.submit(model.engine.encoder.encode, encoded.images[0])
        ours = answer(model, encoded, max_tokens=3)
    assert np.array_equal(features.result(), model.engine.encoder.encode(encoded.images[0]))
    with torch.device("cpu"):
        pixels = torch.from_numpy(next(normalized(encoded.images[0])))[None]
        oracle = functools.partial(load_image_oracle(folder), pixel_values=pixels)
        assert worst_error(oracle, list(encoded.token_ids), ours) < 0.05
