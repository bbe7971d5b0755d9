"""A pooling model's head, which makes one float32 row of each sequence. Every rank holds it whole."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from ..backends.adapters import AdaptedRows
from ..backends.encoders import PoolingType
from ..backends.ops import Activation, Activations
from ..checkpoint.parameters import Kind
from .base import Context, Sublayer
from .encoder import EncoderNorm
from .linear import Linear
from .sharding import Replicated, Shard

SOME_TOKENS = "some tokens"  # The role of a linear that is a few rows of the output head.


class Dense(Sublayer):
    def __init__(self, linear: Linear, activation: Activation | None = None) -> None:
        self.linear, self._activation = linear, activation
        self.size = sum(len(rows.kept(Shard())) for _, rows in linear.outputs)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"dense activation": self._activation is not None and self._activation.name}

    def forward(self, x: Activations, context: Context) -> Activations:
        y = self.linear.forward(context.ops.narrow(x), context)
        return y if self._activation is None else context.ops.activate(y, self._activation)


def dense(module: str, inputs: int, outputs: int, activation: Activation | None = None, bias: bool = True) -> Dense:
    linear = Linear([(module, Replicated(outputs))], Replicated(inputs), bias=bias, kind=Kind.FLOAT_MATRIX)
    return Dense(linear, activation)


class PooledHead(Sublayer):
    def __init__(self, kind: PoolingType, hidden_size: int, steps: Sequence[Dense | EncoderNorm] = ()) -> None:
        self.kind, self.steps = kind, list(steps)
        self.width = steps[-1].size if steps else hidden_size

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"pooling": self.kind.name}

    def forward(self, x: Activations, context: Context) -> Activations:
        x, context = context.ops.pool(x, self.kind, context.batch), replace(context, rows=AdaptedRows.SAMPLED)
        for step in self.steps:
            if isinstance(step, EncoderNorm):
                step.add_and_forward(x, None, context)
            else:
                x = step.forward(x, context)
        return x
