"""Turns other workers' requests for blocks, and the blocks that have come from them, into a step's copies."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from .block_pool import BlockPool, Key
from .copies import DROPPED, Parcel
from .groups import CacheGroups


class _Order(NamedTuple):
    ticket: bytes
    keys: Sequence[Key]
    done: "Future[int]"


class Exchange:
    """Any thread may call `lend` and `receive`, and must then wake the step loop."""

    def __init__(self, device: BlockPool, host: BlockPool, groups: CacheGroups) -> None:
        self._device, self._host, self._groups = device, host, groups
        self._to_lend: deque[_Order] = deque()
        self._to_receive: deque[_Order] = deque()
        self._held: list[int] = []
        self.received_blocks = 0

    @property
    def has_orders(self) -> bool:
        return bool(self._to_lend or self._to_receive)

    def lend(self, ticket: bytes, keys: Sequence[Key]) -> "Future[int]":
        """Its result is how many of the first keys a step copies to the parcel."""
        self._to_lend.append(order := _Order(ticket, keys, Future()))
        return order.done

    def receive(self, ticket: bytes, keys: Sequence[Key]) -> "Future[int]":
        """Every rank must have the parcel. The result is how many of the keys are then on the device."""
        self._to_receive.append(order := _Order(ticket, keys, Future()))
        return order.done

    def take_lent(self) -> list[Parcel]:
        """Call it before a step publishes anything, since the step's copies come before what it computes."""
        parcels = []
        for ticket, keys, done in _take(self._to_lend):
            found: list[list[int]] = []
            for key in keys:
                if not (blocks := self._device.blocks_of(key) or [~slot for slot in self._host.blocks_of(key)]):
                    break
                found.append(blocks)
            if found:
                parcels.append(Parcel(ticket, [block for blocks in found for block in blocks]))
            done.set_result(len(found))
        return parcels

    def take_received(self) -> list[Parcel]:
        """They get what room the step's sequences have left, and keep it until `end_step`."""
        device, parcels = self._device, []
        for ticket, keys, done in _take(self._to_receive):
            parcels.append(parcel := Parcel(ticket, []))
            for key in keys:
                count = self._groups.blocks_of(key[0])
                if key in device.cached_keys() or count > device.available:
                    parcel.blocks.extend([DROPPED] * count)
                    continue
                parcel.blocks.extend(blocks := device.adopt(key, count))
                self._held.append(blocks[0])
                self.received_blocks += count
            done.set_result(sum(key in device.cached_keys() for key in keys))
        return parcels

    def end_step(self) -> None:
        self._device.release(self._held)
        self._held = []


def _take(orders: deque[_Order]) -> Iterator[_Order]:
    for _ in range(len(orders)):
        if (order := orders.popleft()).done.set_running_or_notify_cancel():
            yield order
