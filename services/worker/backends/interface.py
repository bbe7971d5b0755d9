"""The ops that a model is written in, and what else a back end gives the worker.

A back end may run an op at once, or record it to be replayed, so a model never looks inside what an op returns.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from ...common.host import available_memory, total_memory
from ..engine.step import Runner
from .composite import Composite, PackedRows, PieceForm, Router, WideNorm, random_rows
from .dtypes import FLOAT32, DType, RawArray
from .slot_table import SlotLayout

# Each back end has its own type for each of these.
Activations: TypeAlias = Any  # A row for each of the batch's tokens.
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
LayerCache: TypeAlias = Any
Batch: TypeAlias = Any
Piece: TypeAlias = Any
Routes: TypeAlias = Any  # Each token's experts, and their weights.

Forward = Callable[[Batch, Sequence[LayerCache]], Activations]


@dataclass(frozen=True)
class Attention:
    """One layer's attention. A row of its fused projection holds all query heads, then keys, then values."""

    head_starts: tuple[int, ...]  # KV head h serves the query heads from head_starts[h] up to head_starts[h + 1].
    head_size: int
    rotary_size: int  # How many of a head's dimensions rotate.
    rotary_table: Vector  # [positions, rotary_size]: cosines, then sines.
    window: int = 0  # How many positions a token sees, itself included, or 0 for all.
    q_norm: Vector | None = None
    k_norm: Vector | None = None
    norm_eps: float = 0.0

    @property
    def heads(self) -> int:
        return self.head_starts[-1]

    @property
    def kv_heads(self) -> int:
        return len(self.head_starts) - 1


@dataclass(frozen=True)
class CacheShape:
    layers: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class StepLimits:
    sequences: int  # Also the most rows that one step samples.
    tokens: int
    layout: SlotLayout


class Memory(NamedTuple):
    """Of the device, in bytes."""

    available: int
    total: int


class Role(NamedTuple):
    """A rank's part in a step. By default, all of it."""

    samples: bool = True  # If not, its forward pass returns nothing.
    # Sends a step's sampled tokens to the other tensor ranks, or receives them in place, to be appended.
    share_tokens: Callable[[Any], None] | None = None
    on_stream: bool = True  # Its exchanges do not wait on the host.
    capturable: bool = True  # Every rank can use CUDA graphs.


class Backend(ABC):
    on_gpu = False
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

    def memory(self) -> Memory:
        return Memory(available_memory(), total_memory())

    def rehearse(self, forward: Forward, limits: StepLimits, shape: CacheShape) -> int:
        """On a GPU: try the model out before its weights are read, which may change `label` and `identity`.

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
    def new_piece(self, form: PieceForm) -> Piece:
        """Room for a piece of a composite matrix. Write every row before using it."""

    @abstractmethod
    def write_piece(self, piece: Piece, place: int, first_row: int, rows: RawArray | PackedRows) -> None:
        """To that place in its stack. The rows are packed if the piece is."""

    def write_random_piece(self, piece: Piece, form: PieceForm, seed: int) -> None:
        for place in range(form.stack):
            self.write_piece(piece, place, 0, random_rows(form, form.rows, np.random.default_rng([seed, place])))

    @abstractmethod
    def new_vector(self, values: NDArray[np.float32]) -> Vector:
        """A norm's weights, a bias or a table. The caller must not change `values` afterwards."""

    @abstractmethod
    def write_vector(self, vector: Vector, values: NDArray[np.float32]) -> None:
        """At its start. A slice of a vector is a vector."""

    @abstractmethod
    def block_bytes(self, shape: CacheShape) -> int:
        """The size of one block of the KV cache, over all layers."""

    @abstractmethod
    def new_cache(self, shape: CacheShape, blocks: int) -> list[LayerCache]: ...

    @abstractmethod
    def new_runner(self, forward: Forward, caches: Sequence[LayerCache], limits: StepLimits) -> Runner:
        """What runs `forward` for each step, and samples from its logits."""

    @abstractmethod
    def new_rows(self, batch: Batch, width: int, sampled_only: bool = False) -> Activations:
        """Room for float32 that other ranks send: a row for each token, or the logits of each row that samples."""

    def between_ranks(self, exchange: Callable[..., None], *operands: Activations) -> None:
        """At this point of every step, call `exchange` with the operands as tensors or arrays."""
        exchange(*operands)

    def sum_parts(self, parts: Any, out: Any) -> None:
        """On torch's tensors, for an exchange: add the rows of `parts` from first to last, in float32."""
        add_in_order(parts, out)

    @abstractmethod
    def embed(self, table: Matrix, batch: Batch, first_token: int = 0) -> Activations:
        """Each token's row of the table, as float32: the start of the residual stream. Zeros if it has none.

        The step's features take the place of their rows.
        """

    @abstractmethod
    def add_norm(self, residual: Activations, x: Activations | None, weight: Vector, eps: float) -> Activations:
        """Add `x` to `residual`, in place. Return the sum's RMS norm."""

    @abstractmethod
    def linear(self, x: Activations, matrix: Matrix, bias: Vector | None) -> Activations: ...

    @abstractmethod
    def gated_linear(self, x: Activations, matrix: Matrix, bias: Vector | None) -> Activations:
        """A linear, then silu(first half) * second half."""

    @abstractmethod
    def mixed_linear(
        self, x: Activations, matrix: Composite, bias: Vector | None, routes: Routes = None
    ) -> Activations:
        """A linear, gated if the matrix is. With routes it gives a row for each of a token's experts, and takes those
        or the tokens' own rows. The row of an expert on another rank holds anything.
        """

    @abstractmethod
    def route(self, logits: Activations, bias: Vector | None, router: Router, batch: Batch) -> Routes:
        """`bias` is added to the scores for the choice alone."""

    @abstractmethod
    def combine(self, x: Activations, routes: Routes) -> Activations:
        """Each token's weighted sum over this rank's experts, from its best to its last."""

    @abstractmethod
    def sum_squares(self, qkv: Activations, norm: WideNorm) -> Activations:
        """[tokens, 2] in float32: of this rank's queries, and of the keys that it counts."""

    @abstractmethod
    def normalize(self, qkv: Activations, squares: Activations, norm: WideNorm) -> None:
        """In place, given the sums over all ranks."""

    @abstractmethod
    def rotate_and_store(self, qkv: Activations, attention: Attention, cache: LayerCache, batch: Batch) -> None:
        """Norm and rotate queries, in place, and keys. Write keys and values to the cache."""

    @abstractmethod
    def attend(self, qkv: Activations, attention: Attention, cache: LayerCache, batch: Batch) -> Activations:
        """Causal attention of the queries. All keys and values come from the cache, this step's too."""

    @abstractmethod
    def logits(self, x: Activations, matrix: Matrix, batch: Batch) -> Activations:
        """A linear, to float32, of only the rows that sample. The matrix may be a composite."""


def add_in_order(parts: Any, out: Any) -> None:
    total = parts[0].float() + parts[1]
    for part in parts[2:]:
        total += part
    out.copy_(total)
