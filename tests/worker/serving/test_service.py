"""A real worker process, spoken to as a router would."""

import queue

import grpc
import pytest

from tests.support.servers import PATIENCE, Processes
from tokenyard.protocol import worker_pb2, worker_pb2_grpc


class Stream:
    def __init__(self, address):
        self._outbox, self._channel = queue.Queue(), grpc.insecure_channel(address)
        self.frames = worker_pb2_grpc.WorkerStub(self._channel).Stream(iter(self._outbox.get, None), timeout=PATIENCE)
        self.first = next(self.frames)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.frames.cancel()
        self._outbox.put(None)

    def send(self, *requests, cancelled=()):
        self._outbox.put(worker_pb2.RequestBatch(requests=requests, cancelled=cancelled))

    def until(self, condition):
        frames = [next(self.frames)]
        while not condition(frames[-1]):
            frames.append(next(self.frames))
        return frames


def work(id, max_tokens=3, **fields):
    sampling = {"max_tokens": max_tokens, "seed": 1} | fields.pop("sampling", {})
    return worker_pb2.WorkRequest(**{"id": id, "prompt_ids": [1, 2], "vocab_size": 258, "sampling": sampling} | fields)


@pytest.fixture(scope="module")
def address(tiny):
    with Processes() as processes:
        flags = "--max-num-seqs=8", "--num-gpu-blocks-override=64", "--stream-delay=0"
        yield processes.service("worker", tiny, *flags).address


def test_a_batch_gets_one_frame_for_each_step(address):
    with Stream(address) as stream:
        assert (stream.first.info.model.max_model_len, list(stream.first.info.eos_token_ids)) == (1024, [257])
        stream.send(work(1), work(2, attempt=4))
        frames = stream.until(lambda frame: frame.details[1].finish_reason)
    shapes = [(list(frame.ids), list(frame.attempts), list(frame.positions)) for frame in frames if frame.ids]
    assert shapes == [([1, 2], [0, 4], [position] * 2) for position in range(3)]
    assert frames[-1].details[2].finish_reason == "length"


def test_an_answer_goes_on_from_its_generated_ids(address):
    def tokens(request):
        stream.send(request)
        frames = stream.until(lambda frame: frame.details[request.id].finish_reason)
        return [token for frame in frames for token in frame.token_ids]

    with Stream(address) as stream:
        whole = tokens(work(1, 12, sampling={"frequency_penalty": 2}))
        assert tokens(work(2, 12, sampling={"frequency_penalty": 2}, generated_ids=whole[:5])) == whole[5:]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt_ids": [301]}, "prompt_ids"),
        ({"prompt_ids": []}, "prompt_ids"),
        ({"generated_ids": [-1]}, "generated_ids"),
        ({"generated_ids": [1, 1, 1]}, "max_tokens"),
        ({"max_tokens": 1023}, "max_tokens"),
        ({"vocab_size": 302}, "vocab_size"),
        ({"sampling": {"logit_bias": {258: 1}}}, "logit_bias"),
    ],
)
def test_a_bad_request_fails_alone(address, fields, named):
    with Stream(address) as stream:
        stream.send(work(1, **fields), work(2))
        frames = stream.until(lambda frame: frame.details[2].finish_reason)
    assert [frame.details[1].refusal.field for frame in frames if 1 in frame.ids] == [named]


def test_credit_is_shared_between_routers_and_comes_back_on_cancelling_or_leaving(address):
    def credit_of(sequences, blocks):
        return lambda frame: (frame.credit.sequences, frame.credit.blocks) == (sequences, blocks)

    with Stream(address) as first:
        if not credit_of(10, 72)(first.first):  # An earlier test's stream may still be closing.
            first.until(credit_of(10, 72))
        with Stream(address) as second:
            assert credit_of(5, 36)(second.first)
            second.send(*(work(id, 1000) for id in range(4)))
            first.until(lambda frame: frame.credit.sequences == 3)
            second.send(cancelled=[0, 1])
            assert second.until(lambda frame: frame.credit.sequences == 4)[-1].credit.received == 4
        first.until(credit_of(10, 72))
