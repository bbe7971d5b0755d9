"""A model's weights, held once: its matrices by the back end, in its own layout, and the rest as torch's tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
import xxhash
from torch import Tensor

from ...backends.dtypes import DTYPES, RawArray
from ...checkpoint.headers import ELEMENT_BYTES, StoredTensor, checkpoint_fault
from ...checkpoint.reading import Reader, TensorRows
from .dry_run import Findings
from .forward import TransformersForward
from .matching import TORCH_TYPES, Recipe, needed_tensors
from .operand import Holder, new_operand, put
from .ops import TensorOps
from .stand_ins import made_up


class HeldMatrix:
    """Or a stack of them, one for each expert."""

    def __init__(self, name: str, shape: torch.Size, transposed: bool, ops: TensorOps) -> None:
        self._name, self._transposed, self._ops = name, transposed, ops
        self._shape = tuple(shape[-2:])[:: -1 if transposed else 1]
        self._stack = [ops.backend.new_matrix(self._shape, False) for _ in range(shape[:-2].numel())]
        self.takes_rows = len(shape) == 2 and not transposed  # As they are stored, a few at a time.

    def multiply(self, x: Tensor, place: int, transposed: bool, bias: Tensor | None) -> Tensor:
        if transposed != self._transposed or x.shape[1] != self._shape[1]:
            self.expose()
        if not len(x):
            return x.new_empty((0, self._shape[0]))
        bias = None if bias is None else bias.float().contiguous()
        return self._ops.linear(x.to(self._ops.dtype).contiguous(), self._stack[place], bias).to(x.dtype)

    def look_up(self, ids: Tensor) -> Tensor:
        return self._ops.look_up(self._stack[0], ids)

    def expose(self) -> None:
        raise RuntimeError(f"the model uses {self._name} in a way that it never did in its dry run")

    def write(self, values: Tensor, first_row: int = 0) -> None:
        dtype = DTYPES[str(values.dtype).removeprefix("torch.")]
        for matrix, rows in zip(self._stack, values if values.ndim == 3 else [values], strict=True):
            raw = (rows.T if self._transposed else rows).contiguous().view(torch.uint8).numpy()
            self._ops.backend.write_rows(matrix, first_row, RawArray(raw.view(dtype.bits), dtype))

    def randomize(self, seed: int) -> None:
        for place, matrix in enumerate(self._stack):
            self._ops.backend.write_random(matrix, self._shape, seed + place)


class _LeftOut:
    """Of a part that text never reaches."""

    def __init__(self, name: str) -> None:
        self._name = name

    def expose(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(f"the model uses {self._name}, which is not loaded, since its dry run never reached it")

    multiply = look_up = expose


class TransformersWeights:
    adapters = None

    def __init__(
        self,
        model: Any,
        findings: Findings,
        recipes: Sequence[Recipe],
        stored: Mapping[str, StoredTensor],
        ops: TensorOps,
    ) -> None:
        self._model, self._findings, self._recipes, self._stored, self._ops = model, findings, recipes, stored, ops
        self._places: dict[str, HeldMatrix | Tensor] = {}  # Tied names have the same.
        self._parameters = [name for name, _ in model.named_parameters() if not name.startswith(findings.idle)]
        # A model tells its own device by its first parameter, which may be its vision tower's.
        for name, tensor in list(model.named_parameters(remove_duplicate=False)):
            if name.startswith(findings.idle):
                put(model, name, self._without_values(tensor, _LeftOut(name)))
        in_float32 = model._get_dtype_plan(ops.dtype)
        buffers = dict(model.named_buffers(remove_duplicate=False))
        made: dict[Tensor, tuple[HeldMatrix | Tensor, Tensor]] = {}
        for name, tensor in (needed_tensors(model, findings.idle) | buffers).items():
            if tensor in made:
                pass
            elif name in findings.matrices:
                held = HeldMatrix(name, tensor.shape, findings.matrices[name], ops)
                made[tensor] = held, self._without_values(tensor, held)
            else:
                own = torch.zeros_like(tensor, device=ops.device) if tensor.is_meta else tensor.to(ops.device)
                own = own.float() if own.is_floating_point() and any(part in name for part in in_float32) else own
                made[tensor] = own, own
            self._places[name], seen_by_model = made[tensor]
            put(model, name, seen_by_model)

    def forward(self, length: int) -> TransformersForward:
        return TransformersForward(self._model, self._findings.layers, self._ops, length, self._findings.vocab_size)

    def draft_forward(self, length: int) -> None:
        return None

    def image_encoder(self) -> None:
        return None

    def randomize(self) -> None:
        """The same every time, so that two workers agree."""
        for name in self._parameters:
            place, seed = self._places[name], xxhash.xxh32_intdigest(name.encode())
            if isinstance(place, HeldMatrix):
                place.randomize(seed)
            else:
                place.copy_(made_up(name, place.shape, seed))

    def read(self, read: Reader, progress: Callable[[int, int], None]) -> dict[str, str]:
        """Return a digest of each stored tensor. `progress` gets the bytes read so far, and their total."""
        tensors = [self._stored[name] for recipe in self._recipes for name in recipe.sources]
        total = sum(math.prod(tensor.shape) * ELEMENT_BYTES[tensor.code] for tensor in tensors)
        arriving = read([TensorRows(tensor, range(tensor.shape[0] if tensor.shape else 1)) for tensor in tensors])
        digests, done = dict[str, str](), 0

        def pour(name: str, write: Callable[[Tensor, int], object]) -> None:
            nonlocal done
            digest, row = xxhash.xxh3_64(), 0
            for chunk in next(arriving):
                write(torch.from_numpy(chunk).view(TORCH_TYPES[self._stored[name].code]), row)
                digest.update(chunk.data)
                row += len(chunk)
                progress(done := done + chunk.nbytes, total)
            digests[name] = digest.hexdigest()

        def whole(name: str) -> Tensor:
            out = torch.empty(self._stored[name].shape, dtype=TORCH_TYPES[self._stored[name].code])
            pour(name, lambda rows, first: torch.atleast_1d(out)[first : first + len(rows)].copy_(rows))
            return out

        for recipe in self._recipes:
            place, first = self._places[recipe.target], next(iter(recipe.sources))
            if recipe.converter is None and isinstance(place, HeldMatrix) and place.takes_rows:
                pour(first, place.write)
            else:
                for name, values in recipe.convert(self._model, whole).items():
                    self._write(name, values)
        return digests

    def _without_values(self, tensor: Tensor, holder: Holder) -> Tensor:
        return new_operand(torch.zeros((), dtype=tensor.dtype, device=self._ops.device).expand(tensor.shape), holder)

    def _write(self, name: str, values: Tensor) -> None:
        if isinstance(place := self._places[name], HeldMatrix):
            return place.write(values)
        if values.isnan().any():
            raise checkpoint_fault(f"{name} is damaged", "one of its values is not a number")
        place.copy_(values)
