import shutil

import pytest
import safetensors.torch

from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.engines import BACKENDS, generate, load, make_sequence, run
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.worker.backends.interface import Backend, Memory


def test_the_fingerprint_follows_what_changes_logits_and_nothing_else(tiny, tmp_path):
    def fingerprint(folder=tiny, **settings):
        return load(folder, **settings).info.model.fingerprint

    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert fingerprint() == fingerprint(copy, cpu_threads=3, max_num_seqs=2, max_model_len=99)
    edit_json(copy / "config.json", rms_norm_eps=1e-3)
    retrained = write_checkpoint(tmp_path / "other", "Llama", seed=1)
    others = [fingerprint(copy), fingerprint(retrained), fingerprint(dtype="float16"), fingerprint(backend="reference")]
    assert len({fingerprint(), *others}) == 5


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"max_model_len": 1025}, "from 2 to 1024"),
        ({"max_model_len": 100, "num_gpu_blocks_override": 6}, "cannot hold one sequence of 100 tokens"),
        ({"kv_cache_memory_bytes": 1}, "cannot hold one sequence"),
        ({"kv_cache_memory_bytes": 1 << 50}, "does not fit in memory"),
        ({"kv_cache_memory_bytes": 1 << 20, "num_gpu_blocks_override": 9}, "both given"),
        ({"max_num_seqs": 10**9}, "--max-num-seqs"),
        ({"backend": "reference", "cpu_instructions": "avx2"}, "--cpu-instructions"),
    ],
)
def test_impossible_settings_are_refused_before_any_weight_is_read(tiny, settings, said):
    reports = []
    with pytest.raises(Diagnosis, match=said):
        load(tiny, Reporter(reports.append), **settings)
    assert not reports


def test_a_context_that_was_not_asked_for_shrinks_to_the_cache_and_says_so(tiny):
    reports = []
    assert load(tiny, Reporter(reports.append), num_gpu_blocks_override=6).info.model.max_model_len == 96
    assert "96 tokens, not the model's 1024" in reports[0].notice


def test_a_config_alone_serves_random_weights_to_token_ids(processes, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    server = processes.serve(tmp_path, "--load-format=dummy", "--skip-tokenizer-init")
    first, second = (server.complete(prompt=[1, 2, 3], ignore_eos=True)["choices"][0] for _ in range(2))
    assert len(first["token_ids"]) == 16 and first == second and "The weights are random" in server.process.output


def test_on_the_cpu_a_share_of_memory_bounds_the_cache(tiny, monkeypatch):
    monkeypatch.setattr(Backend, "memory", lambda self: Memory(8 << 20, 16 << 20))
    sizes = [load(tiny, gpu_memory_utilization=share).engine.scheduler.cache.pool.size for share in (None, 0.25)]
    assert sizes[0] / sizes[1] == pytest.approx(2, rel=0.05)


def damaged(tiny, folder, change):
    weights = safetensors.torch.load_file(tiny / "model.safetensors")
    change(weights)
    safetensors.torch.save_file(weights, shutil.copytree(tiny, folder / "model") / "model.safetensors")
    return folder / "model"


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_request_whose_logits_are_nan_fails_alone_and_spoils_no_block(tiny, tmp_path, backend):
    folder = damaged(tiny, tmp_path, lambda weights: weights["model.embed_tokens.weight"][13].fill_(float("nan")))
    model = load(folder, **backend)
    expected = generate(model, [1, 2], 3).tokens
    bad, good = run(model, [make_sequence(model, [13] * 15), make_sequence(model, [1, 2], 3)])
    assert (bad.tokens, bad.finish_reason, good.tokens) == ([], "error", expected)
    assert [answer.tokens for answer in run(model, [make_sequence(model, [1, 2], 3) for _ in "ab"])] == [expected] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_keys_and_values_past_the_range_of_float16_saturate(tiny, tmp_path, backend):
    def magnify(weights):
        for name in ("k_proj", "v_proj"):
            weights[f"model.layers.0.self_attn.{name}.weight"] *= 1e6

    assert generate(load(damaged(tiny, tmp_path, magnify), **backend), [1, 2, 3]).finish_reason == "length"
