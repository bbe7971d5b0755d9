"""One stream on each kind of quantized weights against 16-bit ones, on the CPU: `python -m benchmarks.quantized`.

It times the worker's engine alone. The models take turns, and each figure is the median of five.
"""

import json
import random
import statistics
import tempfile
import time
from pathlib import Path

from tests.support.engines import generate, load
from tests.support.quantized import quantize
from tests.support.servers import SMOL, Processes
from tokenyard.worker.checkpoint.quantized.on_load import METHODS

from .divergence import Divergence, our_predictions
from .downloads import download

_FORMATS = {
    "GPTQ, 4 bits in groups of 64": ("gptq", {"group_size": 64}),
    "GPTQ, 8 bits in groups of 64": ("gptq", {"group_size": 64, "bits": 8}),
    "FP8 by channel": ("fp8", {"strategy": "channel"}),
}
_PROMPT, _ANSWER, _REPEATS = 32, 128, 5


def _peak_memory(model: Path, *flags: str) -> int:
    """Of a worker that is ready, in MiB."""
    with Processes() as processes:
        (worker := processes.start("worker", model, *flags)).expect("is ready")
        return worker.peak_memory()


def _without_weights(folder: Path, scratch: Path) -> int:
    config = json.loads((folder / "config.json").read_text()) | {"num_hidden_layers": 1, "vocab_size": 64}
    (scratch / "config.json").write_text(
        json.dumps(config | {"hidden_size": 18, "head_dim": 64, "intermediate_size": 8})
    )
    return _peak_memory(scratch, "--load-format=dummy")


def main() -> None:
    plain = download(SMOL)
    with tempfile.TemporaryDirectory() as scratch:
        cases: dict[str, tuple[Path, str | None]] = {"bfloat16": (plain, None)}
        for index, (name, (kind, options)) in enumerate(_FORMATS.items()):
            cases[name] = quantize(plain, Path(scratch, str(index)), kind, **options)[0], None
        cases |= {f"`--quantization {method}`": (plain, method) for method in METHODS}
        empty = _without_weights(plain, Path(scratch))
        memory = {
            name: _peak_memory(folder, f"--quantization={method}") - empty for name, (folder, method) in cases.items()
        }
        models = {name: load(folder, quantization=method) for name, (folder, method) in cases.items()}
    divergence = Divergence(plain)
    distances = {
        name: divergence.of(our_predictions(plain, quantization=method))
        for name, (folder, method) in cases.items()
        if folder == plain
    }
    rates: dict[str, list[float]] = {name: [] for name in models}
    for repeat in range(_REPEATS):
        for name, model in models.items():
            prompt, start = random.Random(repeat).choices(range(1000), k=_PROMPT), time.perf_counter()
            generate(model, prompt, _ANSWER, logprobs=None)
            rates[name].append(_ANSWER / (time.perf_counter() - start))
    print(f"On {models['bfloat16'].info.model.backend}. Memory is a worker's peak, less {empty} MiB with no weights.\n")
    print("| Weights | One stream | Memory | KL divergence |\n|---|---|---|---|")
    for name, own in rates.items():
        rate, base = statistics.median(own), statistics.median(rates["bfloat16"])
        distance = f"{distances[name]:.2g}" if name in distances else ""
        size = f"{memory[name]} MiB, {memory[name] / memory['bfloat16']:.2f}×"
        print(f"| {name} | {rate:.0f} tokens/s, {rate / base:.2f}× | {size} | {distance} |")


if __name__ == "__main__":
    main()
