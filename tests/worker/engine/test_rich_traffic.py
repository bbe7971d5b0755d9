"""Random traffic with grammars, bad words, scored prompts and images, against answers that are worked out by hand."""

import random
from types import SimpleNamespace

import pytest

from tests.support.bare_router import EOS, NoiseEncoder, Reply, picture, place, spell, token_of, work
from tests.worker.engine.toy_model import MAX_LENGTH, choose, toy_router
from tokenyard.common.requests.block_hashes import extend_hashes
from tokenyard.worker.engine import engine
from tokenyard.worker.guidance.guide import Guide
from tokenyard.worker.serving import preparation

A, B, C, END = b"abc."
GRAMMAR = r"start: /[abc]{2,20}\.?/"
PICTURES = [picture(name, rows) for name in ("cat", "dog") for rows in (4, 22)]


def allowed_after(request, answer):
    """The tokens, and whether the grammar accepts."""
    sampling, grammar = request.sampling, request.constraints.grammar
    length = len(spell(answer))
    allowed, accepts = set(sampling.allowed_token_ids or range(request.vocab_size)), grammar and length >= 2
    if grammar:
        allowed &= {
            *[A, B, C] * (length < 20),
            *[token_of(b"ab")] * (length < 19),
            *[END, *sampling.stop_token_ids] * accepts,
        }
    if len(answer) < sampling.min_tokens:
        allowed -= set(sampling.stop_token_ids)
    for *start, last in (run.token_ids for run in request.constraints.bad_words):
        if not start or answer[-len(start) :] == start:
            allowed.discard(last)
    return sorted(allowed), accepts


def plain_reply(request):
    inputs, state, reply, sampling = list(request.prompt_ids), 0, Reply(), request.sampling
    for each in request.image_places:
        rows = iter(NoiseEncoder(1).encode(next(image for image in PICTURES if image.hash == each.hash)))
        for start, count in zip(each.starts, each.counts, strict=True):
            inputs[start : start + count] = [float(next(rows)[0]) for _ in range(count)]
    for position, value in enumerate(inputs):
        if position and sampling.HasField("prompt_logprobs"):
            reply.prompt_logprobs.append((request.prompt_ids[position], state % 1000, 1, []))
        state = hash((state, value))
    while len(reply.tokens) < sampling.max_tokens and not reply.ending:
        allowed, accepts = allowed_after(request, reply.tokens)
        if not allowed:
            reply.ending = "stop" if accepts else "refused"
            break
        reply.tokens.append(token := choose(state, allowed, {}))
        if token in sampling.stop_token_ids or (request.constraints.grammar and token == END):
            reply.ending = "stop"
        state = hash((state, token))
    reply.ending = reply.ending or "length"
    if reply.ending == "refused" and not reply.tokens:
        reply.prompt_logprobs = []
    return reply


def random_request(rng, stem):
    prompt, places, end = stem[: rng.randint(1, 70)], [], rng.choice([0, 13])
    for image in rng.choices(PICTURES, k=rng.choice([0, 1, 2])):
        half = image.slices[0].height // 2
        if end + 2 * half + 1 <= len(prompt):
            places.append(place(image, (end, half), (end + half + 1, half)))
            end += 2 * half + 1
    words = [{"token_ids": rng.choices([A, B, C], k=rng.randint(1, 3))} for _ in range(rng.choice([0, 0, 1, 4]))]
    sampling = rng.choice([{}, {"prompt_logprobs": 0}])
    max_tokens = 0 if sampling and rng.random() < 0.3 else rng.randint(1, MAX_LENGTH - len(prompt))
    request = work(
        prompt,
        max_tokens,
        places=places,
        constraints={"grammar": rng.choice(["", GRAMMAR]), "bad_words": words},
        allowed_token_ids=rng.choice([[], [A, B, C, EOS], [A, B]]),
        stop_token_ids=rng.choice([[], [EOS]]),
        min_tokens=min(max_tokens, rng.choice([0, 0, 6])),
        **sampling,
    )
    request.priority, request.quarantine_tokens = rng.choice([0, 0, 0, -1]), 3 * (rng.random() < 0.15)
    request.quarantine_group = rng.randint(0, 2)
    return request


def make_masks_take(seconds, monkeypatch):
    """On the engine's clock, where nothing else takes time."""
    clock, next_mask = [0.0], getattr(Guide.next_mask, "real", Guide.next_mask)

    def timed(guide):
        clock[0] += seconds
        return next_mask(guide)

    timed.real = next_mask
    monkeypatch.setattr(Guide, "next_mask", timed)
    monkeypatch.setattr(engine, "time", SimpleNamespace(monotonic=lambda: clock[0]))


def run_random_traffic(seed, monkeypatch, speculate=None):
    """`speculate` gives a router's engine its speculator. Without one, the test makes up drafts itself."""
    rng = random.Random(seed)
    monkeypatch.setattr(preparation, "FEATURE_CACHE_BYTES", rng.choice([0, 100, 1000]))
    make_masks_take(seed % 2, monkeypatch)
    router = toy_router(
        blocks=rng.choice([6, 7, 10, 40]),
        sequences=rng.choice([1, 2, 5, 30]),
        tokens=rng.choice([1, 3, 16, 50, 200]),
        depth=rng.choice([1, 2, 2]),
        caching=rng.random() < 0.8,
        stages=rng.choice([1, 1, 1, 3]),
        images=PICTURES,
        rows=rng.choice([30, 33]) if speculate else 0,
        windows=(0,) if speculate else [(0,), (0, 5), (20,)][seed % 3],
    ).without_threads()
    if speculate:
        speculate(router)
    scheduler, stem, expected, cancelled = router.engine.scheduler, rng.choices(range(256), k=70), [], set()
    while len(expected) < 12 or router.live:
        if len(expected) < 12 and (not router.live or rng.random() < 0.3):
            router.send(request := random_request(rng, stem))
            expected.append(plain_reply(request))
        if rng.random() < 0.01:
            cancelled.add(victim := rng.choice(list(router.live)))
            router.cancel(victim)
        for sequence in scheduler.running:
            if not speculate and rng.random() < 0.2:
                truth = expected[sequence.key.id].tokens[len(sequence.tokens) - sequence.prompt_length :][:4]
                sequence.draft = [token if rng.random() < 0.7 else A for token in truth]
        router.turn()
        scheduler.cache.check_integrity(scheduler.running)
    assert (router.load.running, router.load.waiting, router.load.used_blocks) == (0, 0, 0)
    assert not router.stream.sequences and not router.stream.scores
    for index, (reply, plain) in enumerate(zip(router.replies, expected, strict=True)):
        reply.ending = "refused" if "no token to choose" in reply.ending else reply.ending
        if index in cancelled:
            assert reply.tokens == plain.tokens[: len(reply.tokens)]
        else:
            assert reply == plain
    refusals = sum(reply.ending == "refused" for reply in router.replies)
    return scheduler.preemptions, sum(reply.cached_tokens for reply in router.replies), len(cancelled), refusals


@pytest.mark.slow
@pytest.mark.parametrize("first_seed", range(0, 100, 50))
def test_any_traffic_gets_the_plain_replies_and_leaks_nothing(first_seed, monkeypatch):
    totals = [run_random_traffic(seed, monkeypatch) for seed in range(first_seed, first_seed + 50)]
    assert all(map(sum, zip(*totals, strict=True))), "the traffic must preempt, hit the cache, cancel and dead-end"


@pytest.mark.parametrize(("depth", "stages"), [(1, 1), (2, 1), (2, 3)])
def test_slow_masks_defer_a_requests_own_choices_and_change_no_answer(depth, stages, monkeypatch):
    make_masks_take(0.6 * engine.MASK_SECONDS, monkeypatch)
    router = toy_router(blocks=40, sequences=9, tokens=200, depth=depth, stages=stages).without_threads()
    rules = [{"grammar": GRAMMAR}] * 8 + [{"grammar": GRAMMAR, "bad_words": [{"token_ids": [C]}]}]
    requests = [work([n] * 10, 19, constraints=each, allowed_token_ids=[A, B]) for n, each in enumerate(rules)]
    *choices, other = replies = router.send(*requests)
    while not other.ending:
        router.turn()
    assert any(not choice.ending for choice in choices)
    while router.live:
        router.turn()
    assert replies == list(map(plain_reply, requests))


def test_only_sampling_waits_for_the_last_step_and_only_under_a_mask():
    for constraints, second in (({"grammar": "start: /a+/"}, "forward read sample"), (None, "forward sample read")):
        router = toy_router(depth=2)
        router.ask(work([1], 3, constraints=constraints))
        assert " ".join(router.runner.events) == f"forward sample {second} {second} read"


def test_a_scored_prompt_reads_nothing_from_the_prefix_cache_and_still_fills_it():
    router = toy_router()
    requests = [work(range(40), 1, **more) for more in ({"prompt_logprobs": 0}, {}, {"prompt_logprobs": 0})]
    assert [router.ask(request)[0].cached_tokens for request in requests] == [0, 32, 0]


def test_prefixes_with_different_images_or_places_never_share_a_name():
    rng, prompts = random.Random(0), []
    for _ in range(300):
        inputs, places, end = [None] * 16, [], 0
        for image in rng.choices(PICTURES[:2], k=rng.randint(0, 2)):
            runs = []
            for _ in range(rng.randint(1, 2)):
                runs.append((start := end + rng.choice([0, 3]), count := rng.choice([1, 3])))
                end = start + count
            positions = [position for start, count in runs for position in range(start, start + count)]
            inputs += [None] * 16
            for row, position in enumerate(positions):
                inputs[position] = image.hash, row
            places.append(place(image, *runs))
        extend_hashes(hashes := [], [0] * 16, 4, 4, b"", places)
        prompts += [(digest, tuple(inputs[: 4 * count])) for count, digest in enumerate(hashes, 1)]
    assert len(dict(prompts)) == len(set(prompts)) > 100
    extend_hashes(text_only := [], [0] * 16, 1, 4, b"")
    extend_hashes(image_later := [], [0] * 16, 1, 4, b"", [place(PICTURES[0], (4, 4))])
    assert text_only == image_later
