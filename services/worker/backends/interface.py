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
from ..dtypes import FLOAT32, DType, RawArray
from ..engine.step import Runner
from .slot_table import SlotLayout

# Each back end has its own type for each of these.
Activations: TypeAlias = Any  # A row for each of the batch's tokens.
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
LayerCache: TypeAlias = Any
Batch: TypeAlias = Any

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
    capturable: bool = True  # A CUDA graph can hold its exchanges.
    # Sends a step's sampled tokens to the other tensor ranks, or receives them in place, to be appended.
    share_tokens: Callable[[Any], None] | None = None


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
    def new_vector(self, values: NDArray[np.float32]) -> Vector:
        """A norm's weights, a bias or a table. The caller must not change `values` afterwards."""

    @abstractmethod
    def write_vector(self, vector: Vector, values: NDArray[np.float32]) -> None: ...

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
        total = parts[0].float() + parts[1]
        for part in parts[2:]:
            total += part
        out.copy_(total)

    @abstractmethod
    def embed(self, table: Matrix, batch: Batch, first_token: int = 0) -> Activations:
        """Each token's row of the table, as float32: the start of the residual stream. Zeros if it has none."""

    @abstractmethod
    def add_norm(self, residual: Activations, x: Activations | None, weight: Vector, eps: float) -> Activations:
        """Add `x` to `residual`, in place. Return the sum's RMS norm."""

    @abstractmethod
    def linear(self, x: Activations, matrix: Matrix, bias: Vector | None) -> Activations: ...

    @abstractmethod
    def gated_linear(self, x: Activations, matrix: Matrix, bias: Vector | None) -> Activations:
        """A linear, then silu(first half) * second half."""

    @abstractmethod
    def rotate_and_store(self, qkv: Activations, attention: Attention, cache: LayerCache, batch: Batch) -> None:
        """Norm and rotate queries, in place, and keys. Write keys and values to the cache."""

    @abstractmethod
    def attend(self, qkv: Activations, attention: Attention, cache: LayerCache, batch: Batch) -> Activations:
        """Causal attention of the queries. All keys and values come from the cache, this step's too."""

    @abstractmethod
    def logits(self, x: Activations, matrix: Matrix, batch: Batch) -> Activations:
        """A linear, to float32, of only the rows that sample."""
