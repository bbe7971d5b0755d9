"""Speculative against plain decoding, on the worker's engine: `python -m benchmarks.speculation`.

Two engines answer each request together, a few tokens in turn, so that the machine's noise hits both. They swap roles
for each request, since one's weights may lie better in memory. Times include the prompts. Tokens must be equal.
"""

import argparse
import time
from typing import NamedTuple

from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.worker.engine.sequence import Sequence
from tokenyard.worker.startup.build_engine import load_model

from .speculation_prompts import COPIES, EDITS, OTHERS
from .table import Row, at_least
from .workloads import LARGER_MODEL, MODEL

_SILENT = Reporter(lambda report: None)
_TOKENS_A_TURN = 16
_SECONDS_TO_SETTLE = 0.003  # The other engine's threads spin for a moment before they sleep.


class _Stopwatch:
    """It stands still while the other engine has its turn. The speculator must see no pause either."""

    def __init__(self) -> None:
        self.seconds = self._start = 0.0

    def __call__(self) -> float:
        return self.seconds + time.perf_counter() - self._start

    def __enter__(self) -> None:
        time.sleep(_SECONDS_TO_SETTLE)
        self._start = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        self.seconds = self()


class _Result(NamedTuple):
    tokens: int
    plain_seconds: float
    seconds: float
    drafted: int
    right: int

    @property
    def speed(self) -> float:
        return self.plain_seconds / self.seconds

    def row(self, what: str, target: float | None = None) -> Row:
        ours = f"{self.tokens / self.seconds:.0f} tokens/s, {self.right} of {self.drafted} draft tokens accepted"
        verdict = at_least(self.speed, target) if target else (f"{self.speed:.2f}×", "none", "")
        return Row(what, ours, f"plain: {self.tokens / self.plain_seconds:.0f} tokens/s", "", *verdict)


class _Race:
    def __init__(self, model: str, show: bool, **speculation: str) -> None:
        common = {
            "device": "cpu",
            "enable_prefix_caching": False,
            "max_model_len": 1024,
            "num_gpu_blocks_override": 256,
        }
        loaded = [load_model(model, WorkerSettings(**common, **own), _SILENT) for own in (speculation, {})]
        self._engines, self._info, self._show = [each.engine for each in loaded], loaded[0].info, show
        self._speculator, self._watches = self._engines[0].speculator, (_Stopwatch(), _Stopwatch())
        self._speculator.clock = self._watches[1]
        self._tokenizer = load_tokenizer(model, _SILENT)
        self._answer(["Hello."], 4, 0)

    def run(self, prompts: list[str], most: int, temperature: float, streams: int = 1) -> _Result:
        before = self._totals()
        batches = [prompts[first : first + streams] for first in range(0, len(prompts), streams)]
        tokens = sum(self._answer(batch, most, temperature) for batch in batches)
        return _Result(tokens, *(now - then for now, then in zip(self._totals(), before, strict=True)))

    def _totals(self) -> list[float]:
        return [*(watch.seconds for watch in self._watches), *self._speculator.counts[1:]]

    def _answer(self, prompts: list[str], most: int, temperature: float) -> int:
        self._engines.reverse()
        self._engines[0].speculator, self._engines[1].speculator = None, self._speculator
        plain, drafting = ([self._sequence(*each, most, temperature) for each in enumerate(prompts)] for _ in range(2))
        lanes = list(zip(self._engines, self._watches, (plain, drafting), strict=True))
        for engine, _, sequences in lanes:
            for sequence in sequences:
                engine.scheduler.add(sequence)
        for goal in range(_TOKENS_A_TURN, most + _TOKENS_A_TURN, _TOKENS_A_TURN):
            for engine, watch, sequences in lanes:
                with watch:
                    while any(not s.finished and len(s.tokens) - s.prompt_length < goal for s in sequences):
                        engine.step()
        if [each.tokens for each in plain] != [each.tokens for each in drafting]:
            raise SystemExit(f"speculation changed an answer to {prompts!r}")
        answers = [each.tokens[each.prompt_length :] for each in plain]
        if self._show:
            print(*(repr(self._tokenizer.decode(answer)) for answer in answers), sep="\n")
        return sum(map(len, answers))

    def _sequence(self, seed: int, prompt: str, most: int, temperature: float) -> Sequence:
        chat = [{"role": "user", "content": prompt}]
        text = self._tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        ids, info = self._tokenizer.encode(text, add_special_tokens=False), self._info
        sampling, stops = Sampling(temperature=temperature, seed=seed), frozenset(info.eos_token_ids)
        return Sequence(None, ids, len(ids), len(ids) + most, sampling, info.model.vocab_size, stops)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("ngram", "draft_model"))
    parser.add_argument("--show", action="store_true", help="print the answers too")
    options = parser.parse_args()
    if options.only != "draft_model":
        race = _Race(MODEL, options.show, spec_method="ngram")
        print(race.run(COPIES, 256, 0).row("N-gram speculation, one stream that copies its prompt", 1.8))
        print(race.run(EDITS, 256, 0).row("N-gram speculation, one stream that edits its prompt", 1.8))
        # Greedy, so small a model falls into loops, which would flatter the lookup.
        print(race.run(OTHERS, 160, 0.8).row("N-gram speculation, one stream of other text", 0.97))
        print(race.run(OTHERS * 2, 96, 0.8, len(OTHERS)).row("N-gram speculation, 8 streams of other text", 0.97))
    if options.only != "ngram":
        race = _Race(LARGER_MODEL, options.show, spec_model=MODEL)
        print(race.run(OTHERS[:6], 128, 0).row("SmolLM2-135M drafting for 360M, one stream of other text, greedy"))


if __name__ == "__main__":
    main()
