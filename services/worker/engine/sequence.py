"""A request, as the worker holds it."""

from dataclasses import dataclass, field
from typing import Any

from ...protocol.common_pb2 import Sampling


@dataclass(slots=True, eq=False)
class Sequence:
    key: Any  # The caller's own.
    tokens: list[int]  # The prompt, then the answer so far.
    prompt_length: int
    max_length: int  # Of prompt and answer together.
    sampling: Sampling
    vocab_size: int  # No id from this one up is chosen.
    stop_ids: frozenset[int] = frozenset()
    priority: int = 0  # Lower goes first.
    cache_salt: bytes = b""

    # Guesses at the next tokens. The next step checks as many as it has room for, and rolls back the wrong ones.
    draft: list[int] = field(default_factory=list)

    # The scheduler's own state.
    slot: int = -1  # Its row in the slot table while it runs.
    blocks: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    published: int = 0  # How many of `blocks` have been offered to the prefix cache.
    computed: int = 0  # Positions whose keys and values are in the cache, or will be when launched steps end.
    sent: int = 0  # In a pipeline: how many of `tokens` the first stage has.
    awaited: int = 0  # Tokens that launched steps will yield, and that the host has not read yet.
    drafting: bool = False  # A launched step is checking a draft, so the sequence's length is not known.
    cached_tokens: int | None = None  # How much of the prompt the prefix cache held when it first ran.
    finished: bool = False
