"""Models on transformers' code, through the engine, against transformers alone."""

import functools
import shutil
from pathlib import Path

import huggingface_hub
import psutil
import pytest
import torch
import transformers

from tests.support.checkpoints import RAGGED, load_oracle, worst_error, write_checkpoint
from tests.support.engines import BACKENDS, generate, load, make_sequence, random_tokens, run
from tests.support.image_models import load_image_oracle, write_idefics3
from tests.support.programs import absent
from tokenyard.common.lifecycle.reporter import Reporter

WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 16, "q_lora_rank": 24, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 12}
SPARSE = {"n_routed_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 21, "n_group": 1, "topk_group": 1}
LONG = {"rope_type": "longrope", "rope_theta": 500.0, "short_factor": [1.0] * 5, "long_factor": [1.0, 2, 3, 5, 8]}
CASES = {
    "gemma": ("Gemma", {"head_dim": 16}),
    "windows and a scale": ("Gemma3", {"head_dim": 16, "query_pre_attn_scalar": 5, **WINDOWS}),
    "fused experts, and values narrower than keys": (
        "DeepseekV3",
        LATENT | SPARSE | {"num_key_value_heads": 6, "first_k_dense_replace": 1, "shard_size": "100KB"},
    ),
    "a family of our own": ("Llama", {"attention_bias": True}),
    "longrope": ("Phi3", {"rope_parameters": LONG, "original_max_position_embeddings": 32, "pad_token_id": 0}),
}
PROMPT = random_tokens(70)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    @functools.cache
    def write(case):
        family, config = CASES[case]
        folder = write_checkpoint(tmp_path_factory.mktemp("fallback"), family, **config)
        return folder, load_oracle(folder)

    return write


@pytest.fixture(scope="module")
def gpt2():
    download = functools.partial(huggingface_hub.hf_hub_download, "openai-community/gpt2")
    for local_files_only in (True, False):
        try:
            download("model.safetensors", local_files_only=local_files_only)
            return Path(download("config.json", local_files_only=local_files_only)).parent
        except OSError:
            continue
    absent("openai-community/gpt2")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_batched_chunked_and_cached_answers_match_transformers(checkpoint, case, backend):
    folder, oracle = checkpoint(case)
    model = load(folder, model_impl="transformers", dtype="float32", max_num_batched_tokens=29, **backend)
    prompts = [PROMPT, random_tokens(33, 1), random_tokens(41, 2)]
    answers = run(model, [make_sequence(model, prompt, 4) for prompt in prompts])
    prompts.append([*PROMPT[:50], 3, 4])
    answers += run(model, [cached := make_sequence(model, prompts[-1], 3)])
    assert cached.cached_tokens == 48
    assert max(map(functools.partial(worst_error, oracle), prompts, answers)) < 5e-4


@pytest.mark.parametrize("backend", BACKENDS)
def test_16_bit_weights_stay_so(checkpoint, backend):
    folder, oracle = checkpoint("gemma")
    model = load(folder, model_impl="transformers", **backend)
    assert model.info.model.dtype == "bfloat16"
    assert worst_error(oracle, PROMPT, generate(model, PROMPT)) < 0.05


def test_prompt_logprobs_match_transformers(checkpoint):
    folder, oracle = checkpoint("gemma")
    model, scores = load(folder, model_impl="transformers", dtype="float32", max_num_batched_tokens=29), []
    sequence = make_sequence(model, PROMPT, 1, prompt_logprobs=1)
    sequence.unscored = len(PROMPT) - 1
    model.engine.scheduler.add(sequence)
    while model.engine.busy:
        scores += [score.chosen for output in model.engine.step() for score in output.scores or ()]
    expected = oracle(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(1)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert scores == pytest.approx(expected.tolist(), abs=5e-4)


@pytest.mark.slow
def test_gpt2_matches_transformers_and_is_held_once(gpt2):
    prompt = [464, 3139, 286, 4881, 318, 6342, 13, 383, 3139, 286, 8031, 318]
    before = psutil.Process().memory_info().rss
    model = load(gpt2, backend="cpu")
    assert psutil.Process().memory_info().rss - before < 1.25 * 4 * 124e6  # The tied table is a third of it.
    assert worst_error(load_oracle(gpt2), prompt, generate(model, prompt, 3)) < 1e-3


@pytest.mark.parametrize("backend", BACKENDS)
def test_remote_code_whose_layers_have_different_heads_matches_transformers(heron, backend):
    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        heron, trust_remote_code=True, attn_implementation="eager"
    )
    model = load(heron, trust_remote_code=True, max_num_batched_tokens=29, **backend)
    prompts = [PROMPT, random_tokens(5, 1)]
    answers = run(model, [make_sequence(model, prompt, 4) for prompt in prompts])
    assert max(map(functools.partial(worst_error, oracle), prompts, answers)) < 5e-4


def test_a_vision_tower_is_left_out(tmp_path):
    tower = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = RAGGED | WINDOWS | {"head_dim": 16}
    oracle = transformers.Gemma3ForConditionalGeneration(
        transformers.Gemma3Config(text_config=text, vision_config=tower)
    )
    oracle.eval().save_pretrained(tmp_path)
    read = []
    model = load(tmp_path, Reporter(lambda report: read.append(report.progress.total_bytes)), model_impl="transformers")
    assert 0 < max(read) < 4 * sum(each.numel() for each in oracle.model.vision_tower.parameters())
    assert worst_error(oracle, PROMPT, generate(model, PROMPT, 3)) < 5e-4


def test_a_model_that_asks_its_vision_tower_for_its_device_runs_without_the_tower(tmp_path):
    model = load(write_idefics3(tmp_path), model_impl="transformers", dtype="float32")
    assert worst_error(load_image_oracle(tmp_path), PROMPT, generate(model, PROMPT, 3)) < 5e-4


def test_the_fingerprint_follows_the_weights_and_the_code(checkpoint, heron, tmp_path):
    def fingerprint(folder, **settings):
        return load(folder, trust_remote_code=True, **settings).info.model.fingerprint

    first = fingerprint(heron)
    assert fingerprint(shutil.copytree(heron, tmp_path / "copy")) == first
    assert fingerprint(heron, max_model_len=48) == first
    code = heron / "modeling_heron.py"
    code.write_text(code.read_text().replace("scaling=0.3", "scaling=0.4"))
    assert fingerprint(heron) != first
    other = write_checkpoint(tmp_path / "other", "Gemma", seed=1, head_dim=16)
    assert fingerprint(other) != fingerprint(checkpoint("gemma")[0])


def test_random_weights_are_the_same_every_time(checkpoint, tmp_path):
    shutil.copy(checkpoint("fused experts, and values narrower than keys")[0] / "config.json", tmp_path)
    first, second = (generate(load(tmp_path, load_format="dummy"), PROMPT, 3) for _ in range(2))
    assert first == second and len(first.tokens) == 3
    assert len(set(first.logprobs[0].top_values)) > 1
