"""Norms. Every rank holds them whole."""

from collections.abc import Mapping

from ..backends.adapters import AdaptedRows
from ..backends.ops import Activations
from .base import Context, Sublayer
from .sharding import Replicated
from .vector import LearnedVector, replicated_vector


class Norm(Sublayer):
    def __init__(self, module: str, size: int, eps: float, factor: float = 1.0, offset: float = 0.0) -> None:
        """`factor` and `offset` apply to its stored weights."""
        self.weight = LearnedVector([(f"{module}.weight", Replicated(size))], factor=factor, offset=offset)
        self.module, self.size, self.eps = module, size, eps

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        return {"norm epsilon": self.eps}

    def add_and_forward(self, residual: Activations, x: Activations | None, context: Context) -> Activations:
        """Add `x` to the residual stream, in place, and return the norm of the sum."""
        if x is not None:
            context.ops.add(residual, x)
        return self.forward(residual, context)


class RMSNorm(Norm):
    def forward(self, x: Activations, context: Context) -> Activations:
        return context.ops.norm(x, self.weight.values(context), None, self.eps)

    def add_and_forward(self, residual: Activations, x: Activations | None, context: Context) -> Activations:
        return self._adapted(context.ops.add_norm(residual, x, self.weight.values(context), self.eps), context)

    def of_output(self, x: Activations, context: Context) -> Activations:
        """For what a linear gives, and not the residual stream."""
        return self._adapted(context.ops.rms_norm(x, self.weight.values(context), self.eps), context)

    def _adapted(self, y: Activations, context: Context) -> Activations:
        if stack := context.adapters.get(self.module):
            context.ops.adapt(y, None, stack, AdaptedRows.EVERY, context.batch)
        return y


class NormedOutput(Sublayer):
    def __init__(self, inner: Sublayer, norm: RMSNorm) -> None:
        self.inner, self.norm = inner, norm

    def forward(self, x: Activations, context: Context) -> Activations:
        return self.norm.of_output(self.inner.forward(x, context), context)


class LayerNorm(Norm):
    def __init__(self, module: str, size: int, eps: float) -> None:
        super().__init__(module, size, eps)
        self.bias = replicated_vector(f"{module}.bias", size)

    def forward(self, x: Activations, context: Context) -> Activations:
        return context.ops.norm(x, self.weight.values(context), self.bias.values(context), self.eps)
