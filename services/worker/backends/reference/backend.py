from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ....common.units import ceil_div
from ...cache.spec import CacheSpec
from ...engine.step import Runner
from ..cache_layout import unpadded_block_bytes
from ..composite import PackedRows, SubmatrixForm
from ..dtypes import DType, RawArray
from ..interface import Backend, Forward, StepLimits
from ..quantizing import Quantized, Recipe
from ..slot_table import BY_ROW, MASK, MASKED
from ..step_arrays import TOKEN
from .block_mover import TorchBlockMover
from .cache import TorchCache, new_torch_cache, stripes_of
from .device import Device
from .eager import TorchEagerRunner
from .ops import TorchOps
from .quantizing import quantize
from .runner import TorchBatch, TorchRunner
from .sampling import sample_row
from .submatrices import TorchSubmatrix, new_torch_submatrix


class ReferenceBackend(TorchOps, Backend):
    def __init__(self, dtype: DType, device: Device) -> None:
        super().__init__(device, getattr(torch, dtype.name))
        self.dtype = dtype
        self.label = "reference (torch)"
        self.identity = f"reference {torch.__version__} {device.architecture}"
        self.weight_type: torch.dtype = getattr(torch, dtype.name)
        self.cache_type: torch.dtype = self.weight_type
        if not self.on_gpu and dtype.size == 2:
            self.activation_type, self.cache_type = torch.float32, torch.float16

    def new_matrix(self, shape: tuple[int, ...], gated: bool) -> Tensor:
        return torch.empty(shape, dtype=self.weight_type, device=self.device.place)

    def write_rows(self, matrix: Tensor, first_row: int, rows: RawArray) -> None:
        values = torch.from_numpy(rows.bits).view(getattr(torch, rows.dtype.name))
        matrix[first_row : first_row + len(values)].copy_(values)

    def new_submatrix(self, form: SubmatrixForm) -> TorchSubmatrix:
        return new_torch_submatrix(form, self.weight_type, self.activation_type, self.device.place)

    def write_submatrix(
        self, submatrix: TorchSubmatrix, place: int, first_row: int, rows: RawArray | PackedRows
    ) -> None:
        if isinstance(rows, RawArray):
            return self.write_rows(submatrix.weights[place], first_row, rows)
        submatrix.write(place, first_row, rows)

    def quantize(self, rows: RawArray, recipe: Recipe) -> Quantized:
        return quantize(torch.from_numpy(rows.bits).to(self.device.place).view(getattr(torch, rows.dtype.name)), recipe)

    def write_vector(self, vector: Tensor, values: NDArray[np.float32]) -> None:
        vector[: len(values)].copy_(torch.from_numpy(values))

    def new_elements(self, shape: tuple[int, ...], is_summed_down: bool = False) -> Tensor:
        """A tensor core wants the terms of a sum side by side."""
        held = (*shape[:-2], shape[-1], shape[-2]) if is_summed_down else shape
        zeros = torch.zeros(held, dtype=self.weight_type, device=self.device.place)
        return zeros.mT if is_summed_down else zeros

    def write_slice(self, target: Tensor, values: RawArray) -> None:
        words = np.zeros(ceil_div(values.bits.nbytes, 4), np.int32)
        words.view(values.bits.dtype)[: values.bits.size] = values.bits.ravel()
        target.copy_(self.device.upload(words).view(target.dtype)[: target.numel()].view(target.shape))

    def block_bytes(self, specs: Sequence[CacheSpec]) -> int:
        return unpadded_block_bytes(specs, self.cache_type.itemsize)

    def new_cache(self, specs: Sequence[CacheSpec], blocks: int) -> list[TorchCache]:
        return new_torch_cache(specs, blocks, self.cache_type, self.device.place)

    def new_mover(self, specs: Sequence[CacheSpec], caches: Sequence[TorchCache]) -> TorchBlockMover:
        return TorchBlockMover(self.device, stripes_of(caches, specs, self.cache_type))

    def new_runner(self, forward: Forward, caches: Sequence[TorchCache], limits: StepLimits) -> Runner:
        return TorchRunner(self.device, lambda batch: forward(batch, caches), self.sample, limits, self.role)

    def new_eager_runner(self) -> TorchEagerRunner:
        return TorchEagerRunner(self.device, self.activation_type)

    def sample(self, logits: Tensor, batch: TorchBatch) -> Tensor:
        """Return a row of results for each row of logits, and append the tokens to the slot table."""
        host, results = batch.host, np.zeros((len(logits), batch.layout.result_width), np.int32)
        slots = batch.slots[batch.sampled_rows]
        own, first, end = batch.table[slots], batch.layout.row_mask, batch.layout.blocks
        by_row = own[:, MASKED, None] == BY_ROW
        own[:, MASK:first] = torch.where(by_row, batch.table[: len(own), first:end], own[:, MASK:first])
        rows = zip(logits.cpu().numpy(), own.cpu().numpy(), results, strict=True)
        for (own_logits, slot, result), position in zip(rows, host.positions[host.sampled_rows].tolist(), strict=True):
            sample_row(own_logits, slot, batch.layout, position + 1, result)
        on_device = self.device.upload(results.ravel()).view(results.shape)
        batch.append(on_device[:, TOKEN])
        return on_device
