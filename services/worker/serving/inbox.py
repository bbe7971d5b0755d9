"""What other threads hand to the main loop. Any thread may post, also before the model is loaded."""

import queue
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...protocol import image_pb2, worker_pb2
from .streams import RouterStream


class BatchBegins(NamedTuple):
    """With what its requests share. A stream's first batch, which may be empty, also opens it."""

    stream: RouterStream
    batch: worker_pb2.RequestBatch


class NewRequest(NamedTuple):
    stream: RouterStream
    request: worker_pb2.WorkRequest


class Cancellation(NamedTuple):
    stream: RouterStream
    ids: Sequence[int]


class StreamClosed(NamedTuple):
    stream: RouterStream


class Callback(NamedTuple):
    call: Callable[[], None]


Arrival = BatchBegins | NewRequest | Cancellation | StreamClosed | Callback | image_pb2.Image


class Inbox(queue.SimpleQueue[Arrival]):
    def post(self, stream: RouterStream, batch: worker_pb2.RequestBatch) -> None:
        """Each request arrives by itself, so that steps can run in between those of a large batch."""
        self.put(BatchBegins(stream, batch))
        for request in batch.requests:
            self.put(NewRequest(stream, request))
        if batch.cancelled:
            self.put(Cancellation(stream, batch.cancelled))

    def wake(self) -> None:
        """Make an idle main loop take a turn."""
        self.put(Callback(lambda: None))
