"""Holds each kernel against its reference op, on the inputs that the model itself gives it."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....common.errors import Diagnosis, brief
from ..composite import Composite
from ..ops import AttentionParams
from ..reference.cache import TorchCache
from ..reference.submatrices import Routes
from ..step_arrays import LOGPROB, RANK, TOKEN, TOP_IDS, TOP_VALUES
from .gpu import Gpu
from .linears import Product
from .ops import KernelOps
from .programs import FEW_ROWS, KernelError

Op = Callable[..., Any]


class SelfTest:
    def __init__(self, gpu: Gpu, kernels: KernelOps, element: torch.dtype) -> None:
        self._gpu, self._kernels = gpu, kernels
        self._tolerance = 0.03 if element is torch.bfloat16 else 0.01  # Of a row's largest: a few roundings.
        self._tried: set[tuple[object, ...]] = set()
        self.used: set[str] = set()
        self.failures: dict[str, str] = {}  # Why, for each op.
        self.products: defaultdict[tuple[str, object], list[Product]] = defaultdict(list)  # All seen, by op and kind.

    def watch(self, name: str, reference: Op) -> Op:
        """The reference op, which also tries the kernel whenever it meets a new shape."""

        def op(*arguments: Any) -> Any:
            self.used.add(name)
            if product := _product(name, arguments):
                self.products[name, product.kind].append(product)
            shapes = (name, *map(_shape, arguments))
            if name in self.failures or shapes in self._tried:
                return reference(*arguments)
            self._tried.add(shapes)
            changed = _changed(name, arguments)
            before = [tensor.clone() for tensor in changed]
            ours = self._try(name, arguments, product, changed)
            for tensor, old in zip(changed, before, strict=True):
                tensor.copy_(old)
            result = reference(*arguments)
            if ours is not None:
                self._compare(name, ours, [*_parts(name, result, arguments), *changed])
            return result

        return op

    def _try(
        self, name: str, arguments: tuple[Any, ...], product: Product | None, changed: list[Tensor]
    ) -> list[Tensor] | None:
        try:
            try:
                result = getattr(self._kernels, name)(*arguments)
                if product:
                    self._try_every_tile(product, arguments, result)
                if name == "mixed_linear":
                    self._try_both_tiles(arguments)
            finally:
                self._wait(name)
        except KernelError as error:
            self.failures[name] = str(error)
            return None
        return [tensor.clone() for tensor in (*_parts(name, result, arguments), *changed)]

    def _try_every_tile(self, product: Product, arguments: tuple[Any, ...], result: Tensor) -> None:
        linears, picked = self._kernels.linears, arguments[2].sampled_rows if product.to_logits else None
        for tile in linears.tiles:
            other = linears.run(tile, product, arguments[0], torch.full_like(result, torch.nan), picked)
            self._wait("linear")
            if not torch.equal(other, result):
                raise KernelError(f"its tile of {tile.m} by {tile.n} does not give the bits of another")

    def _try_both_tiles(self, arguments: tuple[Any, ...]) -> None:
        kernels, results = self._kernels, []
        try:
            for kernels.few_rows in (0, 1 << 30):
                results += _parts("mixed_linear", kernels.mixed_linear(*arguments), arguments)
        finally:
            kernels.few_rows = FEW_ROWS
        self._wait("mixed_linear")
        if not torch.equal(*results):
            raise KernelError("its small tile does not give the bits of its large one")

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
            if len(wrong := (~(errors <= self._tolerance * scales)).nonzero()):
                error, scale = float(errors[wrong[0, 0]]), float(scales[wrong[0, 0]])
                self.failures[name] = f"it is off by {error:.3g} from the reference, among values up to {scale:.3g}"


def _product(name: str, arguments: tuple[Any, ...]) -> Product | None:
    if name == "logits" and isinstance(arguments[1], Tensor):
        return Product(arguments[1], to_logits=True)
    return Product(arguments[1], arguments[2], name == "gated_linear") if name in ("linear", "gated_linear") else None


def _shape(argument: Any) -> object:
    if isinstance(argument, AttentionParams):
        return argument.head_starts, argument.rotary_size, argument.window, argument.q_norm is None, argument.scale
    if isinstance(argument, Composite):
        return argument.gated, argument.to_float, *(form for form, _ in argument.submatrices)
    if isinstance(argument, TorchCache):
        return argument.pages.shape
    return (argument.shape, argument.dtype) if isinstance(argument, Tensor) else argument is None


def _changed(name: str, arguments: tuple[Any, ...]) -> list[Tensor]:
    """What an op changes in place."""
    if name == "sample":
        return [arguments[1].table]
    if name == "rotate_and_store":
        return [arguments[0], arguments[2].pages]
    index = {"add_norm": 0, "normalize": 0, "scale": 0, "sum_parts": 1}.get(name)
    return [] if index is None else [arguments[index]]


def _parts(name: str, result: Any, arguments: tuple[Any, ...]) -> list[Tensor]:
    if isinstance(result, Routes):
        return [result.experts, result.weights]
    if name == "mixed_linear" and isinstance(routes := arguments[-1], Routes):
        return [result.masked_fill(routes.experts.view(-1, 1) < 0, 0)]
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
