"""The ops that layers are written in.

A back end may run an op at once, or record it to be replayed, so a layer never looks inside what an op returns.
"""

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .adapters import AdaptedRows, AdapterStack
from .composite import Composite, Router, WideNorm
from .encoders import EncoderAttention, PoolingType
from .gating import SILU, Gating
from .recurrence import Convolution, GatedNorm, Recurrence

# Each back end has its own type for each of these.
Activations: TypeAlias = Any  # A row for each of the batch's tokens.
Matrix: TypeAlias = Any
Vector: TypeAlias = Any
LayerCache: TypeAlias = Any
Batch: TypeAlias = Any
Routes: TypeAlias = Any  # Each token's experts, and their weights.
Head: TypeAlias = Callable[[Activations, Batch], Activations]


class Activation(enum.IntEnum):
    """As in the CPU kernels' ops.h."""

    SILU = 0
    GELU = 1
    GELU_TANH = 2
    TANH = 3
    RELU = 4


@dataclass(frozen=True)
class AttentionParams:
    """One layer's attention. A row of its fused projection holds all query heads, then keys, then values."""

    head_starts: tuple[int, ...]  # KV head h serves the query heads from head_starts[h] up to head_starts[h + 1].
    head_size: int
    rotary_size: int  # How many of a head's dimensions rotate.
    rotary_table: Vector  # [positions, rotary_size]: cosines, then sines.
    window: int = 0  # How many positions a token sees, itself included, or 0 for all.
    q_norm: Vector | None = None
    k_norm: Vector | None = None
    norm_eps: float = 0.0
    scale: float | None = None  # Of the scores. By default, one over the root of the head size.
    pair_distance: int = 0  # From the first dimension of a rotated pair to the second. By default, rotary_size / 2.
    norms_values: bool = False  # With no weight.
    stores: bool = True  # If not, a row has only queries, and the cache is an earlier layer's.
    sinks: Vector | None = None  # For each query head, a score that has no value.
    query_scales: Vector | None = None  # For each position.
    # An FP8 cache holds keys and values divided by these: each KV head's for keys, and then for values. By default, 1.
    cache_scales: Vector | None = None
    # In latent attention, a key's first `latent_size` columns are its value, and the others rotate.
    latent_size: int = 0
    is_interleaved: bool = False  # Those rotate in pairs of neighbours.
    # These two use the offsets that image_rows.py describes.
    rotary_axes: Vector | None = None  # M-RoPE: for each rotated pair, the number of the axis that gives its position.
    sees_whole_images: bool = False  # An image's token also sees that image's later ones.
    skips_first: bool = False  # Only the first token sees the first position.

    @property
    def kernel_window(self) -> int:
        return -1 if self.skips_first else self.window

    @property
    def value_size(self) -> int:
        return self.latent_size or self.head_size

    @property
    def second_half(self) -> int:
        return self.pair_distance or self.rotary_size // 2

    @property
    def heads(self) -> int:
        return self.head_starts[-1]

    @property
    def kv_heads(self) -> int:
        return len(self.head_starts) - 1


class Ops(ABC):
    @abstractmethod
    def new_vector(self, values: NDArray[np.float32]) -> Vector:
        """A norm's weights, a bias or a table. The caller must not change `values` afterwards."""

    @abstractmethod
    def new_rows(self, batch: Batch, width: int, sampled_only: bool = False) -> Activations:
        """Room for float32 that other ranks send: a row for each token, or the logits of each row that samples."""

    def between_ranks(self, exchange: Callable[..., None], *operands: Activations) -> None:
        """At this point of every step, call `exchange` with the operands as tensors or arrays."""
        exchange(*operands)

    def on_sampled_rows(self, head: Head, x: Activations, batch: Batch) -> Activations:
        """End the forward pass with `head(x, batch)`. A back end may put it off, and run it with a batch of its own."""
        return head(x, batch)

    def sum_parts(self, parts: Any, out: Any) -> None:
        """On torch's tensors, for an exchange: add the rows of `parts` from first to last, in float32."""
        add_in_order(parts, out)

    @abstractmethod
    def embed(
        self, table: Matrix, batch: Batch, first_token: int = 0, scale: float = 1.0, stand_in: int = -1
    ) -> Activations:
        """Each token's row of the table times `scale`, as float32, or zeros if the table lacks it.

        The first columns of the step's features take the place of their rows, unscaled. If `stand_in` is a token, those
        rows are that token's instead. The table may be a composite of 8-bit integers, with its columns in order.
        """

    @abstractmethod
    def feature_columns(self, batch: Batch, first_column: int, width: int) -> Activations:
        """Of the step's features, as float32. The other rows are zeros."""

    @abstractmethod
    def add_columns(self, residual: Activations, wide: Activations, first_column: int) -> None:
        """Add as many columns of float32 rows, in place."""

    @abstractmethod
    def add_norm(self, residual: Activations, x: Activations | None, weight: Vector, eps: float) -> Activations:
        """Add `x` to `residual`, in place. Return the sum's RMS norm."""

    @abstractmethod
    def norm(self, x: Activations, weight: Vector, bias: Vector | None, eps: float) -> Activations:
        """In float32: a layer norm, or with no bias an RMS norm."""

    @abstractmethod
    def rms_norm(self, x: Activations, weight: Vector, eps: float) -> Activations:
        """Of a linear's output. If `weight` is shorter than a row, each run of that many columns is normed apart."""

    @abstractmethod
    def narrow(self, residual: Activations) -> Activations:
        """The rows as a linear takes them. The result may be `residual` itself."""

    @abstractmethod
    def add(self, total: Activations, x: Activations, factor: Vector | None = None) -> None:
        """In place. `factor` has one number, which multiplies the sum."""

    @abstractmethod
    def scale(self, x: Activations, factor: float) -> None:
        """In place."""

    @abstractmethod
    def soft_cap(self, logits: Activations, cap: float) -> None:
        """cap * tanh(logits / cap), in place."""

    @abstractmethod
    def gate(self, gates: Activations, gated: Activations, first_column: int, gating: Gating) -> None:
        """Join a linear's output, in place, with as many columns of float32 rows."""

    @abstractmethod
    def activate(self, x: Activations, kind: Activation, times: Activations | None = None) -> Activations:
        """`x` comes from a linear, and may be overwritten."""

    @abstractmethod
    def square_relu(self, x: Activations) -> None:
        """In place."""

    @abstractmethod
    def multiply_by_sigmoid(self, x: Activations, gates: Activations) -> None:
        """In place. `gates` is a linear's output, with a column for each of `x`, or one for all."""

    @abstractmethod
    def linear(self, x: Activations, matrix: Matrix, bias: Vector | None) -> Activations: ...

    @abstractmethod
    def gated_linear(self, x: Activations, matrix: Matrix, bias: Vector | None, gating: Gating = SILU) -> Activations:
        """A linear whose first half gates its second."""

    @abstractmethod
    def mixed_linear(
        self, x: Activations, matrix: Composite, bias: Vector | None, routes: Routes = None, gating: Gating = SILU
    ) -> Activations:
        """A linear, gated if the matrix is. With routes it gives a row for each of a token's experts, and takes those
        or the tokens' own rows. The row of an expert on another rank holds anything. `bias` then has every expert's.
        """

    @abstractmethod
    def per_head_linear(self, x: Activations, matrices: Composite, width: int) -> Activations:
        """`matrices` is one plain stack, with a matrix for each of the heads that lie side by side in `x`.

        Each takes its head's first columns, and fills the first of its `width`. The others hold anything.
        """

    @abstractmethod
    def route(
        self, logits: Activations, bias: Vector | None, router: Router, batch: Batch, scales: Vector | None = None
    ) -> Routes:
        """`bias` is added to the scores for the choice alone. `scales` multiply each expert's final weight."""

    @abstractmethod
    def combine(self, x: Activations, routes: Routes, shared: Activations | None = None) -> Activations:
        """Each token's row of `shared`, plus its weighted sum over this rank's experts, from its best to its last."""

    @abstractmethod
    def sum_squares(self, qkv: Activations, norm: WideNorm) -> Activations:
        """[tokens, 2] in float32: of this rank's queries, and of the keys that it counts."""

    @abstractmethod
    def normalize(self, qkv: Activations, squares: Activations, norm: WideNorm) -> None:
        """In place, given the sums over all ranks."""

    @abstractmethod
    def rotate_and_store(self, qkv: Activations, attention: AttentionParams, cache: LayerCache, batch: Batch) -> None:
        """Norm and rotate queries, in place, and keys. Write keys and values to the cache."""

    @abstractmethod
    def store_latents(
        self,
        queries: Activations,
        unfolded: Activations,
        latents: Activations,
        attention: AttentionParams,
        cache: LayerCache,
        batch: Batch,
    ) -> None:
        """The same for latent attention. Norm the latents with `k_norm`, rotate the columns after them, and store both.

        The last columns of each head of `unfolded` are rotated, and become the last of that head in `queries`.
        """

    @abstractmethod
    def attend(self, qkv: Activations, attention: AttentionParams, cache: LayerCache, batch: Batch) -> Activations:
        """Causal attention of the queries. All keys and values come from the cache, this step's too."""

    def store_and_attend(
        self, qkv: Activations, attention: AttentionParams, cache: LayerCache, batch: Batch
    ) -> Activations:
        """`rotate_and_store` and then `attend`, which a back end may fuse. Afterwards `qkv` holds anything."""
        self.rotate_and_store(qkv, attention, cache, batch)
        return self.attend(qkv, attention, cache, batch)

    @abstractmethod
    def attend_all(self, queries: Activations, keys: Activations, values: Activations, heads: int) -> Activations:
        """Every query sees every key. There is no cache."""

    @abstractmethod
    def convolve(self, x: Activations, convolution: Convolution, cache: LayerCache, batch: Batch) -> Activations:
        """Over each sequence's rows, and the inputs before them that its state holds."""

    @abstractmethod
    def recur(
        self, qkv: Activations, gates: Activations, recurrence: Recurrence, cache: LayerCache, batch: Batch
    ) -> Activations:
        """`gates` is float32: each head's gate, and in a delta net then each head's second gate."""

    @abstractmethod
    def gated_norm(self, x: Activations, gates: Activations, norm: GatedNorm) -> None:
        """In place, with the last columns of `gates`."""

    @abstractmethod
    def previous_rows(self, x: Activations, ring: Vector, batch: Batch) -> Activations:
        """Each token gets the row of the position before it: from `x` if the step has that, or else from `ring`."""

    @abstractmethod
    def keep_rows(self, x: Activations, ring: Vector, batch: Batch) -> None:
        """Put each sequence's last rows in ring[slot, position modulo its length]. What is not finite becomes 0."""

    @abstractmethod
    def logits(self, x: Activations, matrix: Matrix, batch: Batch) -> Activations:
        """A linear, to float32, of only the rows that sample. The matrix may be a composite."""

    @abstractmethod
    def add_positions(self, residual: Activations, positions: Vector, segments: Vector | None, batch: Batch) -> None:
        """Add each token's row of both tables, in place. If `segments` has only one row, every token gets that."""

    @abstractmethod
    def add_layer_norm(
        self,
        residual: Activations,
        x: Activations | None,
        weight: Vector,
        bias: Vector | None,
        eps: float,
        replaces: bool,
    ) -> Activations:
        """Add `x` to `residual`, in place. Return the sum's layer norm, which `replaces` the sum there if asked."""

    @abstractmethod
    def rotate(self, qkv: Activations, attention: EncoderAttention, rotary_table: Vector, batch: Batch) -> None:
        """Rotate whole heads of queries and keys, in place."""

    @abstractmethod
    def attend_within(self, qkv: Activations, attention: EncoderAttention, batch: Batch) -> Activations:
        """Each of the step's sequences must be whole. There is no cache."""

    @abstractmethod
    def pool(self, x: Activations, kind: PoolingType, batch: Batch) -> Activations:
        """A float32 row for each sequence that ends in this step. Only LAST works if it did not also start there."""

    @abstractmethod
    def ungated(self, matrix: Matrix | Composite) -> Matrix | Composite:
        """The same weights, as a matrix whose product has all the gates and then all that they gate."""

    @abstractmethod
    def gate_halves(self, halves: Activations, gating: Gating) -> Activations:
        """Join such a product, to the very bits that the gated linear gives."""

    @abstractmethod
    def adapt(
        self, y: Activations, x: Activations | None, stack: AdapterStack, rows: AdaptedRows, batch: Batch
    ) -> None:
        """Apply each row's adapter to what a linear made of `x`, or with no `x` to a norm's result. In place."""

    @abstractmethod
    def adapt_embedding(self, y: Activations, stack: AdapterStack, batch: Batch, tokens: range, scale: float) -> None:
        """The same after `embed`, on a rank that has these tokens."""


def add_in_order(parts: Any, out: Any) -> None:
    total = parts[0].float() + parts[1]
    for part in parts[2:]:
        total += part
    out.copy_(total)
