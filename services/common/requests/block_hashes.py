"""Block hashes for prefix caching. A worker looks up cached blocks by them, and a router picks a worker by them."""

import bisect
import hashlib
from array import array
from collections.abc import Iterator, Sequence

from ...protocol.image_pb2 import ImagePlace

_DIGEST_BYTES = 16


def extend_hashes(
    hashes: list[bytes],
    tokens: Sequence[int],
    blocks: int,
    block_size: int,
    salt: bytes,
    images: Sequence[ImagePlace] = (),
) -> None:
    """Grow `hashes` to `blocks` entries. Each covers the salt, and all the tokens and images up to its block's end.

    The hash is a cryptographic one, so that nobody can craft a prompt that reads another's blocks.
    """
    for index in range(len(hashes), blocks):
        start, end = index * block_size, (index + 1) * block_size
        own = array("i", tokens[start:end]).tobytes()
        hashes.append(hashlib.blake2b((hashes[-1] if hashes else salt) + own, digest_size=_DIGEST_BYTES).digest())
        for run in _runs_between(images, start, end) if images else ():
            hashes[-1] = hashlib.blake2b(hashes[-1] + run, digest_size=_DIGEST_BYTES, person=b"image").digest()


def _runs_between(images: Sequence[ImagePlace], start: int, end: int) -> Iterator[bytes]:
    """A name for each run of features that reaches into these positions. Earlier runs are in earlier hashes."""
    for place in images:
        starts = place.starts
        for run in range(max(bisect.bisect_right(starts, start) - 1, 0), bisect.bisect_left(starts, end)):
            if starts[run] + place.counts[run] > start:
                yield array("i", (run, starts[run], place.counts[run])).tobytes() + place.hash


def hash_salt(salt: str, adapter: str = "") -> bytes:
    """Salts use a different hash function from blocks, so that no salt can be made to equal a prefix.

    `adapter` is a digest of an adapter's content, so new weights under an old name never meet the old one's blocks.
    """
    own = hashlib.blake2b(salt.encode(), digest_size=_DIGEST_BYTES, person=b"cache_salt").digest() if salt else b""
    if not adapter:
        return own
    return hashlib.blake2b(adapter.encode() + own, digest_size=_DIGEST_BYTES, person=b"adapter").digest()


def snapshot_name(digest: bytes) -> bytes:
    """Stands for the recurrent state at that block's end, where the digest itself stands for its keys and values."""
    return digest[::-1]


def block_key(digest: bytes) -> int:
    """The short form that routers get. A collision only costs a cache miss."""
    return int.from_bytes(digest[:8], "little")
