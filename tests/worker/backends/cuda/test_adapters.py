"""Adapters against the reference back end. `make gpu-check` runs this, since a GPU's host may lack peft."""

import numpy as np
import torch

from tests.support.adapters import every_adapters_logprobs, logprobs_under, named
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import load
from tests.support.random_adapters import write_adapter
from tests.worker.backends.cuda.test_models import SMALL, load_on_gpu

RANKS = {"low": 4, "high": 24}


def test_adapters_of_two_ranks_match_the_reference(gpu, tmp_path):
    base = write_checkpoint(tmp_path / "base", "Llama", torch.float16, **SMALL | {"num_hidden_layers": 1})
    for name, rank in RANKS.items():
        write_adapter(base, tmp_path / name, rank, rank)
    settings = {"lora_modules": named(tmp_path, RANKS), "max_model_len": 64, "max_num_seqs": 48}
    *expected, plain = logprobs_under(load(base, backend="reference", dtype="float32", **settings), [*RANKS, None])
    ours = every_adapters_logprobs(load_on_gpu(base, dtype="float16", max_num_batched_tokens=48, **settings))
    assert np.abs(ours - expected).max() < 0.05 < np.abs(ours - plain).max(1).min() / 4
