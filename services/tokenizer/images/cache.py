"""An LRU cache of prepared images, keyed by their files' hashes. A chat sends its images again with every turn."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable

from ...protocol.image_pb2 import Image

_OVERHEAD = 4096  # About what an entry takes beside its pixels.


class ImageCache:
    """Safe to use from several threads. Callers share its images, and must not change them."""

    def __init__(self, prepare: Callable[[bytes], Image], most_bytes: int) -> None:
        self._prepare, self._room = prepare, most_bytes
        self._entries: OrderedDict[bytes, tuple[Image, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, file: bytes) -> tuple[Image, int]:
        """The image, and its size in bytes."""
        key = hashlib.sha256(file).digest()
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        image = self._prepare(file)
        size = image.ByteSize()
        with self._lock:
            if key not in self._entries:
                self._entries[key] = image, size
                self._room -= size + _OVERHEAD
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1] + _OVERHEAD
        return image, size
