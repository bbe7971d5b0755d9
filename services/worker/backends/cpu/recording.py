"""A step as a list of native calls: recorded once, and replayed for every batch with no Python in between.

Only an exchange with other ranks interrupts the list.
"""

import ctypes
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from ....common.units import round_up
from ...engine.step import Masks, Runner, Step, StepResult
from ..composite import Router
from ..image_rows import IMAGE_ROW_WORDS, ImageRows
from ..interface import Role, StepLimits
from ..slot_table import BY_ROW, BY_SLOT, MASK, MASKED
from ..step_arrays import TOKEN, StepArrays, flatten_step, read_results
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


class Recorder(Protocol):
    """Takes the ops on some activations, and gives room for their results."""

    def record(self, op: str, *arguments: Any) -> None: ...

    def record_call(self, call: Callable[..., None], operands: "Sequence[Buffer]") -> None:
        """A Python function, which gets the operands as arrays."""
        ...

    def new_buffer(self, width: int, sampled_only: bool = False, times: int = 1) -> "Buffer": ...


@dataclass(eq=False)
class Buffer:
    """Activations. Once the model drops the last reference, a later op gets the same memory."""

    rows: native.Rows
    recorder: Recorder
    sampled_only: bool
    by_pair: bool = False  # Its rows are experts', in the routes' order.
    array: NDArray[np.float32] | None = None  # Its memory, where ops run at once.


def row_stride(width: int) -> int:
    # A submatrix may write a panel past its end, wherever it starts. The extra cache line keeps rows whose width is a
    # power of two from sharing cache sets.
    return round_up(width, native.PANEL) + native.PANEL + 16


class _Pass:
    """One recording of the model."""

    def __init__(self, kernels: Kernels) -> None:
        self.forward, self.sampling = Program(kernels), Program(kernels)
        self.before_forward: list[Callable[[], None]] = []  # Earlier programs, and the exchanges after them.


class Recording(Runner):
    """The batch that ops are recorded against, and the runner that replays them."""

    depth = 1  # A step takes every core, so launching ahead would hide nothing.

    def __init__(self, kernels: Kernels, arena: Arena, limits: StepLimits, role: Role) -> None:
        self.layout = layout = limits.layout
        self._kernels, self._limits, self._role = kernels, limits, role
        self._passes = _Pass(kernels), _Pass(kernels)
        self.has_adapters = False  # It chooses the pass that is recorded or replayed.
        self.table = np.zeros((limits.sequences, layout.width), np.int32)
        self._inputs = StepArrays(*np.zeros((len(StepArrays._fields), limits.tokens + 1), np.int32))
        self._features = np.zeros(limits.tokens, np.uintp)
        self._results = np.zeros((limits.sequences, layout.result_width), np.int32)
        addresses = [array.ctypes.data for array in (*self._inputs, self.table)]
        self.batch = native.Batch(0, 0, 0, *addresses, *layout.for_kernels)
        self._images, self._image_rows = ImageRows(), np.zeros((limits.tokens, IMAGE_ROW_WORDS), np.int32)
        self.batch.image_rows = self._image_rows.ctypes.data
        self._arena = arena  # It also holds the weights and the cache, which the programs point into.
        self._routes: dict[Router, native.Routes] = {}
        self._spare: defaultdict[int, list[int]] = defaultdict(list)  # Addresses, by size.

    @property
    def progress(self) -> int:
        return int(self._kernels.library.pool_progress(self._kernels.pool))

    @property
    def _pass(self) -> _Pass:
        return self._passes[self.has_adapters]

    def new_buffer(self, width: int, sampled_only: bool = False, times: int = 1) -> Buffer:
        stride = row_stride(width)
        size = 4 * stride * times * (self._limits.sequences if sampled_only else self._limits.tokens)
        spare = self._spare[size]
        address = spare.pop() if spare else self._arena.allocate(size)
        count = native.Batch.sampled if sampled_only else native.Batch.tokens
        buffer = Buffer(
            native.Rows(address, ctypes.addressof(self.batch) + count.offset, width, stride, times), self, sampled_only
        )
        weakref.finalize(buffer, spare.append, address)
        return buffer

    def new_routes(self, router: Router) -> native.Routes:
        """Every layer has the same, since one is done with them before the next starts."""
        if router not in self._routes:
            sizes = [*[self._limits.tokens * router.chosen] * 3, router.experts + 1]
            arrays = [self._arena.allocate(4 * size) for size in sizes]
            choice = router.experts, router.chosen, router.sigmoid, router.renormalizes
            grouping = router.groups, router.chosen_groups, router.scale
            self._routes[router] = native.Routes(*choice, router.held.start, router.held.stop, *arrays, *grouping)
        return self._routes[router]

    def record(self, op: str, *arguments: Any) -> None:
        self._pass.forward.record(op, *arguments)

    def record_call(self, call: Callable[..., None], operands: Sequence[Buffer]) -> None:
        places = [each.rows for each in operands]  # Not the buffers, whose memory later ops may have.
        self._pass.before_forward += self._pass.forward.run, lambda: call(*map(as_array, places))
        self._pass.forward = Program(self._kernels)

    def record_sampling(self, logits: Buffer) -> None:
        if self.layout.pooled_width:
            results = self._results.view(np.float32)
            self.record_call(lambda pooled: np.copyto(results[: len(pooled)], pooled), [logits])
        else:
            self._pass.sampling.record("sample", self._results, logits.rows, self.batch)

    def feed(self, step: Step) -> None:
        """Run the forward pass alone."""
        self.layout.apply(step, self.table)
        arrays, batch = flatten_step(step), self.batch
        for target, values in zip(self._inputs, arrays, strict=True):
            target[: len(values)] = values
        batch.tokens, batch.sequences, batch.sampled = len(arrays.slots), len(step.slots), len(arrays.sampled_rows)
        batch.features = self._point_at_features(step) if step.features else None
        if (image_rows := self._images.of_step(step)) is not None:
            self._image_rows[: len(image_rows)] = image_rows
        self.has_adapters = step.has_adapters
        for call in self._pass.before_forward:
            call()
        self._pass.forward.run()

    def _point_at_features(self, step: Step) -> int:
        self._features.fill(0)
        for row, values in step.features:
            self._features[row : row + len(values)] = values.ctypes.data + values.strides[0] * np.arange(len(values))
        return self._features.ctypes.data

    def launch(self, step: Step, masks: Callable[[], Masks] | None = None) -> Callable[[], StepResult]:
        self.feed(step)
        by_row = []
        for key, mask in masks().items() if masks else ():
            if key >= 0:
                self.table[key, MASKED], self.table[key, MASK : MASK + len(mask)] = BY_SLOT, mask
            else:
                by_row.append(slot := self._inputs.slots[self._inputs.sampled_rows[~key]])
                self.table[slot, MASKED], self.table[~key, self.layout.row_mask :][: len(mask)] = BY_ROW, mask
        self._pass.sampling.run()
        for slot in by_row:
            self.table[slot, MASKED] = 0
        results = self._results[: self.batch.sampled]
        if self._role.share_tokens and len(results) and not self.layout.pooled_width:
            self._role.share_tokens(tokens := results[:, TOKEN].copy())
            inputs, rows = self._inputs, self._inputs.sampled_rows[: len(tokens)]
            self.table[inputs.slots[rows], self.layout.tokens + inputs.positions[rows] + 1] = tokens.clip(0)
        result = read_results(results)
        return lambda: result


def as_array(rows: native.Rows) -> NDArray[np.float32]:
    count = ctypes.c_int32.from_address(rows.count).value
    floats = np.frombuffer((ctypes.c_float * (count * rows.stride)).from_address(rows.data), np.float32)
    return floats.reshape(count, rows.stride)[:, : rows.width]
