"""A worker's engine in this process."""

import random
from dataclasses import dataclass, field

import pytest

from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.backends.cpu import native
from tokenyard.worker.engine.sequence import Sequence
from tokenyard.worker.startup.build_engine import load_model

NATIVE = [
    pytest.param({"backend": "cpu", "cpu_instructions": name}, id=name) for name in native.supported_instruction_sets()
]
BACKENDS = [pytest.param({"backend": "reference"}, id="reference"), *NATIVE]
SILENT = Reporter(lambda report: None)


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    finish_reason: str = ""


def load(folder, reporter=SILENT, **settings):
    return load_model(str(folder), WorkerSettings(**{"device": "cpu"} | settings), reporter)


def random_tokens(count, seed=0, below=256):
    return random.Random(seed).choices(range(below), k=count)


def make_sequence(model, prompt, max_tokens=8, generated=(), **sampling):
    """Greedy and with logprobs, unless told otherwise."""
    sampling = Sampling(**{"temperature": 0, "logprobs": 5} | sampling)
    vocab_size = model.info.model.vocab_size
    return Sequence(Answer(), [*prompt, *generated], len(prompt), len(prompt) + max_tokens, sampling, vocab_size)


def run(model, sequences, between_steps=lambda: None):
    for sequence in sequences:
        model.engine.scheduler.add(sequence)
    while model.engine.busy:
        for output in model.engine.step():
            answer = output.sequence.key
            answer.tokens += output.tokens
            answer.logprobs += output.logprobs or []
            answer.finish_reason = output.finish_reason
        between_steps()
    return [sequence.key for sequence in sequences]


def generate(model, prompt, max_tokens=8, **sampling):
    return run(model, [make_sequence(model, prompt, max_tokens, **sampling)])[0]
