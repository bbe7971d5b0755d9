"""Runs steps on torch's tensors. The slot table and a step's arrays stay in place on the device."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...engine.step import Features, Masks, Runner, Step, StepResult
from ..image_rows import IMAGE_ROW_WORDS, ImageRows
from ..interface import Role, StepLimits
from ..slot_table import BY_ROW, BY_SLOT, MASK, MASKED, SlotLayout, Words
from ..step_arrays import TOKEN, StepArrays, flatten_step, read_results, stack_masks
from .device import Device


@dataclass(frozen=True)
class TorchBatch:
    table: Tensor  # The slot table.
    layout: SlotLayout
    slots: Tensor
    positions: Tensor
    sampled_rows: Tensor
    host: StepArrays
    image_rows: Tensor = field(kw_only=True)  # As image_rows.py describes them.
    features: Sequence[Features] = field(default=(), kw_only=True)
    has_adapters: bool = field(default=False, kw_only=True)

    def tokens(self) -> Tensor:
        return self.table[self.slots, self.layout.tokens + self.positions]

    def with_features(self, rows: Tensor, device: Device, first_column: int = 0) -> Tensor:
        """Put as many of their columns in their rows, in place."""
        for row, values in self.features:
            own = values[:, first_column : first_column + rows.shape[1]]
            rows[row : row + len(own)] = device.upload(own.ravel().view(np.int32)).view(torch.float32).view(own.shape)
        return rows

    def append(self, tokens: Tensor) -> None:
        """Put the token of each row that samples in the slot table."""
        rows = self.sampled_rows
        self.table[self.slots[rows], self.layout.tokens + self.positions[rows] + 1] = tokens.clamp(min=0)


class DeviceWords:
    """Named arrays of int32, in one tensor. Any number of writes reach it by one copy and one scatter."""

    def __init__(self, device: Device, sizes: dict[str, int]) -> None:
        self._device = device
        self._words = torch.zeros(sum(sizes.values()), dtype=torch.int32, device=device.place)
        self._arrays: dict[str, Tensor] = dict(zip(sizes, self._words.split(list(sizes.values())), strict=True))
        self._starts = {name: int(array.storage_offset()) for name, array in self._arrays.items()}
        self._writes: list[tuple[int, Words]] = []

    def __getitem__(self, name: str) -> Tensor:
        return self._arrays[name]

    def write(self, name: str, values: Words, at: int = 0) -> None:
        """It takes effect at `flush`. Writes before one flush must not overlap."""
        if len(values):
            self._writes.append((self._starts[name] + at, values))

    def flush(self) -> None:
        (starts, runs), self._writes = zip(*self._writes, strict=True), []
        lengths = np.array([len(run) for run in runs])
        count = int(lengths.sum())
        packet = np.empty(3 * count, np.int32)  # Each word's place, in 64 bits, and then the words.
        packet[: 2 * count].view(np.int64)[:] = np.arange(count) + np.repeat(
            starts - lengths.cumsum() + lengths, lengths
        )
        np.concatenate(runs, out=packet[2 * count :])
        places, values = self._device.upload(packet).split(2 * count)
        self._words.index_copy_(0, places.view(torch.int64), values)


class TorchRunner(Runner):
    depth = 1

    def __init__(
        self,
        device: Device,
        forward: Callable[[TorchBatch], Tensor],
        sample: Callable[[Tensor, TorchBatch], Tensor],
        limits: StepLimits,
        role: Role,
        more_arrays: dict[str, int] | None = None,
    ) -> None:
        self._device, self._forward, self._sample, self._layout = device, forward, sample, limits.layout
        self._role = role
        sizes = dict.fromkeys(("slots", "positions", "sampled_rows"), limits.tokens) | (more_arrays or {})
        sizes["image_rows"], self._images = IMAGE_ROW_WORDS * limits.tokens, ImageRows()
        self._words = DeviceWords(device, {"table": limits.sequences * limits.layout.width, **sizes})
        self._table = self._words["table"].view(limits.sequences, -1)
        self._image_rows = self._words["image_rows"].view(limits.tokens, -1)

    @property
    def progress(self) -> int:
        return self._device.progress

    def launch(self, step: Step, masks: Callable[[], Masks] | None = None) -> Callable[[], StepResult]:
        logits, batch = self.feed(step)
        if self._layout.pooled_width:
            pooled = logits.view(torch.int32) if self._role.samples else self._no_results()
            wait_for_pooled = self._device.download(pooled)
            return lambda: read_results(wait_for_pooled())
        by_row = self._write_masks(masks(), batch) if masks else None
        role, rows = self._role, len(batch.sampled_rows)
        results = self._sample(logits, batch) if role.samples else self._no_results()
        wait = self._device.download(results)
        if by_row is not None:
            self._table[:, MASKED].index_fill_(0, by_row, 0)
        if role.share_tokens and rows:
            role.share_tokens(tokens := results[:, TOKEN].contiguous() if role.samples else results.new_empty(rows))
            if not role.samples:
                batch.append(tokens)
        return lambda: read_results(wait())

    def feed(self, step: Step) -> tuple[Tensor, TorchBatch]:
        """Launch the forward pass alone."""
        host = flatten_step(step)
        self._write_image_rows(step)
        self._write(step, host.slots, host.positions, host.sampled_rows)
        rows = self._rows(len(host.slots), len(host.sampled_rows))
        batch = TorchBatch(self._table, self._layout, *rows, host, image_rows=self._image_rows, features=step.features)
        batch = replace(batch, has_adapters=step.has_adapters)
        return self._forward(batch), batch

    def _no_results(self) -> Tensor:
        return self._table.new_empty((0, self._layout.result_width))

    def _write_masks(self, masks: Masks, batch: TorchBatch) -> Tensor | None:
        """As whole rows, since `DeviceWords` would send a place with each word. Return the slots that go by row."""
        by_slot = {key: mask for key, mask in masks.items() if key >= 0}
        by_row = {~key: mask for key, mask in masks.items() if key < 0}
        for kind, column, own in (BY_SLOT, MASK, by_slot), (BY_ROW, self._layout.row_mask, by_row):
            if own:
                stacked = self._device.upload(stack_masks(own).ravel()).view(len(own), -1)
                rows, words = stacked[:, 0].long(), stacked[:, 1:]
                slots = rows if kind == BY_SLOT else batch.slots[batch.sampled_rows[rows]].long()
                self._table[:, MASKED].index_fill_(0, slots, kind)
                self._table[:, column : column + words.shape[1]].index_copy_(0, rows, words)
        return slots if by_row else None

    def _write_image_rows(self, step: Step) -> NDArray[np.int32] | None:
        if (rows := self._images.of_step(step)) is not None:
            self._words.write("image_rows", rows.ravel())
        return rows

    def _write(self, step: Step, *rows: NDArray[np.int32]) -> None:
        for slot, column, words in self._layout.writes(step):
            self._words.write("table", words, slot * self._layout.width + column)
        for name, values in zip(("slots", "positions", "sampled_rows"), rows, strict=True):
            self._words.write(name, values)
        self._words.flush()

    def _rows(self, tokens: int, sampled: int) -> tuple[Tensor, Tensor, Tensor]:
        return self._words["slots"][:tokens], self._words["positions"][:tokens], self._words["sampled_rows"][:sampled]
