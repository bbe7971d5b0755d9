"""What a back end gives the worker beside its ops: room for weights and the KV cache, and runners."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...common.host import available_memory, total_memory
from ...common.lifecycle.heartbeat import Heart
from ..cache.spec import CacheSpec
from ..engine.step import Runner
from .block_copies import BlockMover
from .composite import PackedRows, SubmatrixForm, random_rows
from .dtypes import FLOAT32, DType, RawArray
from .eager import EagerRunner
from .file_reader import FileReader
from .ops import Activations, Batch, LayerCache, Matrix, Ops, Vector
from .peer_sum import PeerSum
from .quantizing import Quantized, Recipe
from .slot_table import SlotLayout

Submatrix: TypeAlias = Any  # Each back end has its own type.
Forward = Callable[[Batch, Sequence[LayerCache]], Activations]


@dataclass(frozen=True)
class StepLimits:
    sequences: int  # Also the most rows that one step samples.
    tokens: int
    layout: SlotLayout
    has_adapters: bool = False  # Some steps may. The forward pass is then prepared both with them and without.


class Memory(NamedTuple):
    """Of the device, in bytes."""

    available: int
    total: int


class Role(NamedTuple):
    """What a rank does in a step. By default, all of it."""

    samples: bool = True  # If not, its forward pass returns nothing.
    # Sends a step's sampled tokens to the other tensor-parallel ranks, or receives them in place, to be appended.
    share_tokens: Callable[[Any], None] | None = None
    on_stream: bool = True  # Its exchanges do not wait on the host.
    capturable: bool = True  # Every rank can use CUDA graphs.


class Backend(Ops):
    on_gpu = False
    file_reader: FileReader | None = None
    role = Role()
    label: str  # For people, such as "cpu (avx512)".
    identity: str  # Everything about it that can change a bit of the logits.
    dtype: DType  # Of the matrices.

    @property
    def captures(self) -> bool:
        """Whether it will use CUDA graphs. They pad a step's rows, so ranks must agree on it."""
        return False

    def share_threads(self, other: "Backend") -> None:
        """Before any weight is made: run on the threads of a back end of the same kind, with which it takes turns."""
        return

    def new_peer_sum(self, rank: int, ranks: int, heart: Heart) -> PeerSum | None:
        """For this one of a stage's ranks, if the back end has such a sum."""
        return None

    def memory(self) -> Memory:
        return Memory(available_memory(), total_memory())

    def warm_up(self, forward: Forward, limits: StepLimits, specs: Sequence[CacheSpec]) -> int:
        """On a GPU: test, tune and run the model before its weights are read, which may change `label` and `identity`.

        Return the most memory that it took, with its weights and without a cache.
        """
        raise NotImplementedError

    @abstractmethod
    def new_matrix(self, shape: tuple[int, ...], gated: bool) -> Matrix:
        """Room for [outputs, inputs] weights. Write every row before using it."""

    @abstractmethod
    def write_rows(self, matrix: Matrix, first_row: int, rows: RawArray) -> None:
        """Convert and copy. The caller may reuse `rows` once this returns."""

    def write_random(self, matrix: Matrix, shape: tuple[int, ...], seed: int) -> None:
        """Fill it so that a product is about as large as its input."""
        rng, (outputs, inputs), step = np.random.default_rng(seed), shape, 64
        pool = rng.standard_normal(2 * step * inputs, np.float32) / np.float32(inputs**0.5)
        for first in range(0, outputs, step):
            rows = pool[rng.integers(step * inputs) :][: min(step, outputs - first) * inputs]
            self.write_rows(matrix, first, RawArray(rows.reshape(-1, inputs).view(np.int32), FLOAT32))

    @abstractmethod
    def new_submatrix(self, form: SubmatrixForm) -> Submatrix:
        """Room for a submatrix of a composite matrix. Write every row before using it."""

    @abstractmethod
    def write_submatrix(self, submatrix: Submatrix, place: int, first_row: int, rows: RawArray | PackedRows) -> None:
        """To that place in its stack. The rows are packed if the submatrix is."""

    def write_random_submatrix(self, submatrix: Submatrix, form: SubmatrixForm, seed: int) -> None:
        for place in range(form.stack):
            self.write_submatrix(
                submatrix, place, 0, random_rows(form, form.rows, np.random.default_rng([seed, place]))
            )

    @abstractmethod
    def quantize(self, rows: RawArray, recipe: Recipe) -> Quantized:
        """The rows' length is a multiple of the recipe's group, and of SMALLEST_GROUP."""

    @abstractmethod
    def write_vector(self, vector: Vector, values: NDArray[np.float32]) -> None:
        """At its start. A slice of a vector is a vector."""

    @abstractmethod
    def new_elements(self, shape: tuple[int, ...], is_summed_down: bool = False) -> Any:
        """An array of zeros in the matrices' type, which can be sliced. The back end may lay it out by columns."""

    @abstractmethod
    def write_slice(self, target: Any, values: RawArray) -> None:
        """Fill a slice of such an array or of a vector with values of its own type, after the steps launched so far."""

    @abstractmethod
    def block_bytes(self, specs: Sequence[CacheSpec]) -> int:
        """The size of one block of the KV cache, which holds the largest group of these layers."""

    @abstractmethod
    def new_cache(self, specs: Sequence[CacheSpec], blocks: int) -> list[LayerCache]: ...

    @abstractmethod
    def new_mover(self, specs: Sequence[CacheSpec], caches: Sequence[LayerCache]) -> BlockMover:
        """For what `new_cache` has made of these."""

    @abstractmethod
    def new_runner(self, forward: Forward, caches: Sequence[LayerCache], limits: StepLimits) -> Runner:
        """What runs `forward` for each step, and samples from its logits."""

    @abstractmethod
    def new_eager_runner(self) -> EagerRunner:
        """Call it once the weights are written."""
