"""Times whole models with random weights: the worker's engine, and transformers' `generate`. Rates include prefill."""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.protocol.report_pb2 import Report
from tokenyard.worker.backends.cuda.gpu import Gpu
from tokenyard.worker.engine.sequence import Sequence
from tokenyard.worker.startup.build_engine import load_model

from .gpu_shapes import Scale


def time_engine(gpu: Gpu, config: dict[str, Any], scale: Scale, reproducible: bool) -> dict[str, float]:
    settings = WorkerSettings(
        device="cuda",
        load_format="dummy",
        reproducible=reproducible,
        max_num_seqs=scale.streams,
        max_num_batched_tokens=2 * scale.context,
    )
    reports: list[Report] = []
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        engine = load_model(folder, settings, Reporter(reports.append)).engine
    started = time.perf_counter() - start
    if warnings := [report.notice for report in reports if report.notice.startswith("Warning")]:
        raise SystemExit("\n".join(warnings))
    rng, vocab_size = random.Random(0), config["vocab_size"]

    def generate(streams: int, prompt: int, answer: int, **sampling: Any) -> None:
        for _ in range(streams):
            tokens = rng.choices(range(vocab_size), k=prompt)
            engine.scheduler.add(Sequence(None, tokens, prompt, prompt + answer, Sampling(**sampling), vocab_size))
        while engine.busy:
            if any(output.finish_reason == "error" for output in engine.step()):
                raise SystemExit("the logits were not finite")

    sampled = _rate(lambda: generate(1, scale.prompt, scale.answer, top_k=50, top_p=0.9), scale.answer, 1)
    return {"start": started, "sampled": sampled, **_workloads(lambda *each: generate(*each, temperature=0), scale, 3)}


def time_transformers(gpu: Gpu, config: dict[str, Any], scale: Scale) -> dict[str, float]:
    import transformers

    with gpu.place:
        model = transformers.AutoModelForCausalLM.from_config(transformers.LlamaConfig(**config), dtype=torch.bfloat16)

    def generate(streams: int, prompt: int, answer: int) -> None:
        ids = torch.randint(config["vocab_size"], (streams, prompt), device=gpu.place)
        options = {"max_new_tokens": answer, "min_new_tokens": answer, "do_sample": False, "pad_token_id": 0}
        model.eval().generate(ids, attention_mask=torch.ones_like(ids), **options).cpu()  # type: ignore[operator]

    return _workloads(generate, scale, 1)


def _workloads(generate: Callable[[int, int, int], None], scale: Scale, repeats: int) -> dict[str, float]:
    generate(scale.streams, scale.prompt, 2)
    generate(1, scale.context, 2)
    return {
        "one_stream": _rate(lambda: generate(1, scale.prompt, scale.answer), scale.answer, repeats),
        "many_streams": _rate(
            lambda: generate(scale.streams, scale.prompt, scale.answer), scale.streams * scale.answer, 1
        ),
        "first_token": 1 / _rate(lambda: generate(1, scale.context, 1), 1, 3),
    }


def _rate(work: Callable[[], None], tokens: int, repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return tokens / statistics.median(times)
