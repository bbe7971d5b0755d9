"""In plain torch, for the reference and cuda back ends."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .ops import Activation, Floats, Ops


class TorchOps(Ops):
    """Products and attention are in `activation_type`. Norms and the residual stream are float32."""

    def __init__(self, weights: Mapping[str, Any], place: torch.device, activation_type: torch.dtype) -> None:
        super().__init__(weights)
        self._place, self._type, self._stream = place, activation_type, None
        self.identity = f"torch {torch.__version__}"
        if place.type == "cuda":
            self.identity += f" {torch.cuda.get_device_name(place)}"  # Its libraries choose their kernels by the card.
            self._stream = torch.cuda.Stream(place)
            self._stream.wait_stream(torch.cuda.current_stream(place))  # Which wrote the weights.

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """On a stream of its own, so that steps go on meanwhile. Their graphs were captured before any image came."""
        with contextlib.ExitStack() as stack:
            if self._stream:
                stack.enter_context(torch.cuda.device(self._place))
                stack.enter_context(torch.cuda.stream(self._stream))
            yield

    def upload(self, values: Floats) -> Tensor:
        return torch.from_numpy(values).to(self._place)

    def download(self, x: Tensor) -> Floats:
        return x.float().cpu().numpy()

    def linear(self, x: Tensor, name: str) -> Tensor:
        self._finished += 1
        bias = None if (bias := self.bias(name)) is None else bias.to(self._type)
        return functional.linear(x.to(self._type), self.weight(name).to(self._type), bias)

    def norm(self, x: Tensor, name: str, eps: float) -> Tensor:
        if (bias := self.bias(name)) is None:
            return functional.rms_norm(x.float(), [x.shape[1]], self.weight(name), eps)
        return functional.layer_norm(x.float(), x.shape[1:], self.weight(name), bias, eps)

    def activate(self, x: Tensor, kind: Activation, times: Tensor | None = None) -> Tensor:
        if kind is Activation.SILU:
            x = functional.silu(x)
        else:
            x = functional.gelu(x, approximate="none" if kind is Activation.GELU else "tanh")
        return x if times is None else x * times

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, heads: int) -> Tensor:
        q, k, v = (each.unflatten(1, (heads, -1)).transpose(0, 1)[None] for each in (queries, keys, values))
        return functional.scaled_dot_product_attention(q, k, v)[0].transpose(0, 1).flatten(1)
