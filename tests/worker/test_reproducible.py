"""Every way of running a request equals the plain run, bit for bit, in tokens and in logprobs."""

import functools
import itertools
import re
import shutil

import pytest
import safetensors.torch

from tests.support import families
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.engines import NATIVE, load, make_sequence, run
from tests.support.scenarios import REQUESTS, TOKENS, one_by_one, sequences

FAMILIES = ["gemma4, small", "gpt-oss", "deepseek", "qwen3.5, with experts", "nemotron, latent", "lfm2"]


@pytest.fixture(scope="module", params=NATIVE)
def backend(request):
    return request.param


@pytest.fixture(scope="module", params=["smol", "windowed", "float32", "fp8 cache", *FAMILIES])
def loader(request, backend, tmp_path_factory):
    if request.param == "smol":  # Its real shapes and weights, but only ten layers of them.
        smol, folder = request.getfixturevalue("smol"), tmp_path_factory.mktemp("smol")
        weights = safetensors.torch.load_file(smol / "model.safetensors")
        kept = {name: each for name, each in weights.items() if not re.search(r"layers\.\d\d", name)}
        safetensors.torch.save_file(kept, folder / "model.safetensors")
        edit_json(shutil.copyfile(smol / "config.json", folder / "config.json"), num_hidden_layers=10)
    elif request.param in families.CASES:
        family, config = families.CASES[request.param]
        folder = write_checkpoint(tmp_path_factory.mktemp("model"), family, **config)
    else:
        windowed = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
        folder = write_checkpoint(tmp_path_factory.mktemp("model"), "Qwen3", head_dim=40, **windowed)
    dtype = "float32" if request.param == "float32" else "auto"
    cache = "fp8" if request.param == "fp8 cache" else "auto"
    return functools.partial(load, folder, dtype=dtype, kv_cache_dtype=cache, max_model_len=304, **backend)


@pytest.fixture(scope="module")
def plain(loader):
    return one_by_one(loader(enable_prefix_caching=False))


@pytest.fixture(scope="module")
def has_state(loader):
    return loader().info.needs_snapshots


@pytest.mark.parametrize("chunk", [1, 7, 100, 1024])
def test_in_a_batch_at_any_chunk_size(loader, plain, chunk):
    model = loader(max_num_batched_tokens=chunk, enable_prefix_caching=chunk == 1)
    assert run(model, sequences(model)) == plain


def test_from_the_prefix_cache(loader, plain):
    model = loader()
    assert run(model, sequences(model)) == plain
    assert run(model, again := sequences(model)) == plain
    fifth = 224 if model.info.needs_snapshots else 240  # A snapshot is taken some tokens before a prompt's end.
    assert [sequence.cached_tokens for sequence in again] == [0, 0, 0, 32, fifth, 256]


@pytest.mark.parametrize(("caching", "blocks"), [(True, 21), (False, 24)])
def test_after_preemption(loader, plain, caching, blocks, has_state):
    """With a state, a small cache lowers --max-num-seqs so far that these would all fit, so some are turned out."""
    model = loader(num_gpu_blocks_override=None if has_state else blocks, enable_prefix_caching=caching)
    scheduler, steps = model.engine.scheduler, itertools.count(1)

    def preempt():
        if has_state and next(steps) % 3 == 0 and len(scheduler.running) > 1:
            scheduler.preempt()

    assert run(model, sequences(model), preempt) == plain
    assert scheduler.preemptions > 0


@pytest.mark.parametrize("threads", [1, 5])
def test_on_any_number_of_threads(loader, plain, threads):
    model = loader(cpu_threads=threads, max_num_seqs=2)
    assert run(model, sequences(model)) == plain


def test_resumed_from_the_tokens_so_far(loader, plain):
    model = loader()
    resumed = [
        make_sequence(model, prompt, TOKENS, answer.tokens[:11], **sampling)
        for (prompt, sampling), answer in zip(REQUESTS, plain, strict=True)
    ]
    for rest, whole in zip(run(model, resumed), plain, strict=True):
        assert (rest.tokens, rest.logprobs) == (whole.tokens[11:], whole.logprobs[11:])


def test_with_drafts_that_are_partly_wrong(loader, plain):
    model, steps = loader(), []
    running = sequences(model)

    def draft():
        steps.append(None)
        for sequence, answer in zip(running, plain, strict=True):
            sequence.draft = [*answer.tokens[len(sequence.key.tokens) :][:2], 5, 6]

    assert run(model, running, draft) == plain
    assert len(steps) < TOKENS / 2 + model.info.needs_snapshots  # A step's wait for a shared snapshot.
