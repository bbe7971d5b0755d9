"""Real kernels' blocks go to host memory and come back, for every kind of cache."""

import json

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import BACKENDS, generate, load, make_sequence, random_tokens, run
from tests.support.families import DEEPSEEK, DELTA_NET
from tests.support.servers import Processes
from tests.worker.cache.test_windows import HYBRID
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.worker.parallel.layout import Layout
from tokenyard.worker.startup.host_tier_plan import size_host_tier

TIER = {"kv_offloading_size": "0.01", "max_model_len": 256}
KINDS = {
    **dict.fromkeys(("plain", "fp8"), ("Llama", {})),
    "windows": ("Qwen3", {"head_dim": 16, "num_hidden_layers": 6, **HYBRID}),
    "latent": ("DeepseekV3", DEEPSEEK),
    "state": ("Qwen3_5", DELTA_NET),
}
PROMPT, MIB = random_tokens(200), 1 << 20


def check_it_comes_back(model):
    """The oracle is the same request from the device's own prefix cache."""
    generate(model, PROMPT)
    (expected,), tier = run(model, [hit := make_sequence(model, PROMPT)]), model.engine.scheduler.cache.tier
    while (0, hit.block_hashes[11]) not in tier.pool.cached_keys():
        generate(model, random_tokens(240, seed=len(tier.pool.cached_keys()) + 1), 1)
    assert run(model, [again := make_sequence(model, PROMPT)]) == [expected]
    assert again.cached_tokens == hit.cached_tokens == 192 and tier.restored_blocks


def smallest(folder, **settings):
    groups = load(folder, **TIER | settings).engine.scheduler.cache.groups
    return load(folder, num_gpu_blocks_override=groups.blocks_for(256) + 2 * groups.state_blocks, **TIER | settings)


@pytest.mark.parametrize("backend", [BACKENDS[0], BACKENDS[1]])
@pytest.mark.parametrize("kind", ["plain", "fp8", "windows", "latent", "state"])
def test_an_evicted_prefix_comes_back_with_the_same_bits(tmp_path, backend, kind):
    family, config = KINDS[kind]
    folder, settings = write_checkpoint(tmp_path, family, **config), {"kv_cache_dtype": "fp8"} if kind == "fp8" else {}
    check_it_comes_back(smallest(folder, **backend, **settings))


def test_a_preempted_sequence_computes_only_its_last_block_again(tiny):
    model, prompts = smallest(tiny), [random_tokens(100, seed) for seed in range(2)]
    expected, fed, launch = [generate(load(tiny), each, 150) for each in prompts], [], model.runner.launch
    model.runner.launch = lambda step, masks: fed.extend(step.counts) or launch(step, masks)
    assert run(model, [make_sequence(model, each, 150) for each in prompts]) == expected
    assert (preemptions := model.engine.scheduler.preemptions) and sum(fed) <= 2 * 249 + 16 * preemptions


@pytest.mark.parametrize(
    ("flags", "spare", "blocks", "said"),
    [
        ({"kv_offloading_size": "1"}, None, 512, ""),
        ({"swap_space": "1"}, [99 << 30], 1024, ""),
        ({"swap_space": "4", "kv_offloading_size": "0"}, None, 0, ""),
        ({"swap_space": "16"}, [1000 * MIB], 400, "has 800 MiB, not the 32.0 GiB of --swap-space"),
        ({"swap_space": "1e99"}, [-1], 0, "no more room"),
        ({"swap_space": "16G"}, None, 0, "takes a number of GiB, and not '16G'"),
        ({"swap_space": "nan"}, None, 0, "takes a number"),
        ({"swap_space": "1", "enable_prefix_caching": False}, None, 0, "no prefix cache"),
    ],
)
def test_its_size_is_what_was_asked_or_what_fits(flags, spare, blocks, said):
    size = size_host_tier(WorkerSettings(**flags), Layout(tp_size=2), [MIB, MIB], spare, True)
    assert size.blocks == blocks and said in size.notice and bool(said) == bool(size.notice)


def test_one_that_does_not_fit_starts_smaller_and_takes_memory_only_as_it_fills(tiny):
    with Processes() as processes:
        flags = "--skip-tokenizer-init", "--swap-space=100000"
        check = processes.start("check", tiny, *flags, "--json")
        front = processes.serve(tiny, *flags)
        assert check.wait() == 0 and "The host tier has" in json.loads(check.output)["notices"][-1]
        assert json.loads(check.output)["plan"]["host_tier_bytes"] > 100 * MIB
        front.complete(prompt=PROMPT, max_tokens=1)
        assert "The host tier has" in front.process.output and "; a host tier of " in front.process.output
        assert front.process.peak_memory() < 200
