"""What a layer says about itself, and what its forward pass is given.

A layer describes the whole of its part of the model, and holds no weight. So a plan can ask what any rank of any layout
would hold, without a device.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..backends.adapters import AdaptedRows, AdapterStack
from ..backends.dtypes import FLOAT32, DType
from ..backends.ops import Activations, Batch, LayerCache, Ops
from ..cache.spec import CacheSpec
from ..checkpoint.names import Rename
from ..checkpoint.parameters import Parameter
from .sharding import Shard

if TYPE_CHECKING:  # It imports torch, which one rank on the CPU does without.
    from ..parallel.communicator import Communicator


class Cost(NamedTuple):
    """Of one token on one rank, roughly."""

    activations: int = 0  # How many numbers it holds at once.
    multiplies: int = 0
    multiplies_per_position: int = 0  # For each earlier token that it attends to.
    table_width: int = 0  # How many numbers it keeps for each position of the context, whatever the batch.


class Layer:
    """Attributes that are layers, or lists of layers, are its children. Each method speaks for this layer alone."""

    def parameters(self, shard: Shard) -> Iterable[Parameter]:
        """The tensors that this rank holds."""
        return ()

    def renames(self) -> Mapping[str, Rename]:
        """By module name: how to read tensors that some checkpoints store in another form."""
        return {}

    def tp_limits(self, expert_parallel: bool) -> Mapping[str, int]:
        """What every tensor-parallel rank needs some of, with how many there are."""
        return {}

    def cache(self, shard: Shard) -> CacheSpec | None:
        return None

    def cost(self, shard: Shard) -> Cost:
        return Cost()

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        """For the fingerprint: its sizes and settings. Names of tensors change no bit, and are left out."""
        return {}

    def prepare(self, context: "Context") -> Any:
        """What its forward pass needs and should not work out at every step. It goes to `context.constants`."""
        return None

    def walk(self) -> list["Layer"]:
        """All layers within it, and then itself. They come in the order of their attributes, and each only once."""
        return list(dict.fromkeys(self._descendants()))

    def _descendants(self) -> Iterator["Layer"]:
        for value in vars(self).values():
            for child in value if isinstance(value, list | tuple) else [value]:
                if isinstance(child, Layer):
                    yield from child._descendants()
        yield self


class Sublayer(Layer):
    """One that turns each token's row into another, as attention and an MLP do."""

    def forward(self, x: Activations, context: "Context") -> Activations:
        raise NotImplementedError


@dataclass(frozen=True)
class Context:
    """One rank's weights and ops, and the batch that they run on."""

    ops: Ops
    weights: Mapping[str, Any]  # By the parameters' names.
    shard: Shard = field(default_factory=Shard)
    communicator: "Communicator | None" = None
    max_model_len: int = 0
    dtype: DType = FLOAT32  # Of the matrices.
    constants: dict[Layer, Any] = field(default_factory=dict)
    batch: Batch = None
    caches: Mapping[Layer, LayerCache] = field(default_factory=dict)
    side_input: Activations = None  # See `SideInput`.
    adapters: Mapping[str, AdapterStack] = field(default_factory=dict)  # By a layer's name, if the batch has any.
    rows: AdaptedRows = AdaptedRows.EVERY  # Those that a linear is given.

    @property
    def tensor_parallel(self) -> "Communicator | None":
        return self.communicator if self.shard.tp_size > 1 else None

    def all_reduce(self, x: Activations) -> Activations:
        """Sum it over the tensor-parallel ranks, in place."""
        if ranks := self.tensor_parallel:
            ranks.all_reduce(x)
        return x

    def prepared_for(self, root: Layer) -> "Context":
        prepared = replace(self, constants={})
        for layer in root.walk():
            prepared.constants[layer] = layer.prepare(prepared)
        return prepared


def all_parameters(root: Layer, shard: Shard) -> Iterator[Parameter]:
    """In the order in which a step reads them, which is how the CPU lays them out."""
    return (parameter for layer in root.walk() for parameter in layer.parameters(shard))


def all_fingerprint_terms(root: Layer, max_model_len: int) -> dict[str, list[object]]:
    """Each term's values over the layers. One that is zero or empty in all of them is left out."""
    terms: dict[str, list[object]] = {}
    for layer in root.walk():
        for name, value in layer.fingerprint_terms(max_model_len).items():
            terms.setdefault(name, []).append(value)
    return {name: values for name, values in terms.items() if any(values)}


def total_cost(root: Layer, shard: Shard) -> Cost:
    return Cost(*map(sum, zip(*(layer.cost(shard) for layer in root.walk()), strict=True)))
