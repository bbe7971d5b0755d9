"""Times whole models with random weights: the worker's engine, the three services, and transformers' `generate`.

Rates include prefill.
"""

import json
import random
import statistics
import tempfile
import time
import urllib.request
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from tests.support.checkpoints import write_checkpoint
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.protocol.report_pb2 import Report
from tokenyard.worker.backends.cuda.gpu import Gpu
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.sequence import Sequence
from tokenyard.worker.startup.build_engine import load_model

from .gpu_shapes import Config, Scale
from .local_server import local_server

_TURN = 16  # New tokens after a long cached prefix, as an agent sends them.


def time_engine(config: Config, scale: Scale, reproducible: bool) -> dict[str, float]:
    sizes = {"max_num_seqs": scale.streams, "max_num_batched_tokens": 2 * scale.context}
    settings = WorkerSettings(device="cuda", load_format="dummy", reproducible=reproducible, **sizes)
    reports: list[Report] = []
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        model = load_model(folder, settings, Reporter(reports.append))
    figures = {"start": time.perf_counter() - start}
    if warnings := [report.notice for report in reports if report.notice.startswith("Warning")]:
        raise SystemExit("\n".join(warnings))
    driver = _Driver(model.engine, config["vocab_size"])

    sampled = _seconds(lambda: driver.generate(1, scale.prompt, scale.answer, top_k=50, top_p=0.9), 1)
    figures |= {"sampled": scale.answer / sampled, **_workloads(driver.generate, scale, 3)}
    if model.info.model.max_model_len > scale.long_context + _TURN:
        driver.generate(1, 1, 1, prefix := driver.tokens(scale.long_context))
        figures["short_turn"] = 1000 * _seconds(lambda: driver.generate(1, _TURN, 1, prefix), 3)
    return figures | {"mixed_step": 1000 * driver.time_mixed_step(scale)}


class _Driver:
    def __init__(self, engine: Engine, vocab_size: int) -> None:
        self._engine, self._vocab_size, self._rng = engine, vocab_size, random.Random(0)

    def tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(self._vocab_size), k=count)

    def generate(
        self, streams: int, prompt: int, answer: int, prefix: list[int] | None = None, **sampling: Any
    ) -> None:
        for _ in range(streams):
            self._add((prefix or []) + self.tokens(prompt), answer, sampling or {"temperature": 0})
        while self._engine.busy:
            self._step()

    def time_mixed_step(self, scale: Scale) -> float:
        """A quarter of the streams decode, and each step also takes in a new prompt."""
        for _ in range(scale.streams // 4 + 1):
            self._add(self.tokens(1), scale.answer, {"temperature": 0})
        return _seconds(lambda: (self._add(self.tokens(scale.prompt), 1, {}), self._step()), scale.answer // 2)

    def _add(self, tokens: list[int], answer: int, sampling: dict[str, Any]) -> None:
        length = len(tokens)
        self._engine.scheduler.add(
            Sequence(None, tokens, length, length + answer, Sampling(**sampling), self._vocab_size)
        )

    def _step(self) -> None:
        if any(output.finish_reason == "error" for output in self._engine.step()):
            raise SystemExit("the logits were not finite")


def time_server(config: Config, scale: Scale) -> dict[str, float]:
    """Over HTTP, with a tokenizer of single bytes, which leaves most of the model's vocabulary without text."""
    rng, flags = random.Random(0), ["--device=cuda", "--load-format=dummy", "--served-model-name=model"]
    flags += [f"--max-num-seqs={scale.streams}", f"--max-num-batched-tokens={2 * scale.context}"]
    with tempfile.TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), "Llama")
        Path(folder, "model.safetensors").unlink()
        Path(folder, "config.json").write_text(json.dumps(config))
        start = time.perf_counter()
        with local_server(folder, *flags) as server, ThreadPoolExecutor(scale.streams) as pool:
            started = time.perf_counter() - start

            def complete(prompt: int, answer: int) -> None:
                body = {"model": "model", "prompt": rng.choices(range(256), k=prompt), "max_tokens": answer}
                data = json.dumps(body | {"temperature": 0, "ignore_eos": True}).encode()
                request = urllib.request.Request(
                    f"{server.url}/completions", data, {"Content-Type": "application/json"}
                )
                with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
                    if json.load(response)["usage"]["completion_tokens"] != answer:
                        raise SystemExit("an answer ended early")

            def generate(streams: int, prompt: int, answer: int) -> None:
                list(pool.map(complete, [prompt] * streams, [answer] * streams))

            return {"start": started, **_workloads(generate, scale, 3)}


def time_transformers(gpu: Gpu, config: Config, scale: Scale) -> dict[str, float]:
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
    many = _seconds(lambda: generate(scale.streams, scale.prompt, scale.answer), 1)
    return {
        "one_stream": scale.answer / _seconds(lambda: generate(1, scale.prompt, scale.answer), repeats),
        "many_streams": scale.streams * scale.answer / many,
        "first_token": 1000 * _seconds(lambda: generate(1, scale.context, 1), 3),
    }


def _seconds(work: Callable[[], object], repeats: int) -> float:
    """The median."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
