"""Where a request waits for what is slow, while the others run: its constraints, and its images' features."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ...common.errors import RequestError, brief, internal
from ...protocol.image_pb2 import Image
from ..engine.images import Encoder, FeatureCache, missing_images
from ..engine.sequence import Sequence
from ..guidance.grammar import Grammars
from ..guidance.guide import Guide
from ..guidance.rules import Rules

T = TypeVar("T")

FEATURE_CACHE_BYTES = 512 << 20
_COMPILERS = 4  # So that a slow grammar holds up no quick one.


@dataclass(slots=True)
class _Needs:
    images: set[bytes]
    grammar: "Future[Guide] | None" = None


class Preparer:
    """Belongs to the step loop. Its threads hand their results to `call_soon`, which must run them there."""

    def __init__(self, call_soon: Callable[[Callable[[], None]], None]) -> None:
        self.waiting: dict[Sequence, _Needs] = {}
        self._call_soon = call_soon
        self._done: dict[Sequence, RequestError | None] = {}
        self._features = FeatureCache(FEATURE_CACHE_BYTES)
        self._encoding: dict[bytes, Future[NDArray[np.float32]]] = {}
        self._compilers, self._tower = ThreadPoolExecutor(_COMPILERS, "grammar"), ThreadPoolExecutor(1, "images")

    def begin(self, sequence: Sequence, start: int, grammars: Grammars | None) -> list[bytes]:
        """Get it ready to be fed from the position `start` on. Return the images that its router must send."""
        self.waiting[sequence] = needs = _Needs(set())
        try:
            for digest in {place.hash for place in sequence.images}:
                if (features := self._features.get(digest)) is not None:
                    _hold(sequence, digest, features)
            needs.images.update(wanted := dict.fromkeys(place.hash for place in missing_images(sequence, start)))
            rules = None if sequence.guide else sequence.rules
            if rules and rules.is_empty:
                sequence.guide = _new_guide(sequence, rules, None)
            elif rules:
                work = functools.partial(_new_guide, sequence, rules, grammars)
                needs.grammar = self._submit(self._compilers, work, functools.partial(self._compiled, sequence))
        except RequestError as error:
            self._fail(sequence, error)
            return []
        self._release_if_ready(sequence)
        return [digest for digest in wanted if digest not in self._encoding]

    def put_image(self, image: Image, encoder: Encoder) -> None:
        """One that nobody waits for is dropped."""
        if image.hash not in self._encoding and self._waiting_for(image.hash):
            work, then = functools.partial(_encode, encoder, image), functools.partial(self._encoded, image.hash)
            self._encoding[image.hash] = self._submit(self._tower, work, then)

    def cancel(self, sequence: Sequence) -> bool:
        """Return whether it was here. Work that has not begun, and that nobody else waits for, is dropped."""
        if sequence in self._done:
            del self._done[sequence]
            return True
        if (needs := self.waiting.pop(sequence, None)) is None:
            return False
        if needs.grammar:
            needs.grammar.cancel()
        for digest in needs.images & self._encoding.keys():
            if not self._waiting_for(digest) and self._encoding[digest].cancel():
                del self._encoding[digest]
        return True

    def take_done(self) -> dict[Sequence, RequestError | None]:
        """Those that are ready or have failed, which leave with this call."""
        done, self._done = self._done, {}
        return done

    def _submit(
        self, threads: ThreadPoolExecutor, work: Callable[[], T], then: Callable[["Future[T]"], None]
    ) -> "Future[T]":
        def hand_over(future: "Future[T]") -> None:
            if not future.cancelled():
                self._call_soon(functools.partial(then, future))

        future = threads.submit(work)
        future.add_done_callback(hand_over)
        return future

    def _compiled(self, sequence: Sequence, future: "Future[Guide]") -> None:
        if sequence not in self.waiting:
            return
        try:
            sequence.guide, self.waiting[sequence].grammar = _result(future, "compile the grammar"), None
            self._release_if_ready(sequence)
        except RequestError as error:
            self._fail(sequence, error)

    def _encoded(self, digest: bytes, future: "Future[NDArray[np.float32]]") -> None:
        del self._encoding[digest]
        if not future.exception():
            self._features.put(digest, future.result())
        for sequence in self._waiting_for(digest):
            try:
                number = 1 + [place.hash for place in sequence.images].index(digest)
                _hold(sequence, digest, _result(future, f"encode image {number}"))
                self.waiting[sequence].images.remove(digest)
                self._release_if_ready(sequence)
            except RequestError as error:
                self._fail(sequence, error)

    def _waiting_for(self, digest: bytes) -> list[Sequence]:
        return [sequence for sequence, needs in self.waiting.items() if digest in needs.images]

    def _release_if_ready(self, sequence: Sequence) -> None:
        if not (self.waiting[sequence].images or self.waiting[sequence].grammar):
            del self.waiting[sequence]
            self._done[sequence] = None

    def _fail(self, sequence: Sequence, error: RequestError) -> None:
        self.cancel(sequence)
        self._done[sequence] = error


def _result(future: "Future[Any]", task: str) -> Any:
    if error := future.exception():
        known = error if isinstance(error, RequestError) else internal(f"could not {task}: {brief(error)}")
        raise RequestError(known.field, known.reason, known.failure)
    return future.result()


def _new_guide(sequence: Sequence, rules: Rules, grammars: Grammars | None) -> Guide:
    guide = rules.new_guide(sequence.sampling, sequence.vocab_size, sequence.stop_ids, grammars)
    guide.advance(sequence.tokens[sequence.prompt_length :])
    guide.prepare()
    return guide


def _encode(encoder: Encoder, image: Image) -> NDArray[np.float32]:
    features = np.ascontiguousarray(encoder.encode(image), np.float32)
    if features.shape[1:] != (encoder.width,):
        raise ValueError(f"its features have the shape {features.shape}, and the model takes rows of {encoder.width}")
    if not np.isfinite(features).all():
        raise ValueError("its features are not finite: the weights are damaged, or overflow in this --dtype")
    return features


def _hold(sequence: Sequence, digest: bytes, features: NDArray[np.float32]) -> None:
    for number, place in enumerate(sequence.images, 1):
        if place.hash == digest and sum(place.counts) != len(features):
            reason = f"image {number} has {len(features)} features, and the prompt has places for {sum(place.counts)}"
            raise RequestError("messages", reason)
    sequence.features[digest] = features
