"""Tokens that wait for the next steps' arrive whole and in order, and never wait for anything else."""

import random

import pytest

from tests.worker.engine.test_scheduler import VOCABULARY, make_engine
from tokenyard.common.net.tracing import Tracer
from tokenyard.protocol.worker_pb2 import RequestBatch, WorkerInfo
from tokenyard.router.records.suspicion import QUARANTINE_TOKENS
from tokenyard.router.telemetry.model_stats import ModelStats
from tokenyard.worker.serving.inbox import Inbox
from tokenyard.worker.serving.main_loop import MainLoop
from tokenyard.worker.serving.streams import RouterStream

INFO = WorkerInfo(model={"vocab_size": VOCABULARY, "max_model_len": 96})


class Router:
    def __init__(self, delay):
        (self.engine, self.runner), self.stream, self.frames, self.answers = make_engine(), RouterStream(self), [], {}
        self.loop = MainLoop(self.engine, INFO, Inbox(), Tracer("worker", None), stream_delay=delay)

    def send(self, id, max_tokens, **more):
        request = {"id": id, "prompt_ids": [id, 2, 3], "vocab_size": VOCABULARY, "sampling": {"max_tokens": max_tokens}}
        self.loop.inbox.post(self.stream, RequestBatch(requests=[request | more]))
        self.loop.turn()

    def put(self, frame):
        if not hasattr(frame, "ids"):
            return frame.set()
        assert len(set(frame.ids)) == len(frame.ids)
        tokens = iter(frame.token_ids)
        for id, position, count in zip(frame.ids, frame.positions, frame.counts, strict=True):
            answer = self.answers.setdefault(id, [])
            assert position == len(answer)
            answer += [next(tokens) for _ in range(count)]
        self.frames += [frame] * bool(frame.token_ids)

    def finish(self):
        while self.stream.sequences:
            self.loop.turn()
        return [frame.counts[0] for frame in self.frames]


def test_the_first_token_is_alone_and_a_quarantine_would_outlast_those_that_wait():
    (router := Router(delay=1000)).send(1, 40)
    counts = router.finish()
    assert counts[0] == 1 and sum(counts) == 40 and 4 < max(counts) <= QUARANTINE_TOKENS // 2
    assert [frame.steps or 1 for frame in router.frames] == counts


@pytest.mark.parametrize(("delay", "more"), [(0, {}), (1e-9, {}), (1000, {"quarantine_tokens": 99})])
def test_each_step_has_its_own_frame_if_it_is_slow_or_in_quarantine(delay, more):
    (router := Router(delay)).send(1, 20, **more)
    assert router.finish() == [1] * 20


def test_tokens_leave_before_a_new_prompt_is_fed():
    (router := Router(delay=1000)).send(1, 40)
    for _ in range(4):
        router.loop.turn()
    made, told = len(router.stream.sequences[1].tokens) - 3, []
    assert len(router.answers[1]) < made
    launch = router.runner.launch
    router.runner.launch = lambda step: told.append(len(router.answers[1])) or launch(step)
    router.send(2, 5)
    assert told == [made]


@pytest.mark.parametrize("seed", range(20))
def test_the_delay_changes_no_answer(seed):
    def answers(delay):
        rng, router = random.Random(seed), Router(delay)
        for id in range(1, 9):
            router.send(id, rng.randint(1, 60))
            for _ in range(rng.randrange(15)):
                if router.stream.sequences:
                    router.loop.turn()
        router.finish()
        return router.answers

    assert answers(1000) == answers(0)


def test_the_time_between_tokens_is_still_that_of_a_step():
    apart, together = ModelStats(), ModelStats()
    for step in range(4):
        apart.count_frame(2, (step + 1) / 128, [step / 128] * 2)
    together.count_frame(8, 4 / 128, [0, 0], steps=4)
    assert vars(together.between_tokens) == vars(apart.between_tokens)
