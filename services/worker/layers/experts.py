"""A mixture of experts, each a SwiGLU. Ranks split every expert's width, or with expert parallelism, the experts."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..backends.composite import Router
from ..backends.ops import Activations
from ..checkpoint.headers import ELEMENT_BYTES, StoredTensor, checkpoint_fault
from ..checkpoint.names import Rename, matrix_in_stack
from ..checkpoint.parameters import Kind, Parameter, Source
from ..parallel.layout import split_evenly
from .base import Context, Cost, Sublayer
from .linear import Linear
from .sharding import Replicated, Shard, Sharded
from .vector import replicated_vector

MOST_EXPERTS = 4096


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int  # For each token.
    sigmoid: bool = False  # Or else a softmax.
    renormalizes: bool = True  # The chosen experts' weights add up to 1.
    choice_bias: bool = False  # It changes which experts are chosen, and not their weights.


class MixtureOfExperts(Sublayer):
    def __init__(
        self, module: str, linears: tuple[str, str, str], hidden_size: int, width: int, routing: Routing
    ) -> None:
        """`linears` are the names of an expert's gate, up and down projections."""
        every = Replicated(routing.experts)
        self.router = Linear([(f"{module}.gate", every)], Replicated(hidden_size), kind=Kind.FLOAT_MATRIX)
        bias = replicated_vector(f"{module}.e_score_correction_bias", routing.experts)
        self.choice_bias = bias if routing.choice_bias else None
        self._module, self._linears, self._routing = module, linears, routing
        self._hidden_size, self._inner = hidden_size, Sharded(width, "experts' rows")
        self._gate_up, self._down = f"{module}.experts.gate_up_proj", f"{module}.experts.down_proj"

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        held, hidden = self._held(shard), (self._hidden_size, range(self._hidden_size))
        inner = (self._inner.size, self._own_width(shard))

        def stack(linears: tuple[str, ...], *dims: tuple[int, range]) -> tuple[Source, ...]:
            shape, kept = zip(*dims, strict=True)
            return tuple(Source(self._tensor(expert, linear), shape, kept) for expert in held for linear in linears)

        yield Parameter(self._gate_up, Kind.GATED_MATRIX, stack(self._linears[:2], inner, hidden), held)
        yield Parameter(self._down, Kind.MATRIX, stack(self._linears[2:], hidden, inner), held)

    def renames(self) -> Mapping[str, Rename]:
        """In memory, transformers 5 stacks a layer's experts under `mlp`. Only save_pretrained undoes that."""
        block = self._module.rpartition(".")[0]
        return dict.fromkeys((f"{block}.mlp", f"{block}.block_sparse_moe"), self._unstack)

    def tp_limits(self, expert_parallel: bool) -> Mapping[str, int]:
        return {"experts": self._routing.experts} if expert_parallel else self._inner.tp_limits

    def cost(self, shard: Shard) -> Cost:
        width = self._routing.chosen * (len(self._own_width(shard)) + self._hidden_size)
        return Cost(width, 3 * self._hidden_size * width)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        routing = self._routing
        sizes = [routing.experts, routing.chosen, self._inner.size]
        return {"experts": sizes, "sigmoid routing": routing.sigmoid, "renormalized routing": routing.renormalizes}

    def prepare(self, context: Context) -> Router:
        routing = self._routing
        return Router(routing.experts, routing.chosen, routing.sigmoid, routing.renormalizes, self._held(context.shard))

    def forward(self, x: Activations, context: Context) -> Activations:
        ops, bias = context.ops, self.choice_bias.values(context) if self.choice_bias else None
        routes = ops.route(self.router.forward(x, context), bias, context.constants[self], context.batch)
        for name in (self._gate_up, self._down):
            x = ops.mixed_linear(x, context.weights[name], None, routes)
        return context.all_reduce(ops.combine(x, routes))

    def _held(self, shard: Shard) -> range:
        count = self._routing.experts
        return split_evenly(count, shard.tp_size)[shard.tp_rank] if shard.expert_parallel else range(count)

    def _own_width(self, shard: Shard) -> range:
        return range(self._inner.size) if shard.expert_parallel else self._inner.kept(shard)

    def _tensor(self, expert: int, linear: str) -> str:
        return f"{self._module}.experts.{expert}.{linear}.weight"

    def _unstack(self, suffix: str, tensor: StoredTensor) -> list[tuple[str, StoredTensor]]:
        name, count = f"{self._module}.{suffix}", self._routing.experts
        linears = {self._gate_up: self._linears[:2], self._down: self._linears[2:]}.get(name)
        if not linears or tensor.code not in ELEMENT_BYTES:
            return [(name, tensor)]
        if len(tensor.shape) != 3 or tensor.shape[0] != count or tensor.shape[1] % len(linears):
            because = f"it should stack {count} experts' matrices, and {tensor.path.name} holds {list(tensor.shape)}"
            raise checkpoint_fault(f"{name} has the wrong shape", because, "check the number of experts in the config")
        rows = tensor.shape[1] // len(linears)
        return [
            (self._tensor(expert, linear), matrix_in_stack(tensor, expert, place * rows, rows))
            for expert in range(count)
            for place, linear in enumerate(linears)
        ]
