"""The places in a model that an adapter can change, found from its layers, so that no family needs code for it."""

import enum
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..checkpoint.parameters import Kind
from ..layers.base import Layer
from ..layers.block import Block
from ..layers.decoder import Stage
from ..layers.embedding import Embedding, LogitsHead
from ..layers.linear import Linear
from ..layers.norms import NormedOutput, RMSNorm
from ..layers.pooling import SOME_TOKENS
from ..layers.sharding import Dim, Replicated


class SiteKind(enum.Enum):
    LINEAR, EMBEDDING, HEAD, NORM = range(4)


class Site(NamedTuple):
    """One layer that applies adapters. An embedding's inputs are its tokens."""

    name: str  # By which the layer finds its stack.
    kind: SiteKind
    outputs: Sequence[tuple[str, Dim]]
    inputs: Dim = Replicated(0)
    tensor: str = ""  # Its weights in the base checkpoint, unless each module has its own.
    has_bias: bool = False
    is_row_parallel: bool = False
    offset: float = 0.0  # A norm's weights are the stored ones plus this.

    @property
    def parts(self) -> list[tuple[str, list[Dim]]]:
        """Each run of outputs that come from one module."""
        runs = itertools.groupby(self.outputs, key=lambda output: output[0])
        return [(module, [dim for _, dim in run]) for module, run in runs]


class Module(NamedTuple):
    """A module of the whole model, as PEFT knows it."""

    number: int
    site: Site  # Any of those that it is a part of.
    outputs: int

    @property
    def weight_shape(self) -> tuple[int, ...]:
        shape = self.outputs, self.site.inputs.size
        return {SiteKind.NORM: shape[:1], SiteKind.EMBEDDING: shape[::-1]}.get(self.site.kind, shape)


def sites_of(stage: Stage) -> Iterator[Site]:
    layers = stage.walk()
    of_heads = [layer.matrix for layer in layers if isinstance(layer, LogitsHead)]
    for layer in layers:
        if isinstance(layer, Embedding):
            ((module, tokens),), (width,) = layer.table.outputs, layer.table.inputs
            yield Site(layer.table.name, SiteKind.EMBEDDING, [(module, width)], tokens)
        elif isinstance(layer, LogitsHead):
            matrix = layer.matrix
            yield Site(
                layer.module, SiteKind.HEAD, [(layer.module, matrix.outputs[0][1])], matrix.inputs[0], matrix.name
            )
        elif isinstance(layer, Linear) and _is_adaptable(layer) and layer not in of_heads:
            site = Site(layer.name, SiteKind.LINEAR, layer.outputs, layer.inputs[0])
            yield site._replace(has_bias=layer.bias, is_row_parallel=layer.is_row_parallel)
    for norm in _norms_of_the_stream(stage, layers):
        offset = norm.weight.offset / norm.weight.factor
        yield Site(norm.module, SiteKind.NORM, [(norm.module, Replicated(norm.size))], offset=offset)


def modules_of(whole: Stage) -> dict[str, Module]:
    found = {module: (site, dim.size) for site in sites_of(whole) for module, dim in site.outputs}
    return {name: Module(number, *own) for number, (name, own) in enumerate(found.items())}


def _is_adaptable(linear: Linear) -> bool:
    return linear.kind is not Kind.TABLE and not linear.name.endswith(SOME_TOKENS)


def _norms_of_the_stream(stage: Stage, layers: list[Layer]) -> list[RMSNorm]:
    """The others are applied within attention's own kernels."""
    owners = (layer for layer in layers if isinstance(layer, Block | NormedOutput))
    children = [*(child for owner in owners for child in vars(owner).values()), *(stage.end or ())]
    return [each for each in children if isinstance(each, RMSNorm) and each.size == stage.hidden_size]
