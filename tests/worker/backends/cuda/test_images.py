"""A tower in torch, in the weights' type, beside a decoder on the kernels."""

import functools
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.support import families
from tests.support.checkpoints import worst_error
from tests.support.engines import generate, make_sequence, random_tokens, run
from tests.support.image_models import load_image_oracle, write_llava_pixtral
from tests.support.image_prompts import answer, open_tokenizer, sequence_of
from tests.support.kernels import same_bits
from tests.support.pictures import noise, normalized, turn
from tests.support.vision_families import vision_oracle, write_vision_family
from tests.worker.backends.cuda.test_models import SMALL, load_on_gpu
from tokenyard.protocol.image_pb2 import ImageSpan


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


NARROW = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 1}
DECODERS = {
    "qwen2.5-vl": {"num_attention_heads": 4, "num_hidden_layers": 1},
    "qwen3-vl": {"num_hidden_layers": 2},
    "qwen3.5": families.WHOLE_STATES,
    "gemma3": {},
    "gemma4, small": families.WIDER_HEADS
    | {"hidden_size_per_layer_input": 16, "use_bidirectional_attention": "vision"},
    "gemma4, unified": families.WIDER_HEADS,
}


@pytest.mark.parametrize("case", DECODERS)
def test_mrope_deepstack_and_whole_images_match_transformers_and_repeat_in_any_step(gpu, tmp_path, case):
    pictures, text = [noise(60, 25), noise(17, 40, seed=1)], random_tokens(5)
    with torch.device("cpu"):
        folder = write_vision_family(tmp_path, case, NARROW | DECODERS[case])
    encoded = open_tokenizer(folder)(turn(*pictures, "?"))
    model = load_on_gpu(folder, dtype="float16", max_model_len=200, enable_prefix_caching=False, max_num_seqs=2)
    ours, alone = answer(model, encoded, 3), generate(model, text, 3)
    with torch.device("cpu"):
        assert worst_error(vision_oracle(folder, pictures), list(encoded.token_ids), ours) < 0.06
        assert worst_error(vision_oracle(folder, []), text, alone) < 0.03
    model.engine.scheduler._max_step_tokens = 13
    assert model.runner.graphs
    assert run(model, [make_sequence(model, text, 3), sequence_of(model, encoded, 3)]) == [alone, ours]


@pytest.mark.parametrize("window", [0, 20])
def test_an_image_is_seen_whole_across_segments_and_from_within(bench, window):
    images = [ImageSpan(start=start, count=count, is_whole=True) for start, count in ((470, 3), (473, 70))]
    attention, lengths = replace(bench.attention((0, 3, 5), 64, window), sees_whole_images=True), {0: 550}
    cache, qkv = bench.cache(attention, lengths), bench.random(550, 9 * 64, scale=2)

    def attend(ops, start, end):
        batch = bench.batch([(0, start, end - start)], lengths, images=images)
        return ops.attend(qkv[start:end] if ops is bench.ours else qkv[start:end].double(), attention, cache, batch)

    whole = attend(bench.ours, 465, 550)
    bench.assert_close(whole, attend(bench.reference, 465, 550), 1.5)
    for start, end in [(470, 473), (471, 543), (540, 545), (542, 543)]:
        assert same_bits(attend(bench.ours, start, end), whole[start - 465 : end - 465])
