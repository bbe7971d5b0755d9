"""The names of prefixes. A worker finds cached blocks by them, and a router finds the worker."""

import hashlib
from array import array
from collections.abc import Sequence

_DIGEST_BYTES = 16


def extend_hashes(hashes: list[bytes], tokens: Sequence[int], blocks: int, block_size: int, salt: bytes) -> None:
    """Grow `hashes` to `blocks` entries. Each names the salt, and all the tokens up to its block's end.

    The hash is a cryptographic one, so that nobody can craft a prompt that reads another's blocks.
    """
    for index in range(len(hashes), blocks):
        own = array("i", tokens[index * block_size : (index + 1) * block_size]).tobytes()
        hashes.append(hashlib.blake2b((hashes[-1] if hashes else salt) + own, digest_size=_DIGEST_BYTES).digest())


def hash_salt(salt: str) -> bytes:
    """By another function than blocks are, so that no salt can stand for a prefix."""
    return hashlib.blake2b(salt.encode(), digest_size=_DIGEST_BYTES, person=b"cache_salt").digest() if salt else b""


def block_key(digest: bytes) -> int:
    """The short form that routers get. A collision only costs a cache miss."""
    return int.from_bytes(digest[:8], "little")
