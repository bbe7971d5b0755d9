"""Encoders and pooled heads through the whole back end: self-test, graphs, and two steps in flight."""

import numpy as np
import pytest
import torch

from tests.support.checkpoints import write_checkpoint
from tests.support.pooling import INPUTS, WHOLE, expected_logits, expected_vectors, pool, write_encoder, write_modules
from tests.worker.backends.cuda.test_models import SMALL, load_on_gpu

SHORT = [INPUTS[index] for index in (1, 3, 0, 4)]
FEW = {"max_num_seqs": 4, "max_model_len": 176}


@pytest.mark.parametrize(
    ("family", "mode", "heads", "dtype"),
    [("MPNet", "mean", 3, "float16"), ("ModernBert", "max", 1, "bfloat16")],
)
def test_vectors_match_transformers_and_are_the_same_bits_alone(gpu, tmp_path, family, mode, heads, dtype):
    sizes = WHOLE | {"num_attention_heads": heads, "num_hidden_layers": 2}
    folder = write_encoder(tmp_path, family, pooling=mode, sizes=sizes, dtype=getattr(torch, dtype))
    model = load_on_gpu(folder, max_num_batched_tokens=176, **FEW)
    vectors = pool(model, SHORT)
    assert (vectors * expected_vectors(folder, SHORT, mode)).sum(1).min() > 0.9995
    assert (np.concatenate([pool(model, [ids]) for ids in SHORT]) == vectors).all()


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "ModernBert"])
def test_a_classifiers_logits_match_transformers(gpu, tmp_path, family):
    folder = write_encoder(tmp_path, family, 3, sizes=WHOLE | {"num_hidden_layers": 1}, dtype=torch.float16)
    inputs, with_segments = INPUTS[:2], family == "Bert"
    logits = pool(
        load_on_gpu(folder, max_model_len=16, max_num_batched_tokens=16), inputs, with_segments, use_activation=False
    )
    assert np.abs(logits - expected_logits(folder, inputs, with_segments)).max() < 0.02


def test_a_decoder_is_pooled_after_its_last_chunk(gpu, tmp_path):
    folder = write_modules(write_checkpoint(tmp_path, "Qwen3", num_hidden_layers=1, **SMALL), "last")
    vectors = pool(load_on_gpu(folder, max_num_batched_tokens=16, **FEW), SHORT[::3])
    assert (vectors * expected_vectors(folder, SHORT[::3], "last")).sum(1).min() > 0.9995
