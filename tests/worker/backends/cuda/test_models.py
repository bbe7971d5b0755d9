"""Tiny models through the whole back end: self-test, tuning, graphs, and two steps in flight."""

import contextlib
import functools
import shutil
from pathlib import Path

import pytest
import torch

from tests.support import families
from tests.support.checkpoints import edit_json, load_oracle, worst_error, write_checkpoint
from tests.support.engines import generate, load, make_sequence, random_tokens, run
from tests.support.quantized import quantize, twin_of_converted
from tests.support.scenarios import LONG_PROMPT
from tests.worker import test_reproducible as common
from tests.worker.cache.test_windows import keeping_everything
from tests.worker.models.test_families import GRANITE
from tokenyard.common.lifecycle.reporter import Reporter

SMALL = {"hidden_size": 72, "intermediate_size": 88, "num_attention_heads": 4, "head_dim": 64}
WINDOWED = {"use_sliding_window": True, "sliding_window": 50, "max_window_layers": 1}
CASES = {
    "llama": ("Llama", SMALL | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "qwen2": ("Qwen2", SMALL | {"num_attention_heads": 3, "num_key_value_heads": 1}),
    "qwen3": ("Qwen3", SMALL | WINDOWED | {"num_attention_heads": 2, "num_key_value_heads": 1}),
    "mistral": ("Mistral", SMALL | {"head_dim": 128, "num_attention_heads": 2, "sliding_window": 200}),
    "granite": ("Granite", SMALL | GRANITE),
    "phi3": ("Phi3", SMALL | {"pad_token_id": None, "partial_rotary_factor": 0.75}),
}
SPARSE = {
    "hidden_size": 64,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "num_experts_per_tok": 2,
}
PER_LAYER = {"hidden_size_per_layer_input": 16}
EARLY_SCALING = families.YARN | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.3}
SHORT_CASES = {
    "mixtral": ("Mixtral", SPARSE | {"num_local_experts": 3, "intermediate_size": 40}),
    "qwen3-moe": ("Qwen3Moe", SPARSE | {"num_experts": 5, "moe_intermediate_size": 24}),
    "minimax-m2": (
        "MiniMaxM2",
        SPARSE | {"num_local_experts": 4, "intermediate_size": 64, "partial_rotary_factor": 0.5},
    ),
    "gemma4, small": ("Gemma4", families.CASES["gemma4, small"][1] | families.WHOLE | families.WIDER_HEADS | PER_LAYER),
    "ministral3": ("Ministral3", families.MINISTRAL | families.WHOLE | {"rope_parameters": EARLY_SCALING}),
    **families.QUANTIZABLE,
}
PROMPT = random_tokens(262)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    cases = CASES | SHORT_CASES
    return functools.cache(
        lambda case: write_checkpoint(tmp_path_factory.mktemp(case), cases[case][0], **cases[case][1])
    )


def load_on_gpu(folder, **settings):
    """A fallback is a failure."""
    reports = []
    settings = {"device": "cuda", "max_num_seqs": 6, "max_num_batched_tokens": 128} | settings
    model = load(folder, Reporter(reports.append), **settings)
    assert [report.notice for report in reports if "Warning" in report.notice] == []
    assert model.info.model.backend.startswith("cuda (")
    return model


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.2), ("float16", 0.03)])
def test_tokens_and_logprobs_match_transformers(gpu, checkpoint, case, dtype, tolerance):
    oracle = load_oracle(checkpoint(case))
    answer = generate(load_on_gpu(checkpoint(case), dtype=dtype), PROMPT)
    assert worst_error(oracle, PROMPT, answer) < tolerance
    if dtype == "float16":  # Each token is transformers' greedy choice, unless two are closer than its rounding.
        logits = oracle(torch.tensor([PROMPT + answer.tokens[:-1]]), logits_to_keep=len(answer.tokens)).logits[0]
        assert (logits.amax(1) - logits[range(len(logits)), answer.tokens]).max() < 0.005


def check_alone_and_in_a_batch(model, oracle):
    """The prompts are short, since in a long one rounding would tip some near tie between two experts."""
    prompts = [PROMPT[:length] for length in (12, 1, 5)]
    answers = [generate(model, prompt, 4) for prompt in prompts]
    assert max(worst_error(oracle, *pair) for pair in zip(prompts, answers, strict=True)) < 0.03
    assert run(model, [make_sequence(model, prompt, 4) for prompt in [PROMPT[:120], *prompts]])[1:] == answers


@pytest.mark.parametrize("case", SHORT_CASES)
def test_experts_and_other_kinds_of_attention_match_transformers_and_repeat_in_a_batch(gpu, checkpoint, case):
    model = load_on_gpu(checkpoint(case), dtype="float16")
    assert model.runner.graphs
    check_alone_and_in_a_batch(model, load_oracle(checkpoint(case)))


def test_a_quantized_checkpoint_matches_its_formats_own_library(gpu, checkpoint, tmp_path):
    overrides = {"k_proj": None, "w2": {"bits": 8}, r"\.gate$": {}, "lm_head": {}}
    folder, twin = quantize(checkpoint("minimax-m2"), tmp_path, "gptq", sym=False, desc_act=True, overrides=overrides)
    check_alone_and_in_a_batch(load_on_gpu(folder, dtype="float16"), load_oracle(twin))


@pytest.mark.parametrize("method", ["fp8", "int4"])
def test_a_checkpoint_that_is_quantized_as_it_loads_matches_its_rounded_weights(gpu, tmp_path, method):
    folder = write_checkpoint(tmp_path / "plain", "Llama", **SMALL | {"hidden_size": 64, "tie_word_embeddings": True})
    oracle = load_oracle(twin_of_converted(folder, tmp_path / "twin", method))
    check_alone_and_in_a_batch(load_on_gpu(folder, dtype="float16", quantization=method), oracle)


@pytest.mark.parametrize(("case", "format"), [("gpt-oss", "gpt-oss"), ("deepseek", "modelopt")])
def test_4_bit_floats_with_an_fp8_cache_agree_with_the_cpu_and_repeat(gpu, checkpoint, tmp_path, case, format):
    folder, settings = quantize(checkpoint(case), tmp_path, format)[0], {"dtype": "float16", "kv_cache_dtype": "fp8"}
    model, prompt = load_on_gpu(folder, **settings), PROMPT[:3]
    answer, on_cpu = generate(model, prompt, 3), generate(load(folder, **settings), prompt, 1)
    assert answer.logprobs[0].top_values == pytest.approx(on_cpu.logprobs[0].top_values, abs=0.06)
    assert run(model, [make_sequence(model, each, 3) for each in (PROMPT[:70], prompt)])[1] == answer


@pytest.mark.parametrize("options", [{"quant_method": "fp8"}, {"quant_method": "awq", "group_size": 32}], ids=str)
def test_random_quantized_weights_pass_the_self_test(gpu, checkpoint, tmp_path, options):
    edit_json(Path(shutil.copy(checkpoint("minimax-m2") / "config.json", tmp_path)), quantization_config=options)
    assert generate(load_on_gpu(tmp_path, load_format="dummy"), PROMPT[:5], 2).finish_reason == "length"


def test_windowed_layers_free_their_blocks_and_change_no_bit(gpu, checkpoint):
    def answers(model):
        first, again = (make_sequence(model, LONG_PROMPT, 20) for _ in range(2))
        return run(model, [first, make_sequence(model, PROMPT[:70], 30)]), run(model, [again]), again.cached_tokens

    folder = checkpoint("qwen3")  # Of its two layers, one needs only 21 of the context's 64 blocks.
    tight = load_on_gpu(folder, num_gpu_blocks_override=46, max_model_len=1024)
    assert answers(tight) == answers(keeping_everything(folder, load_on_gpu))


def test_cublas_takes_small_products_only_without_reproducibility(gpu, checkpoint):
    plain, fast = (
        load_on_gpu(checkpoint("llama"), enforce_eager=True),
        load_on_gpu(checkpoint("llama"), reproducible=False),
    )
    assert "not reproducible" in fast.info.model.backend and "reproducible" not in plain.info.model.backend
    assert fast.info.model.fingerprint != plain.info.model.fingerprint
    assert worst_error(load_oracle(checkpoint("llama")), PROMPT, generate(fast, PROMPT)) < 0.2
    with Watched() as watched:
        generate(plain, PROMPT[:20])
    assert not watched.names & {"mm", "matmul", "__matmul__"}


class Watched(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_function__(self, function, types, arguments=(), options=None):
        self.names.add(function.__name__)
        return function(*arguments, **options or {})


@contextlib.contextmanager
def never_waiting(gpu):
    if gpu.place.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    waits = gpu.waits
    with Watched() as watched:
        yield
    assert gpu.waits == waits and not watched.names & {"cpu", "numpy", "item", "tolist", "__int__", "__bool__"}


def test_a_launch_never_waits_and_the_next_starts_before_its_tokens_are_read(gpu, checkpoint):
    folder = checkpoint("qwen3")
    with torch.device("meta"):  # A tensor that is made without naming its device would be of no use.
        model = load_on_gpu(folder)
        runner, events = model.runner, []
        launch, forward = runner.launch, runner._forward

        def watched_launch(step, masks):
            events.append("launch")
            with never_waiting(gpu):
                wait = launch(step)
            return lambda: (events.append("read"), wait())[1]

        runner.launch, runner._forward = watched_launch, lambda batch: (events.append("python"), forward(batch))[1]
        run(model, [make_sequence(model, PROMPT[:9], 3, top_k=5, temperature=1) for _ in range(3)])
    assert events == ["launch", "launch", "read", "launch", "read", "read"]


@pytest.fixture(scope="module")
def loader(gpu, checkpoint):
    return functools.partial(load_on_gpu, checkpoint("qwen3"), max_model_len=304)


@pytest.fixture(scope="module")
def plain(loader):
    return common.one_by_one(loader(enable_prefix_caching=False, enforce_eager=True))


@pytest.fixture
def has_state():
    return False


test_in_a_batch_at_any_chunk_size = common.test_in_a_batch_at_any_chunk_size
test_from_the_prefix_cache = common.test_from_the_prefix_cache
test_after_preemption = common.test_after_preemption
test_resumed_from_the_tokens_so_far = common.test_resumed_from_the_tokens_so_far


@pytest.mark.parametrize("enforce_eager", [False, True])
def test_a_short_turn_on_a_block_that_another_sequence_fills_in_the_same_step(loader, enforce_eager):
    prompts = [PROMPT[:33], [*PROMPT[:32], 5, 6, 7]]
    model = loader(max_num_batched_tokens=30, enforce_eager=enforce_eager)
    for first in range(4):  # The emulator runs the two in either order, from one launch to the next.
        order = [[first, *prompt[1:]] for prompt in prompts[:: (-1) ** first]]
        sequences = [make_sequence(model, prompt, 2) for prompt in order]
        together = run(model, sequences)
        assert sequences[1].cached_tokens == 32
        assert together == [generate(model, prompt, 2) for prompt in order]


def test_a_padded_step_beyond_the_graphs_changes_no_bit(loader):
    model = loader(max_num_batched_tokens=700, enable_prefix_caching=False)
    sequences = [make_sequence(model, PROMPT, 2), make_sequence(model, PROMPT[::-1], 2)]
    assert run(model, sequences)[0] == generate(model, PROMPT, 2)


def test_with_drafts_in_a_graph(loader, plain):
    model = loader(max_num_seqs=32, max_num_batched_tokens=512)
    model.engine._runner.depth = 1  # A draft needs the last token.
    common.test_with_drafts_that_are_partly_wrong(lambda: model, plain)
