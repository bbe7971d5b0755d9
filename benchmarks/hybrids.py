"""A model with recurrent layers, on the CPU and with random weights: `python -m benchmarks.hybrids`.

The first table has the tokens that it takes from the prefix cache, beside a model that has only attention. Those depend
on no size, so both models are narrow. The second has its speed at the shapes of Qwen3.5-0.8B.
"""

import json
import random
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

from tests.support.engines import load, make_sequence, run
from tokenyard.common.host import usable_cores

from .limits import measure_machine
from .table import HEADER, Row, at_least

_SHAPES = {
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "linear_num_value_heads": 16,
    "vocab_size": 248320,
    "tie_word_embeddings": True,
}
_NARROW = _SHAPES | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "vocab_size": 1000}
_NARROW |= {"num_attention_heads": 2, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
_PROMPT, _ANSWER, _ROUNDS = 1024, 64, 3


def _load(architecture: str, shapes: dict[str, object], **settings):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(shapes | {"architectures": [architecture]}))
        return load(folder, load_format="dummy", max_model_len=16384, **settings)


def _text(rng: random.Random, least: int, most: int) -> list[int]:
    return rng.choices(range(1000), k=rng.randint(least, most))


def _conversation(model, drops_reasoning: bool) -> int:
    """A prompt ends by opening the answer. A template may then leave that out of the history, with the reasoning."""
    rng, cached, opening = random.Random(0), 0, [1, 2]
    history = _text(rng, 400, 400)
    for _ in range(20):
        history += _text(rng, 20, 200)
        (answer,) = run(model, [sequence := make_sequence(model, history + opening, rng.randint(50, 250))])
        history += answer.tokens[len(answer.tokens) // 2 :] if drops_reasoning else opening + answer.tokens
        cached += sequence.cached_tokens
    return cached


def _shared_system_prompt(model, at_once: bool) -> int:
    rng = random.Random(0)
    system = _text(rng, 1000, 1000)
    sequences = [make_sequence(model, system + _text(rng, 20, 200), 20) for _ in range(32)]
    for batch in [sequences] if at_once else ([each] for each in sequences):
        run(model, batch)
    return sum(each.cached_tokens for each in sequences)


def _cache_rows() -> list[Row]:
    workloads = {
        "20 turns": lambda model: _conversation(model, False),
        "20 turns, whose reasoning is dropped": lambda model: _conversation(model, True),
        "32 prompts with one system prompt, in turn": lambda model: _shared_system_prompt(model, False),
        "The same, all at once": lambda model: _shared_system_prompt(model, True),
    }
    rows = []
    for what, workload in workloads.items():
        hybrid, plain = (workload(_load(f"{name}ForCausalLM", _NARROW)) for name in ("Qwen3_5", "Qwen3"))
        rows.append(Row(what, f"{hybrid:,} tokens", f"only attention: {plain:,}", "", *at_least(hybrid / plain, 0.9)))
    return rows


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


@torch.no_grad()
def _speed_rows() -> list[Row]:
    model, prompt = (
        _load("Qwen3_5ForCausalLM", _SHAPES, enable_prefix_caching=False),
        _text(random.Random(0), _PROMPT, _PROMPT),
    )
    with torch.device("meta"):
        theirs = transformers.Qwen3_5ForCausalLM(config := transformers.Qwen3_5TextConfig(**_SHAPES))
    state = config.layer_types.count("linear_attention") * config.linear_num_value_heads * 128 * 128
    step_bytes = 2 * sum(each.numel() for each in theirs.parameters()) + 2 * 4 * state  # The state is written too.
    theirs.to_empty(device="cpu").tie_weights()
    for tensor in (*theirs.parameters(), *theirs.buffers()):
        tensor.uniform_(-0.05, 0.05)

    def ours(length: int, tokens: int) -> float:
        return _seconds(lambda: run(model, [make_sequence(model, prompt[:length], tokens, logprobs=None)]))

    def one_round() -> tuple[float, ...]:
        limit = step_bytes / measure_machine(usable_cores()).bytes_per_second
        their_prefill = _seconds(lambda: theirs(torch.tensor([prompt]), logits_to_keep=1))
        return limit, ours(32, 1 + _ANSWER), ours(32, 1), ours(_PROMPT, 1), their_prefill

    limit, whole, first, prefill, their_prefill = map(min, zip(*(one_round() for _ in range(_ROUNDS)), strict=True))
    step = (whole - first) / _ANSWER
    return [
        Row(
            "Decoding, one stream",
            f"{1 / step:.1f} tokens/s",
            "",
            f"{1 / limit:.1f} tokens/s",
            *at_least(limit / step, 0.75),
        ),
        Row(
            f"Prefill of {_PROMPT:,}",
            f"{prefill:.1f} s",
            f"transformers: {their_prefill:.1f} s",
            "",
            *at_least(their_prefill / prefill, 1),
        ),
    ]


def main() -> None:
    for rows in (_cache_rows, _speed_rows):
        print(HEADER, *rows(), "", sep="\n", flush=True)


if __name__ == "__main__":
    main()
