"""Every matrix of a model is one of these, whatever the format that it is stored in."""

from collections.abc import Iterator, Mapping, Sequence

from ..backends.composite import Composite
from ..backends.gating import SILU, Gating
from ..backends.ops import Activations, Matrix
from ..checkpoint.parameters import Kind, Parameter
from .base import Context, Sublayer
from .sharding import Dim, Replicated, Shard, source_of


class Linear(Sublayer):
    """Several modules with the same inputs, such as q, k and v, run as one product with their outputs side by side.

    With sharded outputs it is column-parallel. With sharded inputs it is row-parallel: the ranks sum their products.
    """

    def __init__(
        self,
        outputs: Sequence[tuple[str, Dim]],
        *inputs: Dim,
        bias: bool = False,
        kind: Kind = Kind.MATRIX,
        gating: Gating = SILU,
        sums: bool = True,
        role: str = "",
    ) -> None:
        """`outputs` has each module's name in the checkpoint, with its rows. A convolution has several `inputs`.

        Unless it `sums`, a row-parallel one leaves the sum over ranks to its caller. A `role` tells it from
        another that has other rows of the same module.
        """
        self._gating, self._sums = gating, sums
        self.outputs, self.inputs, self.bias, self.kind = outputs, inputs, bias, kind
        self.name, self.bias_name = (f"{outputs[0][0]}.{part} {role}".rstrip() for part in ("weight", "bias"))
        self.is_row_parallel = not all(isinstance(dim, Replicated) for dim in inputs)

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        held = [(module, rows) for module, rows in self.outputs if rows.kept(shard)]
        weights = (source_of(f"{module}.weight", shard, rows, *self.inputs) for module, rows in held)
        yield Parameter(self.name, self.kind, tuple(weights))
        if self.bias and not (self.is_row_parallel and shard.tp_rank):  # A sum over ranks must have it only once.
            biases = (source_of(f"{module}.bias", shard, rows) for module, rows in held)
            yield Parameter(self.bias_name, Kind.VECTOR, tuple(biases))

    def tp_limits(self, expert_parallel: bool) -> Mapping[str, int]:
        dims = (*(rows for _, rows in self.outputs), *self.inputs)
        return {what: count for dim in dims for what, count in dim.tp_limits.items()}

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        outputs = [len(rows.kept(Shard())) for _, rows in self.outputs]
        gating = self._gating != SILU and self._gating
        return {"matrix": [outputs, [dim.size for dim in self.inputs]], "bias": self.bias, "gating": gating}

    def forward(self, x: Activations, context: Context) -> Activations:
        ops, matrix, is_gated = context.ops, context.weights[self.name], self.kind is Kind.GATED_MATRIX
        if stack := context.adapters.get(self.name):  # It changes both halves before they are joined.
            y = self._multiply(x, ops.ungated(matrix) if is_gated else matrix, False, context)
            ops.adapt(y, x, stack, context.rows, context.batch)
            y = ops.gate_halves(y, self._gating) if is_gated else y
        else:
            y = self._multiply(x, matrix, is_gated, context)
        return context.all_reduce(y) if self.is_row_parallel and self._sums else y

    def _multiply(self, x: Activations, matrix: Matrix, is_gated: bool, context: Context) -> Activations:
        ops, bias = context.ops, context.weights.get(self.bias_name)
        if isinstance(matrix, Composite):
            return ops.mixed_linear(x, matrix, bias, None, self._gating)
        return ops.gated_linear(x, matrix, bias, self._gating) if is_gated else ops.linear(x, matrix, bias)


def unquantized_linear(module: str, outputs: int, *inputs: int, bias: bool) -> Linear:
    """One that a rank holds whole, in 16 or 32 bits, as in a vision tower."""
    return Linear([(module, Replicated(outputs))], *map(Replicated, inputs), bias=bias, kind=Kind.TABLE)
