"""What an FP8 KV cache costs and gains on SmolLM2, on the CPU: `python -m benchmarks.fp8_cache`.

Perplexity is over the help texts that come with Python, in stretches of 2,048 tokens. The two caches take turns.
"""

import math
import time

from tests.support.engines import load, make_sequence, run

from .divergence import help_text_tokens
from .workloads import model_folder

_STRETCH, _STRETCHES = 2048, 4
_CONTEXT, _ANSWER, _ROUNDS = 4096, 64, 5


def _perplexity(model, tokens: list[int]) -> float:
    logprobs = []
    for start in range(0, _STRETCHES * _STRETCH, _STRETCH):
        scored = make_sequence(model, tokens[start : start + _STRETCH], 1, prompt_logprobs=0)
        scored.unscored = _STRETCH - 1
        model.engine.scheduler.add(scored)
        while model.engine.busy:
            logprobs += [each.chosen for output in model.engine.step() for each in output.scores or ()]
    return math.exp(-sum(logprobs) / len(logprobs))


def _seconds(model, prompt: list[int], tokens: int) -> float:
    start = time.perf_counter()
    run(model, [make_sequence(model, prompt, tokens, logprobs=None)])
    return time.perf_counter() - start


def main() -> None:
    tokens = help_text_tokens(model_folder())
    models = {
        kind: load(model_folder(), kv_cache_dtype=kind, kv_cache_memory_bytes=1 << 30) for kind in ("auto", "fp8")
    }
    prompt = tokens[-_CONTEXT:]
    prefill = {kind: _seconds(model, prompt, 1) for kind, model in models.items()}
    rounds = [
        {kind: _seconds(model, prompt, 1 + _ANSWER) - _seconds(model, prompt, 1) for kind, model in models.items()}
        for _ in range(_ROUNDS)
    ]
    print(f"| Cache | Tokens in 1 GiB | Perplexity | Prefill of {_CONTEXT:,} | Decoding then |\n|---|---|---|---|---|")
    for kind, model in models.items():
        rate, held = _ANSWER / min(each[kind] for each in rounds), model.summary.rpartition(" ")[2]
        print(f"| `{kind}` | {held} | {_perplexity(model, tokens):.3f} | {prefill[kind]:.1f} s | {rate:.0f} tokens/s |")


if __name__ == "__main__":
    main()
