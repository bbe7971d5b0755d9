"""A step as a list of native calls: recorded once, and replayed for every batch with no Python in between."""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ....common.units import round_up
from ...engine.step import Runner, Step, StepResult
from ..interface import StepLimits
from ..step_arrays import RESULT_WIDTH, StepArrays, flatten_step, read_results
from . import native
from .memory import Arena


class Kernels:
    """A library, with its threads."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.library, self.pool = library, library.new_pool(threads)
        weakref.finalize(self, library.delete_pool, self.pool).atexit = False


class Program:
    def __init__(self, kernels: Kernels) -> None:
        self._kernels, self._handle = kernels, kernels.library.new_program()
        self._operands: list[Any] = []
        weakref.finalize(self, kernels.library.delete_program, self._handle).atexit = False

    def record(self, op: str, *arguments: Any) -> None:
        """Arrays go by address, and are kept alive."""
        self._operands.append(arguments)
        addresses = [each.ctypes.data if isinstance(each, np.ndarray) else each for each in arguments]
        getattr(self._kernels.library, f"record_{op}")(self._handle, *addresses)

    def run(self) -> None:
        self._kernels.library.run_program(self._kernels.pool, self._handle)


@dataclass(frozen=True, eq=False)
class Buffer:
    """Activations. Once the model drops the last reference, a later op gets the same memory."""

    rows: native.Rows
    recording: "Recording"


class Recording(Runner):
    """The batch that ops are recorded against, and the runner that replays them."""

    depth = 1  # A step takes every core, so launching ahead would hide nothing.

    def __init__(self, kernels: Kernels, arena: Arena, limits: StepLimits) -> None:
        layout = limits.layout
        self._limits = limits
        self.forward, self._sampling = Program(kernels), Program(kernels)
        self.table = np.zeros((limits.sequences, layout.width), np.int32)
        self._inputs = StepArrays(*np.zeros((len(StepArrays._fields), limits.tokens + 1), np.int32))
        self._results = np.zeros((limits.sequences, RESULT_WIDTH), np.int32)
        addresses = [array.ctypes.data for array in (*self._inputs, self.table)]
        self.batch = native.Batch(0, 0, 0, *addresses, layout.width, layout.blocks, layout.tokens)
        self._arena = arena  # It also holds the weights and the cache, which the programs point into.
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # Addresses, by size.

    def new_buffer(self, width: int, sampled_only: bool = False) -> Buffer:
        # The extra cache line keeps rows whose width is a power of two from sharing cache sets.
        stride = round_up(width, native.PANEL) + 16
        size = 4 * stride * (self._limits.sequences if sampled_only else self._limits.tokens)
        spare = self._spare[size]
        address = spare.pop() if spare else self._arena.allocate(size)
        count = native.Batch.sampled if sampled_only else native.Batch.tokens
        buffer = Buffer(native.Rows(address, ctypes.addressof(self.batch) + count.offset, width, stride), self)
        weakref.finalize(buffer, spare.append, address)
        return buffer

    def record_sampling(self, logits: Buffer) -> None:
        self._sampling.record("sample", self._results, logits.rows, self.batch)

    def feed(self, step: Step) -> None:
        """Run the forward pass alone."""
        self._limits.layout.apply(step, self.table)
        arrays, batch = flatten_step(step), self.batch
        for target, values in zip(self._inputs, arrays, strict=True):
            target[: len(values)] = values
        batch.tokens, batch.sequences, batch.sampled = len(arrays.slots), len(step.slots), len(arrays.sampled_rows)
        self.forward.run()

    def launch(self, step: Step) -> Callable[[], StepResult]:
        self.feed(step)
        self._sampling.run()
        result = read_results(self._results[: self.batch.sampled])
        return lambda: result
