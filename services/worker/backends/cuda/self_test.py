"""Holds each kernel against its reference op, on the inputs that the model itself gives it."""

import enum
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ....common.errors import Diagnosis, brief
from ..adapters import AdapterStack
from ..composite import Composite
from ..encoders import EncoderAttention
from ..ops import AttentionParams
from ..recurrence import Convolution, GatedNorm, Recurrence
from ..reference.cache import FP8, TorchCache
from ..reference.submatrices import Routes
from ..step_arrays import LOGPROB, RANK, TOKEN, TOP_IDS, TOP_VALUES
from .attention_work import Appetite, Appetites, plan_attention
from .batch import AttentionLists, CudaBatch
from .gpu import Gpu
from .linears import Operands, Product
from .ops import KernelOps
from .programs import KernelError
from .tuning import same_bits

Op = Callable[..., Any]
_ALL = 1 << 20
_IN_PLACE = (
    *("add_norm", "normalize", "scale", "add", "add_columns", "soft_cap", "gate"),
    *("square_relu", "multiply_by_sigmoid", "gated_norm"),
    *("add_positions", "add_layer_norm", "rotate", "adapt", "adapt_embedding"),
)
_FP8_STEP = 0.13  # One ulp of a float32 may tip a rounding to the next code.
# Attention by each shape of its kernel alone: with every context whole, and with every context split.
_EVERY_CUT = [Appetites(Appetite(tokens, items), Appetite(64, items)) for tokens in (0, _ALL) for items in (0, _ALL)]


class SelfTest:
    def __init__(self, gpu: Gpu, kernels: KernelOps, element: torch.dtype) -> None:
        self._gpu, self._kernels = gpu, kernels
        self._tolerance = 0.03 if element is torch.bfloat16 else 0.01  # Of a row's largest: a few roundings.
        self._tried: set[tuple[object, ...]] = set()
        self.used: set[str] = set()
        self.failures: dict[str, str] = {}  # Why, for each op.
        self.products: defaultdict[tuple[str, tuple[object, ...]], list[Product]] = defaultdict(
            list
        )  # All seen, by op and kind.

    def watch(self, name: str, reference: Op) -> Op:
        """The reference op, which also tries the kernel whenever it meets a new shape."""

        def op(*arguments: Any) -> Any:
            self.used.add(name)
            for product in _products(name, arguments):
                self.products[name, product.kind].append(product)
            shapes = (name, *map(_shape, arguments))
            if name in self.failures or shapes in self._tried:
                return reference(*arguments)
            self._tried.add(shapes)
            changed = _changed(name, arguments)
            before = [tensor.clone() for tensor in changed]
            ours = self._try(name, arguments, changed)
            for tensor, old in zip(changed, before, strict=True):
                tensor.copy_(old)
            result = reference(*arguments)
            if ours is not None:
                self._compare(name, ours, [*_parts(name, result, arguments), *changed])
            return result

        return op

    def _try(self, name: str, arguments: tuple[Any, ...], changed: list[Tensor]) -> list[Tensor] | None:
        self._kernels.linears.observer = self._try_every_tile
        try:
            try:
                result = getattr(self._kernels, name)(*arguments)
                if name == "attend":
                    self._try_every_cut(*arguments)
            finally:
                self._kernels.linears.observer = None
                self._wait(name)
        except KernelError as error:
            self.failures[name] = str(error)
            return None
        return [tensor.clone() for tensor in (*_parts(name, result, arguments), *changed)]

    def _try_every_tile(self, product: Product, operands: Operands) -> None:
        linears, first = self._kernels.linears, None
        linears.build(product.format)
        for tile in linears.tiles(product.format):
            out = linears.run(tile, product, operands._replace(out=torch.full_like(operands.out, torch.nan)))
            self._wait("linear")
            if not same_bits(out, first := out if first is None else first):
                raise KernelError(f"its tile of {tile.m} by {tile.n} does not give the bits of another")

    def _try_every_cut(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> None:
        """The narrow shape also rotates and stores, so it must leave the cache as the others do."""
        kernels, first = self._kernels, None
        run = (
            kernels.attend if attention.latent_size or "rotate_and_store" in self.failures else kernels.store_and_attend
        )
        for own in (batch, *(self._cut(batch, appetites) for appetites in _EVERY_CUT)):
            pages = cache.pages.clone()
            results = run(qkv.clone(), attention, cache._replace(pages=pages), own), pages
            self._wait("attend")
            if not all(map(same_bits, results, first := first or results)):
                raise KernelError("its bits depend on how a step is cut up")

    def _cut(self, batch: CudaBatch, appetites: Appetites) -> CudaBatch:
        work = plan_attention(batch.host, appetites)
        narrow, wide, merges = (self._gpu.upload(words) if words[0] else None for words in work[:-1])
        return replace(batch, attention=AttentionLists(narrow, wide, merges, work.parts))

    def _wait(self, name: str) -> None:
        try:
            self._gpu.synchronize()
        except RuntimeError as error:  # After a fault, nothing more runs in this process.
            raise Diagnosis(
                f"the CUDA kernel of {name} crashed",
                where="testing the kernels",
                because=brief(error),
                fix="start with --backend reference, and report a bug with the model's config.json and the card's name",
            ) from None

    def _compare(self, name: str, ours: list[Tensor], theirs: list[Tensor]) -> None:
        if name == "route" and (differs := (ours[0] != theirs[0]).any(1)).sum() == 1:  # One ulp may tip a near tie.
            ours, theirs = ([tensor[~differs] for tensor in tensors] for tensors in (ours, theirs))
        for own, expected in zip(ours, theirs, strict=True):
            if not expected.is_floating_point():
                if not torch.equal(own, expected):
                    self.failures[name] = (
                        f"its {'experts' if name == 'route' else 'tokens'} differ from the reference's"
                    )
                continue
            # Row by row: attention over a long context gives far smaller values than over a short one.
            rows = len(expected) if expected.ndim > 1 else 1
            errors = (own.float() - expected.float()).abs().reshape(rows, -1).amax(1)
            scales = expected.float().abs().reshape(rows, -1).amax(1)
            tolerance = _FP8_STEP if expected.dtype is FP8 else self._tolerance
            if len(wrong := (~(errors <= tolerance * scales)).nonzero()):
                error, scale = float(errors[wrong[0, 0]]), float(scales[wrong[0, 0]])
                self.failures[name] = f"it is off by {error:.3g} from the reference, among values up to {scale:.3g}"


def _products(name: str, arguments: tuple[Any, ...]) -> list[Product]:
    """Those that can be tuned, which experts' cannot."""
    if name not in ("linear", "gated_linear", "mixed_linear", "logits") or _routes_among(arguments):
        return []
    matrix, bias, is_head = arguments[1], None if name == "logits" else arguments[2], name == "logits"
    if isinstance(matrix, Composite):
        return [Product.of(*each, bias, is_head or matrix.to_float) for each in matrix.submatrices]
    return [Product(matrix, bias, name == "gated_linear", is_head)]


def _routes_among(arguments: tuple[Any, ...]) -> Routes | None:
    return next((each for each in arguments if isinstance(each, Routes)), None)


def _shape(argument: Any) -> object:
    if isinstance(argument, enum.Enum | bool):
        return argument
    if isinstance(argument, AttentionParams | Convolution | Recurrence | GatedNorm | EncoderAttention | AdapterStack):
        return tuple(_shape(each) if isinstance(each, Tensor) else each for each in vars(argument).values())
    if isinstance(argument, Composite):
        return argument.gated, argument.to_float, *(form for form, _ in argument.submatrices)
    if isinstance(argument, TorchCache):
        return _shape(argument.pages)
    return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else argument is None


def _changed(name: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    """What an op changes in place."""
    if name == "sample":
        return [arguments[1].table]
    if name == "rotate_and_store":
        return [arguments[0], arguments[2].pages]
    if name == "store_latents":
        return [arguments[0], arguments[4].pages]
    if name in ("sum_parts", "keep_rows"):
        return [arguments[1]]
    if name in ("convolve", "recur"):
        return [arguments[-2].pages]
    return [arguments[0]] if name in _IN_PLACE else []


def _parts(name: str, result: Any, arguments: tuple[Any, ...]) -> list[Tensor]:
    if isinstance(result, Routes):
        return [result.experts, result.weights]
    if name == "mixed_linear" and (routes := _routes_among(arguments)):
        return [result.masked_fill(routes.experts.view(-1, 1) < 0, 0)]
    if name == "per_head_linear":
        ((form, _),) = arguments[1].submatrices
        return [result.unflatten(1, (form.stack, -1))[..., : form.rows]]
    if result is None or name != "sample":
        return [] if result is None else [result]
    floats = result.view(torch.float32)
    return [
        result[:, TOKEN],
        floats[:, LOGPROB],
        result[:, TOP_IDS::2],
        floats[:, TOP_VALUES::2],
        result[:, RANK],
    ]
