"""Adds each token's text to logprobs, which come from a worker with token ids only."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...protocol.inference_pb2 import Logprob, TokenLogprobs


def each_logprob(entries: Iterable[TokenLogprobs]) -> list[Logprob]:
    return [logprob for entry in entries for logprob in (entry.chosen, *entry.top)]


def add_token_text(entries: Iterable[TokenLogprobs], token_bytes: Mapping[int, bytes] | Sequence[bytes] | None) -> None:
    """Fill in each token's text and bytes. Without `token_bytes`, its id stands in for its text."""
    for logprob in each_logprob(entries):
        if token_bytes is None:
            logprob.token = f"token_id:{logprob.token_id}"
        else:
            logprob.utf8 = utf8 = token_bytes[logprob.token_id]
            logprob.token = utf8.decode(errors="replace")


def with_token_text(entries: Iterable[TokenLogprobs], token_bytes: Sequence[bytes] | None) -> Iterator[TokenLogprobs]:
    """Yield copies that have the text. The originals are shared between answers, and stay small."""
    for entry in entries:
        own = copy.copy(entry)
        add_token_text([own], token_bytes)
        yield own
