"""One rank's room for adapters on its device, and the runner that fills it as steps say."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ...common.units import round_up
from ..backends.adapters import CONTENTS_WIDTH, RANK_MULTIPLE, AdapterStack
from ..backends.dtypes import FLOAT32, DType, RawArray
from ..backends.interface import Backend
from ..cache.adapter_slots import AdapterWrite
from ..engine.step import Masks, Runner, Step, StepResult
from ..layers.decoder import Stage
from ..layers.sharding import Shard
from .loading import Array
from .room import AdapterRoom
from .sites import Site, SiteKind, sites_of


class _Part(NamedTuple):
    """Where one module lies in a stack."""

    site: Site
    stack: AdapterStack
    number: int
    outputs: list[range]  # Those of the module's that this rank has, in the stack's order.


def _shapes(room: AdapterRoom, stage: Stage, shard: Shard) -> Iterator[tuple[Site, dict[str, tuple[int, ...]]]]:
    """Each site that has room, with the shapes of its stack's arrays."""
    slots, rank = room.slots, round_up(room.rank, RANK_MULTIPLE)
    for site in sites_of(stage):
        if room.changed.isdisjoint(modules := [module for module, _ in site.outputs]):
            continue
        outputs, inputs = sum(len(dim.kept(shard)) for _, dim in site.outputs), len(site.inputs.kept(shard))
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(("factors", "shifts"), (slots, outputs))
        if not room.low_rank.isdisjoint(modules):
            shapes |= {"down": (slots, len(site.parts), rank, inputs), "up": (slots, rank, outputs)}
        if not room.whole.isdisjoint(modules):
            shapes["whole"] = (slots, inputs, outputs) if site.kind is SiteKind.EMBEDDING else (slots, outputs, inputs)
        yield site, shapes


def stack_bytes(room: AdapterRoom, stage: Stage, shard: Shard, dtype: DType) -> int:
    arrays = (each for _, shapes in _shapes(room, stage, shard) for each in shapes.items())
    return sum(math.prod(shape) * Array[name.upper()].type_in(dtype).size for name, shape in arrays)


class AdapterStacks:
    def __init__(self, room: AdapterRoom, stage: Stage, shard: Shard, backend: Backend) -> None:
        self._shard, self._backend, self._room = shard, backend, room
        self._contents = backend.new_vector(np.zeros((room.slots, len(room.modules), CONTENTS_WIDTH), np.float32))
        self._parts = defaultdict[str, list[_Part]](list)
        self.by_site = {site.name: self._new_stack(site, shapes) for site, shapes in _shapes(room, stage, shard)}

    def randomize(self) -> None:
        """Fill the first slot with a made-up adapter that uses all its room, so that a GPU's self-test can fail."""
        backend, room, rng = self._backend, self._room, np.random.default_rng(0)
        contents = [[room.rank * (name in room.low_rank), 1, name in room.whole, 0] for name in room.modules]
        backend.write_slice(self._contents[0], RawArray.of(np.array(contents), FLOAT32))
        for seed, stack in enumerate(self.by_site.values()):
            for vector in stack.factors[0], stack.shifts[0]:
                backend.write_slice(vector, RawArray.of(rng.uniform(0.5, 1, len(vector)), FLOAT32))
            for array, terms in (stack.down, stack.inputs), (stack.up, stack.rank), (stack.whole, stack.inputs):
                if array is not None:
                    backend.write_random(array[0], (0, terms), seed)

    def write(self, write: AdapterWrite) -> None:
        """Take this rank's share of a piece."""
        (slot, piece), kind = write, Array(write.piece.kind)
        dtype = kind.type_in(self._backend.dtype)
        values = np.frombuffer(piece.values, dtype.bits).reshape(-1, piece.width)
        rows = slice(piece.first_row, piece.first_row + len(values))
        if kind is Array.CONTENTS:
            return self._backend.write_slice(self._contents[slot, rows], RawArray(values, dtype))
        for part in self._parts.get(piece.module, ()):
            for target, own in self._shares(part, kind, slot, rows, values):
                if own.size:
                    self._backend.write_slice(target, RawArray(np.ascontiguousarray(own), dtype))

    def _new_stack(self, site: Site, shapes: dict[str, tuple[int, ...]]) -> AdapterStack:
        backend = self._backend
        kept = [[dim.kept(self._shard) for dim in dims] for _, dims in site.parts]
        starts = tuple(itertools.accumulate((sum(map(len, ranges)) for ranges in kept), initial=0))
        numbers = [*(self._room.modules[module].number for module, _ in site.parts), 0]
        arrays = {name: backend.new_vector(np.zeros(shapes.pop(name), np.float32)) for name in ("factors", "shifts")}
        arrays |= {name: backend.new_elements(shape, is_summed_down=name == "up") for name, shape in shapes.items()}
        parts = backend.new_vector(np.array([starts, numbers], np.float32).T.copy())
        stack = AdapterStack(starts, parts, self._contents, **arrays)
        for index, ((module, _), outputs) in enumerate(zip(site.parts, kept, strict=True)):
            self._parts[module].append(_Part(site, stack, index, outputs))
        return stack

    def _shares(self, part: _Part, kind: Array, slot: int, rows: slice, values: Any) -> Iterator[tuple[Any, Any]]:
        """Slices of the stack, each with its values."""
        site, stack, inputs = part.site, part.stack, part.site.inputs.kept(self._shard)
        if kind is Array.DOWN:
            yield stack.down[slot, part.number, rows], values[:, inputs.start : inputs.stop]
            return
        if kind is Array.WHOLE and site.kind is SiteKind.EMBEDDING:
            yield _overlap(stack.whole[slot], inputs, rows, values)
            return
        if kind is Array.SHIFTS and site.is_row_parallel and self._shard.tp_rank:  # A sum over ranks has it once.
            values = np.zeros_like(values)
        column = stack.starts[part.number]
        for outputs in filter(None, part.outputs):
            columns, column = slice(column, column + len(outputs)), column + len(outputs)
            if kind is Array.WHOLE:
                yield _overlap(stack.whole[slot, columns], outputs, rows, values[:, inputs.start : inputs.stop])
            else:
                target = stack.up[slot] if kind is Array.UP else getattr(stack, kind.name.lower())[slot : slot + 1]
                yield target[rows, columns], values[:, outputs.start : outputs.stop]


def _overlap(target: Any, held: range, rows: slice, values: Any) -> tuple[Any, Any]:
    """`target` has a matrix's rows `held`, and `values` has its `rows`."""
    first = max(held.start, rows.start)
    end = max(first, min(held.stop, rows.stop))
    return target[first - held.start : end - held.start], values[first - rows.start : end - rows.start]


class RunnerWithAdapters(Runner):
    """A step that only writes has the result `empty`."""

    def __init__(self, runner: Runner, stacks: AdapterStacks, empty: StepResult) -> None:
        self._runner, self._stacks, self._empty, self.depth = runner, stacks, empty, runner.depth

    @property
    def progress(self) -> int:
        return self._runner.progress

    def launch(self, step: Step, masks: Callable[[], Masks] | None = None) -> Callable[[], StepResult]:
        for write in step.adapter_writes:
            self._stacks.write(write)
        return self._runner.launch(step, masks) if step.slots else lambda: self._empty
