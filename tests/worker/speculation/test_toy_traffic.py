"""Both drafters and the choice of when to draft, on the toy model and by a clock that counts work."""

import random

import pytest

from tests.support.bare_router import work
from tests.worker.engine.test_rich_traffic import plain_reply, run_random_traffic
from tests.worker.engine.toy_model import ToyRunner, toy_router
from tokenyard.worker.engine.sequence import Sequence
from tokenyard.worker.speculation.draft_model import DraftModel
from tokenyard.worker.speculation.lookup import Lookup
from tokenyard.worker.speculation.speculator import Speculator


def twin_of(router, wrong=0.0, max_length=512, vocab_size=1 << 16):
    """A draft model that is the served one, but for a share of its choices."""
    scheduler, rng = router.engine.scheduler, random.Random(0)
    runner = ToyRunner(1, scheduler.max_sequences, router.runner.most_tokens, piped=False)
    runner.spoil = lambda token: token ^ 1 if rng.random() < wrong else token
    return DraftModel(runner, 4, runner.most_tokens, max_length, vocab_size)


def draft_for_free(router, drafter):
    router.engine.speculator = Speculator(drafter, lambda: router.engine._steps)
    return router.engine.speculator


DRAFTERS = {
    "lookup": lambda router: Lookup(range(1, 4), 5),
    "a good model": lambda router: twin_of(router, wrong=0.1),
    "a model with fewer tokens and a shorter context": lambda router: twin_of(router, max_length=60, vocab_size=100),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAFTERS)
def test_any_traffic_gets_the_plain_replies_and_leaks_nothing(name, monkeypatch):
    speculators = []

    def speculate(router):
        speculators.append(draft_for_free(router, DRAFTERS[name](router)))

    totals = [run_random_traffic(seed, monkeypatch, speculate) for seed in range(60)]
    assert all(map(sum, zip(*totals, strict=True))), "the traffic must preempt, hit the cache, cancel and dead-end"
    _, drafted, right = map(sum, zip(*(each.counts for each in speculators), strict=True))
    assert 100 < right < drafted - 100


def test_a_draft_model_that_is_the_served_one_is_never_wrong():
    """So its cache is right, after preemption, with shared prefixes, and when it catches up in chunks."""
    drafted = preemptions = 0
    for seed in range(40):
        rng = random.Random(seed)
        sizes = rng.choice([7, 10, 40]), rng.choice([1, 2, 5]), rng.choice([4, 16, 200]), rng.choice([1, 2])
        router = toy_router(*sizes, rows=20)
        speculator = draft_for_free(router, twin_of(router))
        stems = [rng.choices(range(256), k=60) for _ in range(3)]
        for _ in range(4):
            requests = [work(rng.choice(stems)[: rng.randint(1, 60)], rng.randint(1, 40)) for _ in range(3)]
            assert router.ask(*requests) == list(map(plain_reply, requests))
        assert speculator.accepted_tokens == speculator.draft_tokens == router.load.accepted_tokens
        drafted, preemptions = drafted + speculator.draft_tokens, preemptions + router.engine.scheduler.preemptions
    assert drafted > 2000 and preemptions


def test_a_draft_model_is_given_no_token_that_it_lacks():
    router = toy_router(rows=8)
    speculator = draft_for_free(router, drafter := twin_of(router, vocab_size=100))
    router.ask(work([200, 1], 20, logit_bias={3: -1, 201: -1}, allowed_token_ids=[2, 3, 202]))
    (admission,), (tokens,) = drafter._runner.admissions.values(), drafter._runner.tokens.values()
    assert speculator.drafts and admission.vocab_size == 100 > max(tokens)
    assert (list(admission.sampling.logit_bias), admission.sampling.allowed_token_ids) == ([3], [2, 3])


class Stopwatch:
    """A step takes 1, and `per_row` more for each token after its first. A draft model's takes a share of that."""

    def __init__(self, router, drafter, per_row, share):
        self.now, self.per_row, self._router = 0.0, per_row, router
        self._watch(router.runner, 1)
        if isinstance(drafter, DraftModel):
            self._watch(drafter._runner, share)
        router.engine.speculator = drafter and Speculator(drafter, lambda: self.now)

    def _watch(self, runner, share):
        def launch(step, launch=runner.launch):
            self.now += share * (1 + self.per_row * (sum(step.counts) - 1))
            return launch(step)

        runner.launch = launch

    def time(self, requests, **sampling):
        start = self.now
        for number in range(requests):
            self._router.ask(work([number, 1, 2], 400, **sampling))
        return self.now - start


def stopwatch(make_drafter=lambda router: None, per_row=0.1, share=0.1):
    router = toy_router(rows=16)
    return Stopwatch(router, make_drafter(router), per_row, share)


@pytest.mark.parametrize(
    ("make_drafter", "costs", "choices", "least_speed"),
    [
        pytest.param(DRAFTERS["lookup"], {}, 1, 3.5, id="a loop"),
        pytest.param(DRAFTERS["lookup"], {}, 20, 0.98, id="matches by chance"),
        pytest.param(DRAFTERS["lookup"], {"per_row": 1.2}, 1, 0.98, id="rows cost more than steps"),
        pytest.param(DRAFTERS["a good model"], {}, 20, 2, id="a good model"),
        pytest.param(DRAFTERS["a good model"], {"share": 1.2}, 20, 0.98, id="a slow model"),
        pytest.param(lambda router: twin_of(router, wrong=1), {"share": 0.3}, 20, 0.98, id="a wrong model"),
    ],
)
def test_it_gains_where_it_can_and_else_loses_little(make_drafter, costs, choices, least_speed):
    plain, drafting = (
        stopwatch(*each, **costs).time(4, allowed_token_ids=range(choices)) for each in ((), [make_drafter])
    )
    assert plain / drafting > least_speed


def test_a_slow_first_draft_does_not_put_it_off():
    watch = stopwatch(DRAFTERS["a good model"], per_row=100)
    watch._router.ask(work([9, 1, 2] * 9, 4))
    watch.per_row = 0.1
    assert stopwatch().time(1) / watch.time(1) > 1.5


def test_it_takes_drafting_up_again_once_that_pays():
    watch = stopwatch(DRAFTERS["lookup"], per_row=1.2)
    dear = watch.time(2, allowed_token_ids=[1])
    watch.per_row = 0.05
    watch.time(2, allowed_token_ids=[1])
    assert watch.time(2, allowed_token_ids=[1]) < dear / 3


@pytest.mark.parametrize(
    ("text", "expected"),
    [(b"abcd abce ab", b"ce a"), (b"xabcd abce xab", b"cd a"), (b"ababa", b"baba"), (b"abc b", None), (b"a", None)],
)
def test_lookup_goes_on_from_the_latest_of_the_longest_matches(text, expected):
    lookup, sequence = Lookup(range(2, 6), 4), Sequence(None, list(text), 1, 99, work([]).sampling, 256)
    assert bool(lookup.chances(sequence, True)) == bool(expected)
    if expected:
        lookup.draft([(sequence, draft := [0] * 4)])
        assert bytes(draft) == expected
