"""What the host asks of the card, at an 8B model's shapes, on a driver that does nothing."""

import json

import numpy as np
import pytest

from benchmarks.gpu_shapes import REAL
from tests.emulator.idle_gpu import IdleGpu
from tests.support.engines import load
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.backends.cuda.attention_work import HEADER_WORDS, ITEM_WORDS, plan_attention
from tokenyard.worker.backends.step_arrays import flatten_step
from tokenyard.worker.engine.step import Admission, Features, Step

MODELS = {"bfloat16": "8B", "int4": "8B-int4", "experts": "experts"}
UNFUSED_KERNELS = 293  # With the rotation and the merge as kernels of their own.


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(REAL.models[MODELS[request.param]]))
    with pytest.MonkeyPatch.context() as patch:
        gpu = IdleGpu().install(patch.setattr)
        return request.param, gpu, load(folder, device="cuda", load_format="dummy", num_gpu_blocks_override=8192).runner


def step_of(*runs):
    """Each run is (cached, fed, sampled)."""
    step = Step()
    for slot, run in enumerate(runs):
        step.admissions.append(Admission(slot, run[0] + run[1], 1000, Sampling()))
        step.add(slot, *run)
    return step


def test_no_step_of_up_to_512_tokens_makes_over_10_launches_outside_its_graphs(model):
    _, gpu, runner = model
    steps = [step_of((1000, count, 1)) for count in range(1, 513)]
    steps += [step_of(*[(1000, count, count)] * sequences) for count in (1, 5, 6) for sequences in (1, 3, 42)]
    steps += [step_of(*[(900, 1, 1)] * 200, *[(5000, 6, 6)] * 2, (100_000, 16, 1), (0, 284, 0))]
    steps[-1].features.append(Features(228, np.zeros((100, runner.graphs._hidden.shape[1]), np.float32)))
    for step in steps:
        with gpu.counting() as counts:
            runner.launch(step, lambda: {0: np.ones(32, np.int32)})
        assert 0 < len(counts.direct) <= 10 and len(counts.replayed) > 200, counts.direct
    with gpu.counting() as counts:
        runner.launch(step_of((0, 513, 1)))
    assert len(counts.direct) > 200 and not counts.replayed


def test_a_decode_step_has_a_fifth_fewer_kernels(model):
    name, gpu, runner = model
    with gpu.counting() as counts:
        runner.launch(step_of((1000, 1, 1)))
    every = counts.direct + counts.replayed
    assert "attend" in every and not {"rotate_and_store", "merge_parts"} & set(every)
    assert name == "experts" or len(every) <= 0.8 * UNFUSED_KERNELS


@pytest.mark.parametrize("fed", [1, 5, 16, 64, 128])
def test_a_few_tokens_on_100k_cached_give_every_multiprocessor_work(model, fed):
    name, gpu, runner = model
    with gpu.counting():
        runner.launch(step := step_of((100_000, fed, 1)))
    work = plan_attention(flatten_step(step), runner._appetites)
    items = np.concatenate([work.narrow[HEADER_WORDS:], work.wide[HEADER_WORDS:]]).reshape(-1, ITEM_WORDS)
    assert items[:, 4].all(), "every item is a part of the context"
    assert len(items) * REAL.models[MODELS[name]]["num_key_value_heads"] >= gpu.multiprocessors
    assert min(gpu.blocks["attend"]) >= gpu.multiprocessors
