"""Requests with masks, scored prompts and images, which must get the same replies however they are run."""

from tests.support.bare_router import EOS, BareRouter, NoiseEncoder, picture, place, work
from tests.support.engines import random_tokens

STEM = random_tokens(70)
CAT, DOG, OWL = picture("cat", 21), picture("dog", 21), picture("owl", 3)
PICTURES = [CAT, DOG, OWL]
SCHEMA = '{"type": "object", "properties": {"on": {"type": "boolean"}, "id": {"type": "string"}}, "required": ["on"]}'
GRAMMAR = f"start: %json {SCHEMA}"
TOKENS = 12
REQUESTS = [
    work(STEM[:5], TOKENS, logprobs=2, constraints={"grammar": GRAMMAR}, stop_token_ids=[EOS]),
    work(STEM[:20], TOKENS, logprobs=2, min_tokens=5, stop_token_ids=[EOS], logit_bias={EOS: 100}),
    work(STEM[:9], TOKENS, allowed_token_ids=[1, 2], constraints={"bad_words": [{"token_ids": [1, 1]}]}),
    work(STEM[:37], TOKENS, logprobs=1, prompt_logprobs=3, repetition_penalty=1.5),
    work(STEM[:33], 0, prompt_logprobs=0),
    work(STEM[:50], TOKENS, logprobs=3, places=[place(CAT, (2, 7), (10, 14)), place(OWL, (47, 3))]),
    work(STEM[:50], TOKENS, logprobs=3, places=[place(DOG, (2, 7), (10, 14)), place(OWL, (47, 3))]),
    work(STEM[:14], TOKENS, prompt_logprobs=1, places=[place(OWL, (0, 3))], constraints={"grammar": GRAMMAR}),
    work(STEM, TOKENS, logprobs=2),
]


def connect(model, width):
    model.engine.encoder = NoiseEncoder(width)
    return BareRouter(model.engine, model.info, PICTURES).without_threads()


def one_by_one(model, width):
    router = connect(model, width)
    return [router.ask(request)[0] for request in REQUESTS]


def twice_together(model, width=64):
    """The replies, which must be the same from the prefix cache, and how often a request was preempted."""
    router = connect(model, width)
    replies = router.ask(*REQUESTS)
    assert router.ask(*REQUESTS) == replies
    return replies, model.engine.scheduler.preemptions
