"""Adapters through the whole back end, against peft."""

import numpy as np
import pytest
import torch

from tests.support.adapters import (
    KINDS,
    TOKENS,
    WITH_BIASES,
    adapted_sequence,
    adapter_jobs,
    every_adapters_logprobs,
    finetunes,
    named,
)
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import generate, run
from tests.support.quantized import quantize
from tests.worker.backends.cuda.test_models import SMALL, load_on_gpu

SETTINGS = {"dtype": "float16", "max_model_len": 64, "max_num_batched_tokens": 48, "max_num_seqs": 48, "max_loras": 3}


@pytest.mark.parametrize("format", ["plain", "gptq"])
def test_every_kind_matches_peft_and_changes_no_bit_of_its_neighbours(gpu, tmp_path, format):
    if format == "plain":
        sizes = SMALL | {"num_attention_heads": 2, "attention_bias": True, "mlp_bias": True}
        base = twin = write_checkpoint(tmp_path / "base", "Llama", torch.float16, **sizes)
        kinds = {name: KINDS[name] for name in ("some", "dora embeddings", "saved ends", "saved layers")} | WITH_BIASES
    else:
        sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "num_hidden_layers": 1}
        base, twin = quantize(write_checkpoint(tmp_path / "base", "Llama", **sizes), tmp_path, format)
        kinds = {"dora": KINDS["dora"]}
    expected = finetunes(*adapter_jobs(twin, tmp_path, kinds))
    model = load_on_gpu(base, lora_modules=named(tmp_path, kinds), **SETTINGS)
    assert np.abs(every_adapters_logprobs(model) - expected).max() < 0.05
    beside = run(model, [adapted_sequence(model, name, TOKENS[:9], 3) for name in (*list(kinds)[:1], None)])
    assert beside[1] == generate(model, TOKENS[:9], 3)
