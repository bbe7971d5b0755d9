"""Keeps finished responses in the router's memory, for `previous_response_id` and for fetching them again."""

from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_BYTES_PER_RESPONSE, _BYTES_PER_OBJECT, _BYTES_PER_POINTER = 1024, 256, 8


class Key(NamedTuple):
    api_key: str  # Only the key that made something can reach it. It is empty if the server has no keys.
    id: str


@dataclass(frozen=True, eq=False, slots=True)
class StoredItem:
    json: bytes
    id: str = ""  # Only an output item has one.


@dataclass(frozen=True)
class StoredResponse:
    json: bytes
    items: Sequence[StoredItem]  # The whole conversation up to its end, so it outlives the responses before it.
    events: Sequence[bytes] = ()  # Only for a stream in the background, which a client may read again.

    @property
    def own_size(self) -> int:
        """Without its items' JSON."""
        events = sum(map(len, self.events)) + _BYTES_PER_OBJECT * len(self.events)
        return _BYTES_PER_RESPONSE + len(self.json) + _BYTES_PER_POINTER * len(self.items) + events


class ResponseStore:
    """When it is full, the least recently used response goes. A conversation's responses share their items."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes, self.size = max_bytes, 0
        self._responses = OrderedDict[Key, StoredResponse]()
        self._holders = Counter[StoredItem]()
        self._outputs: dict[Key, StoredItem] = {}

    def get(self, key: Key) -> StoredResponse | None:
        if response := self._responses.get(key):
            self._responses.move_to_end(key)
        return response

    def get_item(self, key: Key) -> StoredItem | None:
        return self._outputs.get(key)

    def put(self, key: Key, response: StoredResponse) -> None:
        """A response that would not fit even alone is not kept, and pushes no other out."""
        if response.own_size + sum(map(_size_of, response.items)) > self._max_bytes:
            return
        self._responses[key] = response
        self.size += response.own_size
        for item in response.items:
            if item not in self._holders:
                self.size += _size_of(item)
                if item.id:
                    self._outputs[Key(key.api_key, item.id)] = item
            self._holders[item] += 1
        while self.size > self._max_bytes:
            self.delete(next(iter(self._responses)))

    def delete(self, key: Key) -> None:
        response = self._responses.pop(key)
        self.size -= response.own_size
        for item in response.items:
            self._holders[item] -= 1
            if not self._holders[item]:
                del self._holders[item]
                self.size -= _size_of(item)
                self._outputs.pop(Key(key.api_key, item.id), None)


def _size_of(item: StoredItem) -> int:
    return _BYTES_PER_OBJECT + len(item.json)
