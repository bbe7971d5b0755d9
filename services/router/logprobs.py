"""Log probabilities come from a worker with token ids only."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ..protocol.inference_pb2 import Logprob, TokenLogprobs


def each_logprob(entries: Iterable[TokenLogprobs]) -> list[Logprob]:
    return [logprob for entry in entries for logprob in (entry.chosen, *entry.top)]


def spelled(entries: Iterable[TokenLogprobs], token_bytes: Sequence[bytes] | None) -> Iterator[TokenLogprobs]:
    """Copies, one at a time. Those that they are made from are shared, and stay small."""
    for entry in entries:
        spell([own := copy.copy(entry)], token_bytes)
        yield own


def spell(entries: Iterable[TokenLogprobs], token_bytes: Mapping[int, bytes] | Sequence[bytes] | None) -> None:
    """Give each its text and its bytes. Without `token_bytes`, its id stands in for its text."""
    for logprob in each_logprob(entries):
        if token_bytes is None:
            logprob.token = f"token_id:{logprob.token_id}"
        else:
            logprob.utf8 = utf8 = token_bytes[logprob.token_id]
            logprob.token = utf8.decode(errors="replace")
