"""A router's side of a worker's stream, in the step loop's own thread. Ranks import this, so it stays light."""

import hashlib
import threading
from concurrent.futures import Future
from dataclasses import dataclass, field

import numpy as np

from tokenyard.common.net.tracing import Tracer
from tokenyard.protocol.grammar_pb2 import TokenBytes
from tokenyard.protocol.image_pb2 import Image, ImagePlace
from tokenyard.protocol.worker_pb2 import RequestBatch, WorkRequest
from tokenyard.worker.serving.inbox import Inbox
from tokenyard.worker.serving.main_loop import MainLoop
from tokenyard.worker.serving.streams import RouterStream

EOS = 257
# Token ids below 256 are bytes.
LONGER = [b"<s>", b"</s>", b"</think>", b"", b'{"', b'":', b"true", b"</", b"think", b">{", b">no", b"k>\n\n", b"ab"]
TOKEN_BYTES = TokenBytes(tokens=[*(bytes([byte]) for byte in range(256)), *LONGER], special_ids=[256, 257, 258])


def spell(tokens):
    return b"".join(TOKEN_BYTES.tokens[token] for token in tokens)


def token_of(text):
    return list(TOKEN_BYTES.tokens).index(text)


def work(prompt, max_tokens=8, *, generated=(), constraints=None, places=(), vocab_size=None, **sampling):
    return WorkRequest(
        prompt_ids=prompt,
        generated_ids=generated,
        sampling={"max_tokens": max_tokens, "seed": 0} | sampling,
        vocab_size=vocab_size or len(TOKEN_BYTES.tokens),
        constraints=constraints,
        image_places=places,
    )


def picture(name, rows):
    return Image(hash=hashlib.md5(f"{name} {rows}".encode()).digest(), slices=[{"height": rows}])


def place(image, *runs):
    """Each run is a start and a count."""
    return ImagePlace(hash=image.hash, starts=[start for start, _ in runs], counts=[count for _, count in runs])


class NoiseEncoder:
    """An image's features are noise that its hash seeds, in as many rows as it is high."""

    def __init__(self, width):
        self.width, self.encoded = width, []

    def encode(self, image):
        self.encoded.append(image.hash)
        rng = np.random.default_rng(list(image.hash))
        return rng.standard_normal((image.slices[0].height, self.width), np.float32) / 4


@dataclass
class Reply:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    ending: str = ""  # The finish reason, or the refusal.
    cached_tokens: int = field(default=0, compare=False)


def _plain(entries):
    return [
        (e.chosen.token_id, e.chosen.logprob, e.chosen.rank, [(t.token_id, t.logprob) for t in e.top]) for e in entries
    ]


class _AtOnce:
    def submit(self, work):
        future = Future()
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        return future


class BareRouter:
    def __init__(self, engine, info, images=(), token_bytes=TOKEN_BYTES, loop=None):
        """It sends those of `images` that the worker wants."""
        self.engine, self.info, self.loop = (
            engine,
            info,
            loop or MainLoop(engine, info, Inbox(), Tracer("worker", None)),
        )
        self.images = {image.hash: image for image in images}
        self.stream, self.replies, self.live, self.wanted, self.load = RouterStream(self), [], {}, [], None
        self._shared = {}
        self.loop.inbox.post(self.stream, RequestBatch(token_bytes=token_bytes))

    def without_threads(self):
        """Grammars and images are then ready at the same turn in every run."""
        self.loop._preparer._compilers = self.loop._preparer._tower = _AtOnce()
        return self

    def send(self, *requests):
        """Those with equal constraints share them, as the choices of one request do."""
        batch = RequestBatch(requests=requests)
        for request in batch.requests:
            if constraints := request.constraints.SerializeToString():
                if constraints not in self._shared:
                    self._shared[constraints] = len(self._shared) + 1
                    batch.constraints[len(self._shared)].CopyFrom(request.constraints)
                request.constraints_id = self._shared[constraints]
                request.ClearField("constraints")
            request.id = len(self.replies)
            self.replies.append(Reply())
            self.live[request.id] = len(request.generated_ids)
        self.loop.inbox.post(self.stream, batch)
        return self.replies[-len(requests) :]

    def cancel(self, request_id):
        del self.live[request_id]
        self.loop.inbox.post(self.stream, RequestBatch(cancelled=[request_id]))

    def turn(self):
        """It waits if the worker has nothing to do."""
        self.loop.turn()

    def ask(self, *requests):
        replies = self.send(*requests)
        while not all(reply.ending for reply in replies):
            self.turn()
        return replies

    def put(self, frame):
        if isinstance(frame, threading.Event):
            return frame.set()
        self.wanted += frame.wanted_images
        self.load = frame.load if frame.HasField("load") else self.load
        for digest in self.images.keys() & set(frame.wanted_images):
            self.loop.inbox.put(self.images[digest])
        tokens = iter(frame.token_ids)
        for request_id, position, count in zip(frame.ids, frame.positions, frame.counts, strict=True):
            reply, detail = self.replies[request_id], frame.details[request_id]
            assert position == self.live[request_id] + len(reply.tokens)
            reply.tokens += [next(tokens) for _ in range(count)]
            reply.logprobs += _plain(detail.logprobs)
            reply.prompt_logprobs += _plain(detail.prompt_logprobs)
            reply.cached_tokens += detail.cached_tokens
            refusal = detail.HasField("refusal") and f"{detail.refusal.field}: {detail.refusal.reason}"
            reply.ending = refusal or detail.finish_reason
            if reply.ending:
                del self.live[request_id]
