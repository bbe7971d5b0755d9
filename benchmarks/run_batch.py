"""`tokenyard run-batch` against the engine alone, on the same requests: `python -m benchmarks.run_batch`.

The requests are short chats, on which the services' cost for each request weighs most. The engine gets the token ids
that run-batch's prompts had, all at once, in this process. Loading the model counts for neither.
"""

import argparse
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenyard.cli.arguments.flags import to_arguments
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.engine.sequence import Sequence
from tokenyard.worker.startup.build_engine import load_model

from .table import Row, at_least
from .workloads import MODEL, VOCAB_SIZE, model_folder

_TARGET = 0.9
_WORDS = "oak elm ash pine river stone cloud field light house north small green quiet under over with from".split()  # noqa: SIM905

Tokens = tuple[list[int], list[int]]  # A request's prompt and its answer.


def _write_requests(path: Path, lines: int, words: int, tokens: int) -> None:
    with path.open("w") as file:
        for number in range(lines):
            messages = [{"role": "user", "content": " ".join(random.choices(_WORDS, k=words))}]
            body = {"messages": messages, "max_tokens": tokens, "temperature": 0}
            body |= {"ignore_eos": True, "return_token_ids": True}
            print(json.dumps({"custom_id": str(number), "url": "/v1/chat/completions", "body": body}), file=file)


def _time_run_batch(requests: Path, results: Path, settings: WorkerSettings) -> tuple[float, list[Tokens]]:
    command = [sys.executable, "-m", "tokenyard", "run-batch", MODEL, "-i", requests, "-o", results]
    log = subprocess.check_output([*command, *to_arguments(settings), "--log-format=json"], text=True)
    if (summary := json.loads(log.splitlines()[-1]))["failed"]:
        raise SystemExit(f"run-batch did not do the work: {log}")
    bodies = (json.loads(line)["response"]["body"] for line in results.read_bytes().splitlines())
    return summary["seconds"], [(body["prompt_token_ids"], body["choices"][0]["token_ids"]) for body in bodies]


def _time_engine(work: list[Tokens], settings: WorkerSettings) -> float:
    engine = load_model(MODEL, settings, Reporter(lambda report: None)).engine
    greedy, start = Sampling(temperature=0), time.perf_counter()
    sequences = [Sequence(None, [*ids], len(ids), len(ids + answer), greedy, VOCAB_SIZE) for ids, answer in work]
    for sequence in sequences:
        engine.scheduler.add(sequence)
    while engine.busy:
        engine.step()
    seconds = time.perf_counter() - start
    if [list(each.tokens) for each in sequences] != [ids + answer for ids, answer in work]:
        raise SystemExit("the engine gave other answers, so it did not do the same work")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, default=10_000)
    parser.add_argument("--words", type=int, default=8, help="in each message")
    parser.add_argument("--tokens", type=int, default=8, help="in each answer")
    parser.add_argument("--turns", type=int, default=1, help="for each contender; the median counts")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--cpu-threads", type=int)
    options = parser.parse_args()
    settings = WorkerSettings(device=options.device, cpu_threads=options.cpu_threads)
    model_folder()
    ours, alone = [], []
    with tempfile.TemporaryDirectory() as folder:
        _write_requests(requests := Path(folder, "in.jsonl"), options.lines, options.words, options.tokens)
        for _ in range(options.turns):
            seconds, work = _time_run_batch(requests, Path(folder, "out.jsonl"), settings)
            ours.append(options.lines / seconds)
            alone.append(options.lines / _time_engine(work, settings))
    rate, own_rate = statistics.median(ours), statistics.median(alone)
    what = f"`run-batch`, {options.lines:,} chats of {len(work[0][0])} in and {options.tokens} out"
    baseline = f"the engine alone: {own_rate:.1f} lines/s"
    print(Row(what, f"{rate:.1f} lines/s", baseline, "", *at_least(rate / own_rate, _TARGET)))


if __name__ == "__main__":
    main()
