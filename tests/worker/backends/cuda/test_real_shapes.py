"""Equal bits at an 8B model's shapes, where a real card's cuBLAS, scheduler and tensor cores are all in play.

The emulator would take hours over them, so there the same tests run at small ones.
"""

import json

import pytest

from benchmarks.gpu_shapes import REAL, TINY
from tests.support.engines import generate, make_sequence, random_tokens, run
from tests.worker.backends.cuda.test_models import load_on_gpu


@pytest.mark.parametrize("name", ["8B", "8B-int4", "8B-fp8", "experts", "hybrid"])
def test_an_answer_has_the_same_bits_alone_in_a_crowd_and_from_the_prefix_cache(gpu, tmp_path, name):
    scale = REAL if gpu.place.type == "cuda" else TINY
    (tmp_path / "config.json").write_text(
        json.dumps(scale.models[name] | {"num_hidden_layers": 2, "full_attention_interval": 2})
    )
    sizes = {"max_model_len": 3 * scale.context, "max_num_seqs": scale.streams, "load_format": "dummy"}
    sizes["num_gpu_blocks_override"] = scale.context // 4 + 8 * scale.streams  # Other tests share the card.
    if name == "hybrid":  # Room for each sequence's state, and for its snapshots.
        sizes["num_gpu_blocks_override"] += 120 * scale.streams
    small = load_on_gpu(tmp_path, **sizes, max_num_batched_tokens=48, enable_prefix_caching=False, enforce_eager=True)
    prompts = [random_tokens(length, length) for length in (scale.context + 77, scale.prompt + 1, 1)]
    alone = [generate(small, prompt, scale.prompt // 16 + 2) for prompt in prompts]
    del small

    model = load_on_gpu(tmp_path, **sizes, max_num_batched_tokens=scale.context // 2)
    for crowd in (scale.streams, 0):  # The second time, the prompts are cached.
        others = [make_sequence(model, random_tokens(1 + 7 * seed % 90, -seed), 1 + seed % 9) for seed in range(crowd)]
        own = [make_sequence(model, prompt, scale.prompt // 16 + 2) for prompt in prompts]
        assert run(model, [*others[::2], *own, *others[1::2]])[len(others[::2]) :][:3] == alone
    assert own[0].cached_tokens >= scale.context
