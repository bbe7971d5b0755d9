"""A back end's sampler on logits of our choosing: the last token picks a row of a table."""

import numpy as np

from tests.support.engines import SILENT
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.backends import choose_backend
from tokenyard.worker.backends.dtypes import FLOAT32, RawArray
from tokenyard.worker.backends.interface import StepLimits
from tokenyard.worker.backends.slot_table import SlotLayout
from tokenyard.worker.engine.step import Admission, NewTokens, Step

BATCH = 64


def make_backend(dtype=FLOAT32, **settings):
    return choose_backend(WorkerSettings(**{"device": "cpu"} | settings), SILENT)(dtype)


def new_matrix(backend, values, gated=False):
    matrix = backend.new_matrix(values.shape, gated)
    backend.write_rows(matrix, 0, RawArray(np.ascontiguousarray(values, np.float32).view(np.int32), FLOAT32))
    return matrix


class Sampler:
    def __init__(self, backend, logits):
        """`logits` is [rows, vocabulary]. After token t come the logits of row t % rows."""
        rows, self.vocab_size = logits.shape
        if backend.on_gpu:  # Its linears take only 16 bits.
            table = backend.new_vector(logits)

            def forward(batch, caches):
                return table[batch.table[batch.slots, batch.layout.tokens + batch.positions] % rows]
        else:
            one_hot = new_matrix(backend, np.eye(rows)[np.arange(self.vocab_size) % rows])
            output = new_matrix(backend, logits.T)

            def forward(batch, caches):
                return backend.logits(backend.embed(one_hot, batch), output, batch)

        self._runner = backend.new_runner(forward, [], StepLimits(BATCH, BATCH, SlotLayout(self.vocab_size, 64)))

    def sample(self, samplings, prompt=(0,), answer=(), vocab_size=None):
        """The token that follows under each of `samplings`, with its logprobs."""
        tokens, results = [*prompt, *answer], []
        for first in range(0, len(samplings), BATCH):
            group = [Sampling(**each) for each in samplings[first : first + BATCH]]
            slots, ones = list(range(len(group))), [1] * len(group)
            admissions = [Admission(i, len(prompt), vocab_size or self.vocab_size, group[i]) for i in slots]
            runs = [NewTokens(slot, 0, tokens) for slot in slots]
            step = Step(admissions, runs, [], slots, [len(tokens) - 1] * len(group), ones, ones)
            result = self._runner.launch(step)()
            results += [(result.tokens[i], result.logprobs(i, group[i].logprobs)) for i in slots]
        return results

    def tokens(self, samplings, **history):
        return [token for token, _ in self.sample(samplings, **history)]
