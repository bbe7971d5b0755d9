"""A mixture of experts, each an MLP. Ranks split every expert's width, or with expert parallelism, the experts."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from ..backends.composite import Router
from ..backends.gating import SILU, Gating
from ..backends.ops import Activations
from ..checkpoint.headers import ELEMENT_BYTES, StoredTensor, checkpoint_fault
from ..checkpoint.names import Rename, in_stack, some_rows
from ..checkpoint.parameters import Kind, Parameter, Source
from ..parallel.layout import split_evenly
from .base import Context, Cost, Sublayer
from .linear import Linear
from .sharding import Replicated, Shard, Sharded
from .vector import LearnedVector, replicated_vector

MOST_EXPERTS, MOST_GROUPS = 4096, 32
EXPERT_LINEARS = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class Routing:
    experts: int
    chosen: int  # For each token.
    sigmoid: bool = False  # Or else a softmax.
    renormalizes: bool = True  # The chosen experts' weights add up to 1.
    choice_bias: bool = False  # It changes which experts are chosen, and not their weights.
    groups: int = 1  # This and the next two are as in `Router`.
    chosen_groups: int = 1
    scale: float = 1.0


class MixtureOfExperts(Sublayer):
    router_name, choice_bias_name = "gate", "gate.e_score_correction_bias"
    # What may follow the name of a stack of experts, and what each expert's part of that tensor is called.
    stack_endings: tuple[tuple[str, str], ...] = (
        ("", "weight"),
        ("_scale_inv", "weight_scale_inv"),
        ("_activation_scale", ""),
    )

    def __init__(
        self,
        module: str,
        linears: tuple[str, ...],
        hidden_size: int,
        width: int,
        routing: Routing,
        gating: Gating = SILU,
        bias: bool = False,
        shared: Sublayer | None = None,
        expert_scales: LearnedVector | None = None,
        routed_size: int = 0,
    ) -> None:
        """`linears` are the names of an expert's gate, up and down projections. With `bias`, the router has one too.

        Experts with no gate square the ReLU of their up projection. The router may read rows of another `routed_size`.
        Every token also takes the `shared` expert, which must leave its sum over ranks to this layer.
        """
        every = [(f"{module}.{self.router_name}", Replicated(routing.experts))]
        self.router = Linear(every, Replicated(routed_size or hidden_size), bias=bias, kind=Kind.FLOAT_MATRIX)
        choice_bias = replicated_vector(f"{module}.{self.choice_bias_name}", routing.experts)
        self.choice_bias = choice_bias if routing.choice_bias else None
        self.expert_scales, self.shared = expert_scales, shared
        self.module, self._routing, self._gating, self._bias = module, routing, gating, bias
        self._hidden_size, self._inner = hidden_size, Sharded(width, "experts' rows")
        self._is_gated = len(linears) == 3
        up = f"{module}.experts.{'gate_' * self._is_gated}up_proj"
        self._stacks = {up: linears[:-1], f"{module}.experts.down_proj": linears[-1:]}

    def parameters(self, shard: Shard) -> Iterator[Parameter]:
        held, hidden = self._held(shard), (self._hidden_size, range(self._hidden_size))
        inner, (gate_up, down) = (self._inner.size, self._own_width(shard)), self._stacks

        def stack(name: str, experts: range, suffix: str, *dims: tuple[int, range]) -> tuple[Source, ...]:
            shape, kept = zip(*dims, strict=True)
            names = (self._tensor(expert, linear, suffix) for expert in experts for linear in self._stacks[name])
            return tuple(Source(each, shape, kept) for each in names)

        kind = Kind.GATED_MATRIX if self._is_gated else Kind.MATRIX
        yield Parameter(gate_up, kind, stack(gate_up, held, "weight", inner, hidden), held)
        yield Parameter(down, Kind.MATRIX, stack(down, held, "weight", hidden, inner), held)
        if self._bias:
            every = range(self._routing.experts)
            yield Parameter(f"{gate_up}_bias", Kind.VECTOR, stack(gate_up, every, "bias", inner))
            if shard.expert_parallel or not shard.tp_rank:  # A sum over ranks must have it only once.
                yield Parameter(f"{down}_bias", Kind.VECTOR, stack(down, every, "bias", hidden))

    def renames(self) -> Mapping[str, Rename]:
        """In memory, transformers 5 stacks a layer's experts under `mlp`. Only save_pretrained undoes that."""
        block = self.module.rpartition(".")[0]
        return dict.fromkeys((self.module, f"{block}.mlp", f"{block}.block_sparse_moe"), self.unstack)

    def tp_limits(self, expert_parallel: bool) -> Mapping[str, int]:
        return {"experts": self._routing.experts} if expert_parallel else self._inner.tp_limits

    def cost(self, shard: Shard) -> Cost:
        width = self._routing.chosen * (len(self._own_width(shard)) + self._hidden_size)
        return Cost(width, (2 + self._is_gated) * self._hidden_size * width)

    def fingerprint_terms(self, max_model_len: int) -> Mapping[str, object]:
        routing = self._routing
        sizes = [routing.experts, routing.chosen, self._inner.size]
        terms = {"experts": sizes, "sigmoid routing": routing.sigmoid, "renormalized routing": routing.renormalizes}
        grouping = routing.groups, routing.chosen_groups, routing.scale
        return terms | {
            "routing": grouping != (1, 1, 1) and grouping,
            "experts' gating": self._gating != SILU and self._gating,
        }

    def prepare(self, context: Context) -> Router:
        own = self._routing
        choice = own.experts, own.chosen, own.sigmoid, own.renormalizes
        return Router(*choice, self._held(context.shard), own.groups, own.chosen_groups, own.scale)

    def forward(self, x: Activations, context: Context) -> Activations:
        return self.mix(x, x, context)

    def mix(self, routed: Activations, x: Activations, context: Context) -> Activations:
        """The router reads `routed`, and the experts `x`."""
        return context.all_reduce(self.mix_own(routed, x, context))

    def mix_own(self, routed: Activations, x: Activations, context: Context) -> Activations:
        """This rank's part of the sum."""
        ops, weights = context.ops, context.weights
        bias, scales = (each.values(context) if each else None for each in (self.choice_bias, self.expert_scales))
        routes = ops.route(self.router.forward(routed, context), bias, context.constants[self], context.batch, scales)
        shared = self.shared.forward(x, context) if self.shared else None
        up, down = ((weights[name], weights.get(f"{name}_bias"), routes, self._gating) for name in self._stacks)
        x = ops.mixed_linear(x, *up)
        if not self._is_gated:
            ops.square_relu(x)
        return ops.combine(ops.mixed_linear(x, *down), routes, shared)

    def unstack(self, suffix: str, tensor: StoredTensor) -> list[tuple[str, StoredTensor]]:
        name, count = f"{self.module}.{suffix}", self._routing.experts
        if (found := self._stacked.get(name)) is None or tensor.code not in ELEMENT_BYTES:
            return [(name, tensor)]
        linears, ending, own_suffix = found
        if not own_suffix:  # Scales of activations.
            return []
        if len(tensor.shape) < 2 or tensor.shape[0] != count:
            because = f"it should stack {count} experts' matrices, and {tensor.path.name} holds {list(tensor.shape)}"
            raise checkpoint_fault(f"{name} has the wrong shape", because, "check the number of experts in the config")
        return [
            (self._tensor(expert, linear, own_suffix), part)
            for expert in range(count)
            for linear, part in zip(
                linears, self.split_expert(in_stack(tensor, expert), ending, len(linears)), strict=True
            )
        ]

    def split_expert(self, own: StoredTensor, ending: str, count: int) -> list[StoredTensor]:
        """One expert's part of a stack, for each of the `count` linears in it. One scale may serve them all."""
        is_shared = own.shape[0] == 1 and ending
        return [own] * count if is_shared else [some_rows(own, rows) for rows in split_evenly(own.shape[0], count)]

    @functools.cached_property
    def _stacked(self) -> dict[str, tuple[tuple[str, ...], str, str]]:
        endings = self.stack_endings
        return {
            name + ending: (linears, ending, own) for name, linears in self._stacks.items() for ending, own in endings
        }

    def _held(self, shard: Shard) -> range:
        count = self._routing.experts
        return split_evenly(count, shard.tp_size)[shard.tp_rank] if shard.expert_parallel else range(count)

    def _own_width(self, shard: Shard) -> range:
        return range(self._inner.size) if shard.expert_parallel else self._inner.kept(shard)

    def _tensor(self, expert: int, linear: str, suffix: str) -> str:
        return f"{self.module}.experts.{expert}.{linear}.{suffix}"


class LatentExperts(Sublayer):
    """Experts that work on narrower rows, between two projections. The router and the shared expert read the input."""

    def __init__(self, module: str, hidden_size: int, latent: int, experts: MixtureOfExperts, shared: Sublayer) -> None:
        self.narrow = Linear([(f"{module}.fc1_latent_proj", Replicated(latent))], Replicated(hidden_size))
        self.experts = experts
        self.widen = Linear([(f"{module}.fc2_latent_proj", Replicated(hidden_size))], Replicated(latent))
        self.shared = shared

    def forward(self, x: Activations, context: Context) -> Activations:
        total = self.widen.forward(self.experts.mix_own(x, self.narrow.forward(x, context), context), context)
        context.ops.add(total, self.shared.forward(x, context))
        return context.all_reduce(total)
