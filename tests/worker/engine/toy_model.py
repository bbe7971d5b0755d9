"""A runner whose choices depend on every token and feature before them, and whose cache shows any misuse."""

import numpy as np

from tests.support.bare_router import TOKEN_BYTES, BareRouter, NoiseEncoder
from tokenyard.protocol.worker_pb2 import WorkerInfo
from tokenyard.worker.cache.groups import CacheGroups
from tokenyard.worker.cache.manager import CacheManager
from tokenyard.worker.cache.spec import BLOCK_SIZE
from tokenyard.worker.engine.engine import Engine
from tokenyard.worker.engine.scheduler import Scheduler
from tokenyard.worker.engine.step import Logprobs, StepResult

MAX_LENGTH = 96


def choose(state, allowed, biases):
    """Of the allowed tokens, one with the highest bias."""
    best = max(biases.get(token, 0) for token in allowed) if biases else 0
    favourites = [token for token in allowed if biases.get(token, 0) == best] if biases else allowed
    return favourites[state % len(favourites)]


class ToyRunner:
    """Each place in the cache holds a hash of all the inputs up to it."""

    def __init__(self, depth, sequences, tokens, piped):
        self.depth, self.sequences, self.most_tokens, self.piped = depth, sequences, tokens, piped
        self.admissions, self.tokens, self.blocks, self.allowed, self.cache = {}, {}, {}, {}, {}
        self.events, self.progress = [], 0
        self.spoil = lambda token: token

    def launch(self, step, masks=None):
        assert sum(step.counts) <= self.most_tokens and sum(step.samples) <= self.sequences
        assert min(step.counts) > 0 and step.masked == bool(masks)
        for admission in step.admissions:
            slot = admission.slot
            self.admissions[slot], self.tokens[slot], self.blocks[slot] = admission, [], {}
            self.allowed[slot] = sorted(admission.sampling.allowed_token_ids) or range(admission.vocab_size)
        for slot, start, values in step.new_tokens:
            self.tokens[slot][start : start + len(values)] = values
        for slot, start, values, group in step.new_blocks:
            self.blocks[slot].setdefault(group, {}).update(enumerate(values, start))
        features = {row + i: float(each[0]) for row, values in step.features for i, each in enumerate(values)}
        row, sampled = 0, []
        for slot, start, count, samples in zip(step.slots, step.starts, step.counts, step.samples, strict=True):
            (state,) = {self.cache[place] for place in self._places(slot, start - 1)} if start else [0]
            for position in range(start, start + count):
                state, row = hash((state, features.get(row, self.tokens[slot][position]))), row + 1
                self.cache |= dict.fromkeys(self._places(slot, position), state)
                sampled += [(slot, position + 1, state)] * (position >= start + count - samples)
        self.events.append("forward")
        by_row = {}
        for key, words in masks().items() if masks else ():
            allowed = np.unpackbits(words.view(np.uint8), bitorder="little").nonzero()[0].tolist()
            (self.allowed if key >= 0 else by_row)[key] = allowed
        self.events.append("sample")
        tokens, logprobs = [], []
        for row, (slot, position, state) in enumerate(sampled):
            admission = self.admissions[slot]
            if scored := position < admission.prompt_length:
                tokens.append(self.tokens[slot][position])
            else:
                allowed = by_row.get(~row, self.allowed[slot])
                tokens.append(self.spoil(choose(state, allowed, dict(admission.sampling.logit_bias))))
            logprobs.append(Logprobs(state % 1000, [], [], int(scored)))
        for (slot, position, _), token in zip(sampled, tokens, strict=True) if not self.piped else ():
            self.tokens[slot][position : position + 1] = [token]
        return lambda: (self.events.append("read"), StepResult(tokens, lambda row, top: logprobs[row]))[1]

    def _places(self, slot, position):
        return [(table[position // BLOCK_SIZE], position % BLOCK_SIZE) for table in self.blocks[slot].values()]


def toy_router(
    blocks=64,
    sequences=4,
    tokens=32,
    depth=1,
    caching=True,
    stages=1,
    images=(),
    token_bytes=TOKEN_BYTES,
    rows=0,
    windows=(0,),
):
    runner = ToyRunner(max(depth, stages), rows or sequences, tokens, stages > 1)
    cache = CacheManager(blocks * len(windows), CacheGroups(windows, least_chunk=8), caching)
    engine = Engine(Scheduler(cache, sequences, tokens, stages, rows), runner, NoiseEncoder(1))
    info = WorkerInfo(model={"vocab_size": 1 << 16, "max_model_len": min(blocks * BLOCK_SIZE, 512)})
    router = BareRouter(engine, info, images, token_bytes)
    router.runner = runner
    return router
