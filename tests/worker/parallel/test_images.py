"""M-RoPE, DeepStack and whole images over real rank processes."""

from pathlib import Path

import pytest

from tests.support.checkpoints import worst_error
from tests.support.image_prompts import answer, open_tokenizer
from tests.support.pictures import noise, turn
from tests.support.ranks import run_group
from tests.support.vision_families import vision_oracle, write_vision_family
from tests.worker.parallel.test_layouts import SETTINGS, TWO_BY_TWO

PICTURES = [noise(90, 50), noise(33, 70, seed=1)]


def about_the_pictures(model):
    encoded = open_tokenizer(Path(model.info.model.names[0]))(turn("Compare ", *PICTURES, "."))
    return list(encoded.token_ids), answer(model, encoded)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "layout"),
    [
        ("qwen3-vl-moe", TWO_BY_TWO | {"pp_layer_partition": "1,2"}),  # Both stages add DeepStack's features.
        ("qwen3-vl", {"pipeline_parallel_size": 2, "pp_layer_partition": "2,1"}),
        ("qwen3.5", {"tensor_parallel_size": 2}),
        ("gemma4, small", TWO_BY_TWO),
    ],
)
def test_ranks_match_transformers(tmp_path, case, layout):
    folder = write_vision_family(tmp_path, case, {"use_bidirectional_attention": "vision"} if "gemma" in case else {})
    prompt, ours = run_group(about_the_pictures, folder, layout, **SETTINGS, max_num_batched_tokens=30, max_num_seqs=2)
    assert worst_error(vision_oracle(folder, PICTURES), prompt, ours) < 0.002
