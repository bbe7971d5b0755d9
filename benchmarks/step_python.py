"""The worker's Python for one decode step, with a device that does nothing: `python -m benchmarks.step_python`.

It counts processor time for scheduling, the step's arrays, reading results, and the frame down to its bytes.
"""

import argparse
import cProfile
import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from tokenyard.common.net.tracing import Tracer
from tokenyard.protocol.worker_pb2 import RequestBatch, WorkerInfo
from tokenyard.worker.backends.slot_table import SlotLayout
from tokenyard.worker.backends.step_arrays import TOKEN, flatten_step, read_results
from tokenyard.worker.cache.manager import CacheManager
from tokenyard.worker.cache.spec import BLOCK_SIZE
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.scheduler import Scheduler
from tokenyard.worker.engine.step import Masks, Runner, Step, StepResult
from tokenyard.worker.serving.inbox import Inbox
from tokenyard.worker.serving.main_loop import MainLoop
from tokenyard.worker.serving.streams import RouterStream

from .table import Row

_VOCABULARY, _CONTEXT, _WARM_UP = 49152, 2048, 32


class _IdleDevice(Runner):
    depth = 2

    def __init__(self, sequences: int) -> None:
        self._layout = SlotLayout(_VOCABULARY, _CONTEXT)
        self._table = np.zeros((sequences, self._layout.width), np.int32)
        self._results = np.zeros((sequences, self._layout.result_width), np.int32)
        self._results[:, TOKEN] = 1000 + np.arange(sequences)

    def launch(self, step: Step, masks: Callable[[], Masks] | None = None) -> Callable[[], StepResult]:
        self._layout.apply(step, self._table)
        rows = len(flatten_step(step).sampled_rows)
        return lambda: read_results(self._results[:rows])


class _Outbox:
    def put(self, frame: Any) -> None:
        frame.SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    parser.add_argument("--steps", type=int, default=1024, choices=range(1, 1500), metavar="STEPS")
    parser.add_argument("--profile", action="store_true")
    options, rng = parser.parse_args(), random.Random(0)
    count, outbox = options.sequences, _Outbox()
    engine = Engine(Scheduler(CacheManager(count * _CONTEXT // BLOCK_SIZE), count, 512 * count), _IdleDevice(count))
    info = WorkerInfo(model={"vocab_size": _VOCABULARY, "max_model_len": _CONTEXT})
    loop, batch = MainLoop(engine, info, Inbox(), Tracer("worker", None)), RequestBatch()
    for index in range(count):
        prompt = rng.choices(range(_VOCABULARY), k=rng.randrange(100, 400))
        sampling = {"max_tokens": _CONTEXT - len(prompt), "seed": index, "stop_token_ids": [2]}
        batch.requests.add(id=index, prompt_ids=prompt, vocab_size=_VOCABULARY, sampling=sampling)
    loop.inbox.post(RouterStream(outbox), batch)  # type: ignore[arg-type]
    times, profile = [], cProfile.Profile()
    for turn in range(_WARM_UP + options.steps):
        if options.profile and turn == _WARM_UP:
            profile.enable()
        start = time.thread_time()
        loop.turn()
        times.append(1000 * (time.thread_time() - start))
    assert len(engine.scheduler.running) == count
    if options.profile:
        profile.print_stats("tottime")
    mean = statistics.mean(times[_WARM_UP:])
    what = f"The worker's Python for a decode step of {count} sequences"
    print(Row(what, f"{mean:.2f} ms", target="under 1 ms", verdict="met" if mean < 1 else "missed"))


if __name__ == "__main__":
    main()
