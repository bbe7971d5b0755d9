"""Reads an adapter into host memory, as the arrays that backends/adapters.py describes, for the whole model."""

import enum
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...common.host import available_memory
from ...common.settings.loader import LoaderOptions
from ...common.units import format_bytes
from ..backends.adapters import CONTENTS_WIDTH, IS_AFFINE, IS_WHOLE, RANK
from ..backends.dtypes import FLOAT32, DType, RawArray
from ..cache.adapter_slots import Adapter, Piece
from ..checkpoint.headers import DTYPE_OF_CODE
from ..checkpoint.reading import TensorRows, joined, read_in_order
from .peft_files import AdapterFiles, Role, adapter_fault
from .room import AdapterRoom
from .sites import Module, SiteKind

Floats = NDArray[np.floating[Any]]
ReadBase = Callable[[str, tuple[int, ...]], Floats]  # Given the name and the shape of one of the model's tensors.

_PIECE_BYTES = 4 << 20
_ROWS_AT_ONCE = 1024
_ROUNDING = 2**-7  # A copy of the base's weights may have been through another 16-bit type.


class Array(enum.IntEnum):
    """The kinds of piece."""

    CONTENTS, FACTORS, SHIFTS, DOWN, UP, WHOLE = range(6)

    def type_in(self, dtype: DType) -> DType:
        return dtype if self >= Array.DOWN else FLOAT32


def load_adapter(
    files: AdapterFiles, room: AdapterRoom, read_base: ReadBase, dtype: DType, progress: Callable[[], None]
) -> Adapter:
    """Its digest covers what is in its files, and not where they are."""
    source, changes = files.source, sorted(files.changes.items())
    tensors = [own.tensors[role] for _, own in changes for role in Role if role in own.tensors]
    if (size := sum(int(np.prod(each.shape)) for each in tensors) * dtype.size) > available_memory() // 2:
        raise adapter_fault(
            source, f"it takes {format_bytes(size)}, which is over half of the free memory", "free some"
        )
    source.fetch()
    arriving = read_in_order([TensorRows(each, range(each.shape[0])) for each in tensors], source.pace, LoaderOptions())
    digest, pieces = hashlib.blake2b(digest_size=16), list[Piece]()
    contents = np.zeros((len(room.modules), CONTENTS_WIDTH), np.float32)
    for name, change in changes:
        values, module = dict[Role, Floats](), room.modules[name]
        for role in filter(change.tensors.__contains__, Role):
            values[role] = RawArray(joined(next(arriving)), DTYPE_OF_CODE[change.tensors[role].code]).to_float32()
            digest.update(repr((name, role.value, change.scale, values[role].shape)).encode())
            digest.update(values[role].data)
        base = _Base(name, module, read_base)
        if Role.BASE_COPY in values and not np.allclose(values[Role.BASE_COPY], base.weight(), _ROUNDING, 1e-6):
            because = f"it holds a copy of the base model's {name}, which differs from this model's"
            raise adapter_fault(source, because, "serve it on the base model that it was trained on")
        arrays = _arrays(values, change.scale, base)
        for kind, array in arrays.items():
            raw = RawArray.of(np.atleast_2d(array), kind.type_in(dtype))
            if not (np.isfinite(array).all() and np.isfinite(raw.to_float32()).all()):
                because = f"its weights for {name} are not all finite numbers in {raw.dtype.name}"
                raise adapter_fault(source, because, "train or save it again")
            pieces += _cut(kind, name, raw)
        contents[module.number, [RANK, IS_AFFINE, IS_WHOLE]] = (
            change.rank,
            Array.FACTORS in arrays,
            Array.WHOLE in arrays,
        )
        progress()
    return Adapter(digest.hexdigest(), [*pieces, *_cut(Array.CONTENTS, "", RawArray.of(contents, FLOAT32))])


class _Base:
    """One module of the base model. Only the adapters that need its weights read them."""

    def __init__(self, name: str, module: Module, read: ReadBase) -> None:
        self._name, self._module, self._read, self.site = name, module, read, module.site

    def weight(self) -> Floats:
        return self._read(self.site.tensor or f"{self._name}.weight", self._module.weight_shape)

    def bias(self) -> Floats:
        outputs = self._module.outputs
        return self._read(f"{self._name}.bias", (outputs,)) if self.site.has_bias else np.zeros(outputs)


def _arrays(values: dict[Role, Floats], scale: float, base: _Base) -> dict[Array, Floats]:
    kind = base.site.kind
    if (weight := values.get(Role.WEIGHT)) is not None and kind is SiteKind.NORM:
        new, old = weight + base.site.offset, base.weight() + base.site.offset
        with np.errstate(divide="ignore", invalid="ignore"):
            return {Array.FACTORS: np.where(new == old, 1, new / old), Array.SHIFTS: np.zeros_like(new)}
    arrays: dict[Array, Floats] = {} if weight is None else {Array.WHOLE: weight}
    factors: Floats | float = 1.0
    if Role.DOWN in values:
        down, up = values[Role.DOWN], values[Role.UP].astype(np.float64) * scale
        if Role.MAGNITUDE in values:
            matrix = base.weight().T if kind is SiteKind.EMBEDDING else base.weight()
            with np.errstate(divide="ignore", invalid="ignore"):
                factors = values[Role.MAGNITUDE] / _norms_of_rows(matrix, down, up)
        arrays |= {Array.DOWN: down, Array.UP: up.T * factors}
    if values.keys() & {Role.MAGNITUDE, Role.BIAS, Role.UP_BIAS} or (weight is not None and base.site.has_bias):
        old = base.bias()  # It is in the layer's own result, unless that is replaced.
        shifts = values.get(Role.BIAS, old) + scale * values.get(Role.UP_BIAS, 0) - factors * old * (weight is None)
        arrays |= {Array.FACTORS: factors * np.ones_like(old), Array.SHIFTS: shifts}
    return arrays


def _norms_of_rows(matrix: Floats, down: Floats, up: Floats) -> Floats:
    """Of matrix + up @ down, for DoRA."""
    stretches = (slice(first, first + _ROWS_AT_ONCE) for first in range(0, len(matrix), _ROWS_AT_ONCE))
    wide = down.astype(np.float64)
    return np.concatenate([np.linalg.norm(matrix[rows] + up[rows] @ wide, axis=1) for rows in stretches])


def _cut(kind: Array, module: str, array: RawArray) -> Iterator[Piece]:
    bits = array.bits
    step = max(1, _PIECE_BYTES // bits[0].nbytes)
    for first in range(0, len(bits), step):
        yield Piece(kind, module, first, bits.shape[1], bits[first : first + step].tobytes())
