"""What happens before any weight is read: the self-test, fallbacks, and the size of the cache."""

import shutil

import pytest
import torch

from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import generate, load, random_tokens
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.worker.backends.cuda import programs
from tokenyard.worker.backends.cuda.gpu import Gpu
from tokenyard.worker.backends.interface import Memory

PROMPT = random_tokens(40)
MIB = 1 << 20


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"hidden_size": 64, "intermediate_size": 72, "num_attention_heads": 2, "num_key_value_heads": 1}
    return write_checkpoint(tmp_path_factory.mktemp("model"), "Llama", head_dim=64, **shape)


@pytest.fixture(autouse=True)
def few_tiles(monkeypatch):
    """Each start tries and tunes every tile, and a broken kernel is compiled anew for each."""
    monkeypatch.setattr(programs, "TILES", [programs.TILES[index] for index in (0, 4, 9, -1)])


def start(folder, reports=None, **settings):
    """Return the model and its notices."""
    reports = [] if reports is None else reports
    settings = {"device": "auto", "max_num_seqs": 2, "max_num_batched_tokens": 32} | settings
    model = load(folder, Reporter(reports.append), **settings)
    return model, [report.notice for report in reports if report.notice]


def check_answers(folder, model, tolerance=0.2):
    assert worst_error(load_oracle(folder), PROMPT, generate(model, PROMPT, 4)) < tolerance


@pytest.mark.parametrize(
    ("filename", "old", "new", "ops", "why"),
    [
        ("slab_stream.cuh", "using Slab", "unknown Slab", "attend", "error"),
        ("attention.cu", "scale * kLog2E", "scale", "attend", "off by"),
        ("softmax.cuh", "start + i <= last", "start + i < last", "attend", "how a step is cut"),
        ("attention.cu", "unit.position(row), nullptr", "0, nullptr", "attend", "how a step is cut"),
        ("rotary.cuh", "x[0] * cosine - x[1] * sine", "x[0] * cosine + x[1] * sine", "rotate_and_store", "off by"),
        ("rowwise.cu", "      store4(residual + start + i, sum);", "", "add_norm", "off by"),
        ("rowwise.cu", "Index(token) * width", "Index(token / 2) * width", "embed", "off by"),
        ("sampling.cu", "= max(token, 0)", "= 0", "sample", "tokens differ"),
        (
            "linear.cu",
            "- first_row), place",
            "- first_row) - (TILE_N == 256), place",
            "linear, gated_linear, logits",
            "tile",
        ),
    ],
)
def test_a_broken_kernel_is_replaced_and_named(emulator, folder, filename, old, new, ops, why):
    sound = start(folder)[0].info.model.fingerprint
    assert emulator.sources[filename].count(old) == 1
    emulator.sources[filename] = emulator.sources[filename].replace(old, new)
    model, (warning,) = start(folder)
    assert f"torch runs {ops} in place of" in warning and why in warning and "may now depend on the batch" in warning
    assert f"torch for {ops}" in model.info.model.backend and model.info.model.fingerprint != sound
    check_answers(folder, model)


def test_shapes_that_no_kernel_takes_run_on_torch(gpu, tiny):
    model, warnings = start(tiny)
    assert "head size is 10" in "".join(warnings) and "multiple of 8" in "".join(warnings)
    assert "torch for linear, gated_linear, attend, logits" in model.info.model.backend
    check_answers(tiny, model)


def test_float32_runs_on_torch(gpu, folder):
    model, (warning,) = start(folder, dtype="float32")
    assert "16-bit" in warning and "sample" not in warning
    check_answers(folder, model, 0.002)


def test_the_reference_can_be_asked_for(gpu, folder):
    model, warnings = start(folder, backend="reference")
    assert model.info.model.backend == f"reference ({gpu.name})" and not warnings
    check_answers(folder, model)


@pytest.mark.parametrize(("architecture", "why"), [("sm_75", "need sm_80"), ("gfx942", "NVIDIA")])
def test_older_cards_and_rocm_run_on_torch(emulator, folder, architecture, why):
    emulator.architecture, emulator.compiler_version = architecture, lambda: Gpu.compiler_version(emulator)
    model, (warning,) = start(folder)
    assert why in warning and model.info.model.backend.startswith("reference")
    check_answers(folder, model)


def test_a_kernel_that_crashes_is_named(emulator, folder):
    def crashed():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    emulator.synchronize = crashed
    with pytest.raises(Diagnosis, match=r"(?s)kernel of embed crashed.*illegal memory.*--backend reference"):
        start(folder)


def test_the_cache_takes_what_the_measured_peak_leaves(emulator, folder):
    emulator.free, emulator.peak = Memory(10 * MIB, 16 * MIB), MIB  # Once for the weights, and once for the step.
    block_bytes, parts = 2 * 2 * 16 * 64 * 2, 32 * 4 * 2 * 68 * 4  # Each token of a step may have four segments.
    assert (
        start(folder, gpu_memory_utilization=0.5)[0].engine.scheduler.cache.pool.size
        == (6 * MIB - parts) // block_bytes
    )
    assert start(folder)[0].engine.scheduler.cache.pool.size == (7 * MIB - parts) // block_bytes


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"gpu_memory_utilization": 0.7}, "10 MiB of the GPU's 16 MiB is free"),
        ({"gpu_memory_utilization": 0.005}, "the weights do not fit"),
        ({"gpu_memory_utilization": 0.1}, "the weights and the largest step do not fit"),
        ({"gpu_memory_utilization": 0.14, "max_model_len": 1024}, "cannot hold one sequence"),
        ({"kv_cache_memory_bytes": 9 * MIB}, "the KV cache does not fit"),
        ({"device": "cuda", "cpu_threads": 2}, "one asks for a GPU, and one for the CPU"),
    ],
)
def test_what_cannot_fit_is_refused_before_any_weight_is_read(emulator, folder, settings, said):
    emulator.free, emulator.peak, reports = Memory(10 * MIB, 16 * MIB), MIB, []
    with pytest.raises(Diagnosis, match=said):
        start(folder, reports, **settings)
    assert not reports


def test_running_out_of_memory_is_a_diagnosis(emulator, folder):
    def exhausted(works):
        raise torch.OutOfMemoryError("CUDA out of memory")

    emulator.capture = exhausted
    with pytest.raises(Diagnosis, match="--enforce-eager"):
        start(folder)
    check_answers(folder, start(folder, enforce_eager=True)[0])


def test_dummy_weights_need_only_a_config(gpu, folder, tmp_path):
    shutil.copy(folder / "config.json", tmp_path)
    (first, notices), (second, _) = (start(tmp_path, load_format="dummy") for _ in range(2))
    assert "random" in notices[0] and len(notices) == 1
    answer = generate(first, PROMPT)
    assert answer.finish_reason == "length" and answer == generate(second, PROMPT)
