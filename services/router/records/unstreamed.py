"""Gathers a request's answers for a response that is not streamed, in as little memory as they need."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, cast

from ...common.errors import RequestError
from ...common.requests.limits import MAX_RESPONSE_BYTES
from ...protocol.inference_pb2 import GenerateResponse, TokenLogprobs
from .answer import Answer
from .delta import Delta
from .request import RequestRecord

_BYTES_PER_TOKEN = 64  # A token's id is held in two Python lists.
_BYTES_PER_STRING = 64


class _PackedLogprobs:
    """Holds logprobs serialized. As messages, each would keep alive the whole frame that it came in."""

    def __init__(self) -> None:
        self._packs: list[bytes] = []
        self._count = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[TokenLogprobs]:
        for pack in self._packs:
            yield from GenerateResponse.FromString(pack).logprobs

    def add(self, entries: list[TokenLogprobs]) -> int:
        self._packs.append(GenerateResponse(logprobs=entries).SerializeToString())
        self._count += len(entries)
        return len(self._packs[-1]) + _BYTES_PER_STRING


class _GatheredAnswer:
    def __init__(self) -> None:
        self._rest, self._logprobs = Delta(), _PackedLogprobs()
        self._texts, self._reasonings = list[str](), list[str]()

    def add(self, delta: Delta) -> int:
        """Return about how many bytes the delta adds."""
        size = _BYTES_PER_TOKEN * len(delta.token_ids) + _BYTES_PER_STRING + len(delta.text) + len(delta.reasoning)
        self._texts.append(delta.text)
        if delta.reasoning:
            self._reasonings.append(delta.reasoning)
        self._rest.extend(Delta(delta.token_ids, finish_reason=delta.finish_reason, tool_calls=delta.tool_calls))
        return size + self._logprobs.add(delta.logprobs) if delta.logprobs else size

    def joined(self) -> Delta:
        """The whole answer as one delta. Its logprobs are no real list: they can only be counted and iterated over."""
        text, reasoning = "".join(self._texts), "".join(self._reasonings)
        return replace(self._rest, text=text, reasoning=reasoning, logprobs=cast(Any, self._logprobs))


async def gather_answers(record: RequestRecord) -> list[Delta]:
    """Wait until all answers have finished, and return each as one delta, in order."""
    gathered, size = defaultdict[Answer, _GatheredAnswer](_GatheredAnswer), 0
    async for answer, delta in record.deltas(are_shown=False):
        added = gathered[answer].add(delta)
        check_held_size(size := size + added, "stream", "set it to true")
        record.reservation.grow(added)
    return [gathered.pop(answer).joined() for answer in record.answers]


def check_held_size(size: int, field: str, advice: str) -> None:
    if size > MAX_RESPONSE_BYTES:
        reason = f"these answers pass the {MAX_RESPONSE_BYTES >> 20} MiB that one response may hold; {advice}"
        raise RequestError(field, reason)
