"""What a long context takes when windowed layers free their blocks: `python -m benchmarks.windows`.

SmolLM2's weights run with Gemma 3's pattern: five layers with a window of 512 to each full one. Each variant runs in a
fresh process, with the smallest KV cache that holds the context. It answers twice, once from the prefix cache.
"""

import contextlib
import json
import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple
from unittest import mock

import psutil

from tests.support.engines import Answer, load, make_sequence, run
from tokenyard.common.units import ceil_div, format_bytes
from tokenyard.worker.cache.groups import one_group
from tokenyard.worker.startup import memory_plan

from .workloads import model_folder

_CONTEXT, _ANSWER = 8192, 32
_OVERRIDES = {
    "architectures": ["MistralForCausalLM"],
    "sliding_window": 512,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 5,
}


class _Result(NamedTuple):
    answers: list[Answer]
    cached_tokens: int
    resident_bytes: int


def _measure(frees: bool) -> _Result:
    settings = {"hf_overrides": json.dumps(_OVERRIDES), "max_model_len": _CONTEXT}
    keeping = mock.patch.object(memory_plan, "group_layers", lambda specs, *_: one_group(len(specs)))
    with contextlib.nullcontext() if frees else keeping:
        groups = load(model_folder(), **settings).engine.scheduler.cache.groups
        blocks = ceil_div(groups.blocks_for(_CONTEXT), len(groups))
        model = load(model_folder(), num_gpu_blocks_override=blocks, **settings)
    prompt = random.Random(0).choices(range(1000), k=_CONTEXT - _ANSWER)
    run(model, [make_sequence(model, prompt[:-257:-1], 1)])  # So that a step's own buffers are resident already.
    before = psutil.Process().memory_info().rss
    first, again = (make_sequence(model, prompt, _ANSWER) for _ in range(2))
    answers = [*run(model, [first]), *run(model, [again])]
    return _Result(answers, again.cached_tokens or 0, psutil.Process().memory_info().rss - before)


def main() -> None:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        kept, freed = pool.map(_measure, (False, True))
    print(f"| A context of {_CONTEXT:,} tokens | Growth of resident memory | From the prefix cache |\n|---|---|---|")
    for name, result in (("Every layer keeps every token", kept), ("Windowed layers free their blocks", freed)):
        size = f"{format_bytes(result.resident_bytes)}, {result.resident_bytes / kept.resident_bytes:.2f}×"
        print(f"| {name} | {size} | {result.cached_tokens:,} tokens |")
    if any(answer != kept.answers[0] for answer in (*kept.answers, *freed.answers)):
        raise SystemExit("The answers' tokens or logprobs differ.")
    print("\nAll four answers have the same tokens and logprobs, bit for bit.")


if __name__ == "__main__":
    main()
