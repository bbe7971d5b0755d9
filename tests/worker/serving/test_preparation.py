"""How a worker gets images: only those that it lacks, away from the step loop, and each failing only its own."""

import re
import threading
import time

import numpy as np
import pytest

from tests.support.bare_router import BareRouter, picture, place, work
from tests.worker.engine.toy_model import toy_router
from tokenyard.common.lifecycle.heartbeat import IDLE
from tokenyard.protocol.image_pb2 import ImagePlace
from tokenyard.worker.engine.images import FeatureCache
from tokenyard.worker.serving import preparation
from tokenyard.worker.serving.inbox import StreamClosed

CAT, DOG, OWL = PICTURES = [picture(name, 20) for name in ("cat", "dog", "owl")]


def about(image, question=1, first=0):
    return work([first] * 40 + [question], places=[place(image, (3, 20))])


def finish(router):
    while router.live:
        router.turn()


def test_an_image_is_sent_and_encoded_once_for_all_requests_that_have_it():
    router = toy_router(caching=False, images=PICTURES)
    twice = work([0] * 41, places=[place(CAT, (0, 20)), place(CAT, (20, 20))])
    router.ask(about(CAT), about(CAT, 2), twice)
    router.ask(about(CAT, 3))
    assert router.wanted == router.engine.encoder.encoded == [CAT.hash]


def test_an_image_that_the_prefix_cache_covers_is_not_needed(monkeypatch):
    monkeypatch.setattr(preparation, "FEATURE_CACHE_BYTES", 0)
    router = toy_router(images=PICTURES)
    replies = [router.ask(request)[0] for request in (about(CAT), about(CAT, 2), about(DOG), about(CAT, first=9))]
    assert [reply.cached_tokens for reply in replies] == [0, 32, 0, 0]
    assert router.wanted == [CAT.hash, DOG.hash, CAT.hash] and replies[0].tokens != replies[2].tokens


def test_an_image_is_asked_for_late_if_its_prefix_is_evicted_while_the_request_waits(monkeypatch):
    monkeypatch.setattr(preparation, "FEATURE_CACHE_BYTES", 0)
    router = toy_router(blocks=4, images=PICTURES)
    (first,) = router.ask(about(CAT))
    _, again = router.ask(work([7] * 60, 2), about(CAT))
    assert again == first and router.wanted == [CAT.hash] * 2


def test_the_cache_drops_the_least_recently_used_to_stay_within_its_size():
    cache, names = FeatureCache(100), [b"a", b"b", b"c", b"huge"]
    for name in names[:3]:
        cache.put(name, np.zeros(10, np.float32))
        cache.get(b"a")
    assert [cache.get(name) is not None for name in names] == [True, False, True, False]
    cache.put(b"huge", np.zeros(26, np.float32))
    assert cache.get(b"huge") is None


def test_others_go_on_while_an_image_is_encoded_and_a_cancelled_one_is_skipped():
    router, begun, go_on = toy_router(), threading.Event(), threading.Event()
    encoder, encode = router.engine.encoder, router.engine.encoder.encode
    encoder.encode = lambda image: (begun.set(), go_on.wait(60), encode(image))[2]
    cat, *_ = router.send(about(CAT), about(DOG), about(OWL))
    for image in (CAT, CAT, DOG, picture("unasked", 1)):
        router.loop.inbox.put(image)
    assert router.ask(work([1]))[0].ending == "length" and begun.wait(60) and router.load.waiting == 3
    for request_id in (1, 2):
        router.cancel(request_id)
    router.turn()
    (step_loop := threading.Thread(target=finish, args=(router,), daemon=True)).start()
    while router.loop.heartbeat().activity != IDLE:  # Or the liveness check would take it as hung.
        time.sleep(0.001)
    go_on.set()
    step_loop.join()
    assert cat.ending == "length" and encoder.encoded == [CAT.hash]
    assert (router.load.waiting, router.stream.sequences) == (0, {})


def test_each_router_is_asked_so_that_one_may_leave():
    silent = toy_router()
    silent.send(about(CAT))
    silent.turn()
    other = BareRouter(silent.engine, silent.info, PICTURES, loop=silent.loop)
    (reply,) = other.send(about(CAT))
    silent.loop.inbox.put(StreamClosed(silent.stream))
    finish(other)
    assert silent.wanted == other.wanted == [CAT.hash] and reply.ending == "length"


def test_a_suspect_is_quarantined_and_alone_while_its_image_is_encoded():
    router, suspect = toy_router(), about(CAT)
    (other,) = router.send(work([1], 30))
    router.turn()
    suspect.quarantine_tokens = 4
    (reply,) = router.send(suspect)
    router.turn()
    assert router.wanted == [CAT.hash] and len(other.tokens) == 1
    router.loop.inbox.put(CAT)
    while len(reply.tokens) < 4:
        router.turn()
    assert len(other.tokens) == 1
    finish(router)


def fail(image):
    raise ValueError("its pixels are cut short")


@pytest.mark.parametrize(
    ("encode", "said"),
    [
        (lambda image: np.zeros((19, 1)), "messages: image 2 has 19 features, and the prompt has places for 20"),
        (lambda image: np.zeros((20, 2)), r": could not encode image 2: .*\(20, 2\), and the model takes rows of 1"),
        (lambda image: np.full((20, 1), np.inf), ": could not encode image 2: its features are not finite"),
        (fail, ": could not encode image 2: its pixels are cut short"),
    ],
)
def test_an_image_that_gives_no_fit_features_fails_its_request_alone(encode, said):
    router = toy_router(images=PICTURES)
    sound = router.engine.encoder.encode
    router.engine.encoder.encode = lambda image: (encode if image.hash == DOG.hash else sound)(image)
    for _ in range(2):
        broken, other = router.ask(work([0] * 41, places=[place(CAT, (0, 20)), place(DOG, (20, 20))]), about(CAT))
        assert re.match(said, broken.ending) and other.ending == "length"
    assert (router.load.waiting, router.stream.sequences) == (0, {})


@pytest.mark.parametrize(
    "places",
    [
        [place(CAT, (-1, 20))],
        [place(CAT, (11, 20))],
        [place(CAT, (0, 0))],
        [place(CAT)],
        [place(CAT, (10, 10), (0, 10))],
        [place(CAT, (0, 20)), place(DOG, (10, 20))],
        [ImagePlace(hash=CAT.hash, starts=[0, 10], counts=[20])],
        [ImagePlace(starts=[0], counts=[20])],
    ],
)
def test_places_that_do_not_fit_the_prompt_are_refused(places):
    assert toy_router().ask(work([0] * 30, places=places))[0].ending.startswith("image_places: image")


def test_a_text_model_refuses_images():
    router = toy_router()
    router.engine.encoder = None
    router.loop.inbox.put(CAT)
    assert [reply.ending for reply in router.ask(about(CAT), work([1]))] == [
        "messages: this worker's model takes no images",
        "length",
    ]
