"""What LoRA adapters cost on SmolLM2, through HTTP: `python -m benchmarks.adapters`.

16 streams each send 32 random tokens and get 128. Eight random adapters of rank 16 change every linear of every block.
The baseline is a second server, which has no adapters. They take turns, and the median of the turns' ratios counts.
"""

import argparse
import http.client
import json
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlsplit

from tests.support.random_adapters import write_adapter

from .local_server import local_server
from .table import HEADER, Row, at_least
from .workloads import MODEL, Workload, model_folder

_WORKLOAD, _ADAPTERS, _RANK = Workload(streams=16, prompt_tokens=32, output_tokens=128), 8, 16


def _rate(url: str, models: list[str]) -> float:
    def stream(index: int, prompt: list[int]) -> None:
        body = {"model": models[index % len(models)], "prompt": prompt, "max_tokens": _WORKLOAD.output_tokens}
        connection = http.client.HTTPConnection(urlsplit(url).netloc)
        connection.request(
            "POST", "/v1/completions", json.dumps(body | {"temperature": 0, "ignore_eos": True, "stream": True})
        )
        if b'"finish_reason":"length"' not in (events := connection.getresponse().read()):
            raise SystemExit(f"a request failed: {events[-300:].decode()}")

    prompts, start = _WORKLOAD.prompts(), time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        list(pool.map(stream, range(len(prompts)), prompts))
    return _WORKLOAD.rate(time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=9)
    options, names = parser.parse_args(), [f"adapter{number}" for number in range(_ADAPTERS)]
    with tempfile.TemporaryDirectory() as folder:
        modules = [
            f"--lora-modules={name}={write_adapter(model_folder(), Path(folder, name), seed, _RANK, spread=0.01)}"
            for seed, name in enumerate(names)
        ]
        with local_server(MODEL, "--device=cpu") as plain, local_server(MODEL, "--device=cpu", *modules) as adapted:
            contenders = (plain.url, [MODEL]), (adapted.url, names), (adapted.url, [MODEL])
            _, *turns = ([_rate(*each) for each in contenders] for _ in range(1 + options.turns))
    rates = [statistics.median(each) for each in zip(*turns, strict=True)]
    print(HEADER)
    for place, what, target in (1, f"on {_ADAPTERS} adapters of rank {_RANK}", 0.85), (2, "on none of them", 0.98):
        ratio, baseline = statistics.median(turn[place] / turn[0] for turn in turns), f"{rates[0]:.0f} tokens/s"
        print(Row(f"16 streams {what}", f"{rates[place]:.0f} tokens/s", baseline, "", *at_least(ratio, target)))


if __name__ == "__main__":
    main()
