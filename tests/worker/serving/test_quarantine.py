"""A router blames a crash on the request that is on quarantine, so nothing else may be running meanwhile."""

import threading

import pytest

from tests.worker.engine.test_scheduler import VOCABULARY, make_engine
from tokenyard.common.net.tracing import Tracer
from tokenyard.protocol.worker_pb2 import RequestBatch, WorkerInfo
from tokenyard.worker.serving.inbox import Inbox
from tokenyard.worker.serving.main_loop import MainLoop
from tokenyard.worker.serving.streams import RouterStream

INFO = WorkerInfo(model={"vocab_size": VOCABULARY, "max_model_len": 96})
OTHER, SUSPECT, QUARANTINE_TOKENS = 1, 2, 4


class SlowRouter:
    """An outbox whose frames arrive only when the step loop waits for them."""

    def __init__(self):
        self.unsent, self.quarantined, self.tokens, self.finished = [], False, 0, False

    def put(self, item):
        if not isinstance(item, threading.Event):
            return self.unsent.append(item)
        for frame in self.unsent:
            self.tokens += len(frame.token_ids)
            self.quarantined |= any(detail.quarantined for detail in frame.details.values())
            self.finished |= any(detail.finish_reason for detail in frame.details.values())
        self.unsent.clear()
        item.set()

    @property
    def would_blame(self):
        return self.quarantined and self.tokens < QUARANTINE_TOKENS and not self.finished


def batch(token, max_tokens, **more):
    request = {"id": 1, "prompt_ids": [token], "vocab_size": VOCABULARY, "sampling": {"max_tokens": max_tokens}}
    return RequestBatch(requests=[request | more])


def test_a_group_is_quarantined_together_and_apart_from_the_next():
    (engine, runner), stream = make_engine(), RouterStream(SlowRouter())
    loop = MainLoop(engine, INFO, Inbox(), Tracer("worker", None))
    launch, steps = runner.launch, []

    def noted_launch(step):
        wait = launch(step)
        steps.append({runner.tokens[slot][0] for slot in step.slots})
        return wait

    runner.launch, suspects = noted_launch, RequestBatch()
    for token in (1, 2, 3):
        suspects.MergeFrom(
            batch(token, 6, id=token, quarantine_tokens=QUARANTINE_TOKENS, quarantine_group=1 + token % 2)
        )
    loop.inbox.post(stream, suspects)
    while not steps or stream.received < 3 or stream.sequences:
        loop.turn()
    assert steps == [{1, 3}] * QUARANTINE_TOKENS + [{2}] * QUARANTINE_TOKENS + [{1, 2, 3}] * 2


@pytest.mark.parametrize("max_tokens", [2, 10])
@pytest.mark.parametrize("shape", [{}, {"depth": 2}, {"stages": 2}], ids=str)
def test_no_other_request_runs_while_a_router_would_blame_its_suspect(shape, max_tokens):
    (engine, runner), router = make_engine(**shape), SlowRouter()
    loop = MainLoop(engine, INFO, Inbox(), Tracer("worker", None))
    launch, bystanders, suspects = runner.launch, RouterStream(), RouterStream(router)

    def checked_launch(step):
        wait = launch(step)
        has_others = any(runner.tokens[slot][0] == OTHER for slot in step.slots)

        def checked_wait():
            assert not (has_others and router.would_blame)
            return wait()

        return checked_wait

    runner.launch = checked_launch
    for request_id in (1, 2):  # One for each stage.
        loop.inbox.post(bystanders, batch(OTHER, 20, id=request_id))
    loop.turn()
    loop.inbox.post(suspects, batch(SUSPECT, max_tokens, quarantine_tokens=QUARANTINE_TOKENS))
    while bystanders.sequences or suspects.sequences:
        loop.turn()
    assert router.quarantined and not router.would_blame
