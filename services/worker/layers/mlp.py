"""Feed-forward layers. Ranks split their inner width."""

from collections.abc import Mapping, Sequence

from ..backends.gating import SILU, Gating
from ..backends.ops import Activation, Activations
from ..checkpoint.parameters import Kind
from .base import Context, Cost, Sublayer
from .linear import Linear
from .sharding import Dim, Replicated, Shard, Sharded


class SwiGLU(Sublayer):
    """down(silu(gate(x)) * up(x)), with the first two products and the activation in one kernel.

    Another `gating` makes it a GeGLU. `sums` is as in `Linear`.
    """

    linears = ("gate_proj", "up_proj", "down_proj")

    def __init__(
        self, module: str, hidden_size: int, width: int, bias: bool = False, gating: Gating = SILU, sums: bool = True
    ) -> None:
        hidden, self._inner = Replicated(hidden_size), Sharded(width, "MLP rows")
        self.gate_up = Linear(
            self.gate_and_up(module, self._inner), hidden, bias=bias, kind=Kind.GATED_MATRIX, gating=gating
        )
        self.down = Linear([(f"{module}.{self.linears[2]}", hidden)], self._inner, bias=bias, sums=sums)
        self._hidden_size = hidden_size

    def gate_and_up(self, module: str, inner: Dim) -> Sequence[tuple[str, Dim]]:
        """Where the checkpoint has them."""
        return [(f"{module}.{name}", inner) for name in self.linears[:2]]

    def cost(self, shard: Shard) -> Cost:
        width = len(self._inner.kept(shard))
        return Cost(width, 3 * self._hidden_size * width)

    def forward(self, x: Activations, context: Context) -> Activations:
        return self.down.forward(self.gate_up.forward(x, context), context)


class SquaredReLU(Sublayer):
    """down(relu(up(x)) ** 2). `sums` is as in `Linear`."""

    def __init__(self, module: str, hidden_size: int, width: int, bias: bool = False, sums: bool = True) -> None:
        hidden, self._inner = Replicated(hidden_size), Sharded(width, "MLP rows")
        self.up = Linear([(f"{module}.up_proj", self._inner)], hidden, bias=bias)
        self.down = Linear([(f"{module}.down_proj", hidden)], self._inner, bias=bias, sums=sums)

    def cost(self, shard: Shard) -> Cost:
        width = len(self._inner.kept(shard))
        return Cost(width, 2 * self.up.inputs[0].size * width)

    def forward(self, x: Activations, context: Context) -> Activations:
        context.ops.square_relu(x := self.up.forward(x, context))
        return self.down.forward(x, context)


class SigmoidGated(Sublayer):
    """Multiplies each of another sublayer's rows by one number, which the linear `gate` finds from the same input."""

    def __init__(self, inner: Sublayer, gate: str, hidden_size: int) -> None:
        self.inner, self.gate = inner, Linear([(gate, Replicated(1))], Replicated(hidden_size), kind=Kind.OUTPUT_MATRIX)

    def forward(self, x: Activations, context: Context) -> Activations:
        context.ops.multiply_by_sigmoid(y := self.inner.forward(x, context), self.gate.forward(x, context))
        return y


class MLP(Sublayer):
    """down(activation(up(x))), or with a gate, down(activation(gate(x)) * up(x))."""

    def __init__(self, up: Linear, down: Linear, activation: Activation, gate: Linear | None = None) -> None:
        self.gate, self.up, self.down, self._activation = gate, up, down, activation

    def cost(self, shard: Shard) -> Cost:
        width, products = len(self.down.inputs[0].kept(shard)), 3 if self.gate else 2
        return Cost((products - 1) * width, products * self.up.inputs[0].size * width)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"activation": self._activation.name}

    def forward(self, x: Activations, context: Context) -> Activations:
        activated = (self.gate or self.up).forward(x, context)
        times = self.up.forward(x, context) if self.gate else None
        return self.down.forward(context.ops.activate(activated, self._activation, times), context)
