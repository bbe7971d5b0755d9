"""Requests that must get the same answers however they are run. Ranks import this, so it stays light."""

from tests.support.engines import make_sequence, random_tokens, run

STEM = random_tokens(270)
PENALIZED = {"repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2, "logit_bias": {7: 3}}
REQUESTS = [
    (STEM[:1], {}),
    (STEM[:15], {"temperature": 1, "seed": 0}),
    (STEM[:16], {"temperature": 0.8, "seed": 1, "top_p": 0.9}),
    (STEM[:33], {"temperature": 1.5, "seed": -2, "top_k": 30, "min_p": 0.01, **PENALIZED}),
    (STEM[:245], PENALIZED),  # Its answer crosses into attention's second segment.
    (STEM, {"temperature": 1, "seed": 3}),
]
TOKENS = 20
LONG_PROMPT = random_tokens(900, seed=1)


def sequences(model, tokens=TOKENS):
    return [make_sequence(model, prompt, tokens, **sampling) for prompt, sampling in REQUESTS]


def one_by_one(model, tokens=TOKENS):
    return [run(model, [sequence])[0] for sequence in sequences(model, tokens)]


def alone_and_together(model, tokens=8):
    """The answers, which it checks against each other, and what the model says of itself."""
    alone = one_by_one(model, tokens)
    assert run(model, sequences(model, tokens)) == alone
    return alone, model.info.model.fingerprint, model.summary, model.engine.scheduler.preemptions


def only_alone(model):
    return one_by_one(model, 4), model.summary


def long_answers(model, tokens=40):
    """A long prompt alone, then from the prefix cache, then among others that contend for its blocks."""
    alone, again = (make_sequence(model, LONG_PROMPT, tokens) for _ in range(2))
    others = [STEM[first : 11 * first] for first in range(1, 9)]
    batch = [make_sequence(model, prompt, 3 * tokens) for prompt in (*others, LONG_PROMPT[:520])]
    return [*run(model, [alone]), *run(model, [again]), *run(model, batch)], again.cached_tokens
