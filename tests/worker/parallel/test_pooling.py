"""Pooling models over real rank processes."""

import numpy as np
import pytest

from tests.support.engines import load
from tests.support.pooling import INPUTS, expected_vectors, pool, pooled_alone_and_together, write_encoder
from tests.support.ranks import run_group


@pytest.mark.slow
@pytest.mark.parametrize(("family", "tp", "pp"), [("MPNet", 2, 2), ("ModernBert", 2, 1), ("Bert", 1, 3)])
def test_ranks_match_transformers_and_a_pipeline_changes_no_bit(tmp_path, family, tp, pp):
    folder, layout = write_encoder(tmp_path, family), {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    vectors = run_group(pooled_alone_and_together, folder, layout, device="cpu")
    assert np.abs(vectors - expected_vectors(folder, INPUTS)).max() < 2e-5
    assert tp > 1 or (vectors == pool(load(folder), INPUTS)).all()
