"""`check` on checkpoints of published sizes, from their headers alone."""

import pytest

from tests.support.engines import SILENT
from tests.support.published_shapes import PUBLISHED, write_published
from tokenyard.common.settings.parallel import ParallelSettings
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.worker.startup.hardware import imagine_hardware
from tokenyard.worker.startup.preflight import preflight

GIB = 1 << 30
CACHE_FOR_32K = {"Gemma-4-31B-IT-NVFP4": 3.49 * GIB, "DeepSeek-V3": 68.6 * 1024 * 32768}


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_it_passes_with_its_weights_packed_and_a_cache_no_larger_than_it_needs(tmp_path, name):
    settings = WorkerSettings(model_impl="tokenyard", max_model_len=32768 if name in CACHE_FOR_32K else 4096)
    folder = write_published(tmp_path, name)
    found = preflight(
        str(folder), settings, ParallelSettings(), SILENT, imagine_hardware([900 * GIB], "a large GPU", 1)
    )
    found.problems.raise_any()
    assert "without the vision tower" not in found.described.notice
    (rank,) = found.estimate.ranks
    growth = 1.11 if name == "Kimi-K2.5" else 1.04  # The scale of 32 integer codes takes 32 bits, and not 16.
    assert rank.weight_bytes < growth * sum(path.stat().st_size for path in folder.iterdir())
    if name in CACHE_FOR_32K:
        assert rank.cache_bytes / found.estimate.cache_tokens * 32768 == pytest.approx(CACHE_FOR_32K[name], 0.01)
