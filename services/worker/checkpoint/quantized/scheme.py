"""How one linear is stored, whatever the format, and how a rank's part of it becomes the internal layout."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....common.errors import Diagnosis
from ....common.units import ceil_div, round_up
from ...backends import float4
from ...backends.composite import SMALLEST_GROUP, Code, PackedRows, Packing, scale_words
from ...backends.dtypes import DTYPES, RawArray
from ...backends.quantizing import Recipe
from ..config import Config
from ..headers import DTYPE_OF_CODE, StoredTensor, checkpoint_fault

FLOATS, WORDS = tuple(dtype.code for dtype in DTYPES.values()), ("I32",)
# By code. Its bits are the upper ones of a float32 that is 2^120 too small.
E4M3_VALUES = (np.arange(128, dtype=np.int32) << 20).view(np.float32) * np.float32(2.0**120)
E4M3_VALUES[-1] = np.nan
E4M3_VALUES = np.concatenate([E4M3_VALUES, -E4M3_VALUES])


class Module(NamedTuple):
    """A linear, as its model wants it and as the checkpoint has it."""

    name: str
    outputs: int
    inputs: int
    stored: Mapping[str, StoredTensor]
    options: Config  # The quantization_config.

    def shape(self, suffix: str) -> tuple[int, ...]:
        """Empty if there is no such tensor."""
        return self.stored[f"{self.name}.{suffix}"].shape if self.has(suffix) else ()

    def code(self, suffix: str) -> str:
        """The tensor's type, or nothing if there is none."""
        return self.stored[f"{self.name}.{suffix}"].code if self.has(suffix) else ""

    @property
    def is_asymmetric(self) -> bool:
        """Whether compressed-tensors' config says that all weights have zero points."""
        groups = self.options.section("config_groups")
        weights = [groups.section(name).section("weights") for name in groups.values]
        return bool(weights) and not any(each.get("symmetric", bool, True) for each in weights)

    def has(self, suffix: str) -> bool:
        return f"{self.name}.{suffix}" in self.stored

    def group_size(self, groups: int, checked: bool = False) -> int:
        """The last group may be short, so their number does not always tell. A guess is safe where it is `checked`."""
        even = ceil_div(self.inputs, max(groups, 1))
        power_of_two, given = 1 << (even - 1).bit_length(), self.options.get("group_size", int, 0)
        sizes = (given, power_of_two if checked or self.inputs % even else 0)
        return next((size for size in sizes if size > 0 and ceil_div(self.inputs, size) == groups), even)


class Expected(NamedTuple):
    codes: tuple[str, ...]
    shape: tuple[int, ...]


class Arrays(dict[str, NDArray[Any]]):
    """A module's tensors as they were read, by suffix."""

    def __init__(self, module: str, stored: Mapping[str, StoredTensor]) -> None:
        self.module, self._stored = module, stored

    def floats(self, suffix: str) -> NDArray[np.float32]:
        return RawArray(self[suffix], DTYPE_OF_CODE[self._stored[f"{self.module}.{suffix}"].code]).to_float32()


class Decoded(NamedTuple):
    codes: NDArray[np.uint8]  # Of the kept rows and the columns that were asked for, as in the internal layout.
    scales: NDArray[np.float32]  # [kept rows, all groups]
    zeros: NDArray[np.uint8] | int
    group_of: NDArray[np.int32] | None = None  # For every column.
    factor: float = 1.0  # Of all the scales of 4-bit floats.


@dataclass(frozen=True)
class Scheme:
    code: Code
    group: int  # Columns that share a scale.
    act_order: bool = False  # They need not be neighbours.
    tensors: Mapping[str, Expected] = field(default_factory=dict)  # By suffix. The first has the codes.
    columns_in_a_row: int = 0  # Of that first tensor. 0 if its rows are the outputs.
    decode: Callable[[Arrays, range, range], Decoded] | None = None  # Given the rows and the columns.
    recipe: Recipe | None = None  # If the checkpoint's weights are plain, and are quantized as they load.
    short_scales: bool = False

    def packing(self, inputs: int, columns: range) -> Packing:
        """A split within a group gives each side its own copy of the scale."""
        packing = self._packing(inputs, columns)
        return packing._replace(short_scales=True) if self.short_scales else packing

    def _packing(self, inputs: int, columns: range) -> Packing:
        count, touched = len(columns), (columns.stop - 1) // self.group - columns.start // self.group + 1
        if self.code is Code.FLOAT4:  # The kernels know only its formats' own groups.
            if columns.start % self.group == count % SMALLEST_GROUP == 0:
                return Packing(self.code, self.group, count)
            return Packing(self.code, self.group, round_up(touched * self.group, SMALLEST_GROUP), True)
        if self.act_order and self.group < inputs:
            if count == inputs and inputs % self.group == self.group % SMALLEST_GROUP == 0:
                return Packing(self.code, self.group, inputs, True)
            touched = min(count, ceil_div(inputs, self.group))
        else:
            group = count if touched == 1 else math.gcd(self.group, columns.start, count)
            if group % SMALLEST_GROUP == columns.start % 2 == 0:
                return Packing(self.code, group, count)
        # Each group's columns are brought together, and padded. This is the most room that can take.
        room = (count + (SMALLEST_GROUP - 1) * touched) // SMALLEST_GROUP * SMALLEST_GROUP
        return Packing(self.code, SMALLEST_GROUP, room, True)

    def rows_to_read(self, suffix: str, rows: range, columns: range) -> range:
        """Of one of its tensors. All but the codes are small, and are read whole."""
        shape = self.tensors[suffix].shape
        if suffix != next(iter(self.tensors)):
            return range(shape[0] if shape else 1)
        if not (step := self.columns_in_a_row):
            return rows
        wide = whole_words(columns)
        return range(wide.start // step, min(shape[0], wide.stop // step))

    def pack(self, arrays: Arrays, inputs: int, rows: range, columns: range) -> PackedRows:
        assert self.decode
        if "bias" in arrays and arrays.floats("bias").any():
            raise _misfit(arrays.module, "it has a bias, and the model has none there")
        return self.lay_out(arrays.module, self.decode(arrays, rows, whole_words(columns)), inputs, columns)

    def lay_out(self, module: str, decoded: Decoded, inputs: int, columns: range) -> PackedRows:
        """`decoded` has the codes of `whole_words(columns)`."""
        packing, wide, bits = self.packing(inputs, columns), whole_words(columns), self.code.bits
        codes, scales, zeros, group_of, factor = decoded
        groups = (np.arange(inputs) // self.group if group_of is None else group_of)[columns.start : columns.stop]
        if groups.min() < 0 or groups.max() >= scales.shape[1]:
            raise _misfit(module, f"its index of groups goes outside the {scales.shape[1]} that it has")
        if not np.isfinite(scales).all():
            raise checkpoint_fault(f"{module} is damaged", "one of its scales is not a finite number")
        skipped = columns.start - wide.start

        def held(own: NDArray[np.uint8], kept: NDArray[Any], order: NDArray[np.int32] | None) -> PackedRows:
            """`kept` has the stored group that each held one is part of."""
            if self.code is Code.FLOAT4:
                return PackedRows(*float4.encode_scales(own, scales[:, kept], factor), order)
            return PackedRows(own, np.ascontiguousarray(scale_words(scales, zeros)[:, kept]), order)

        if not packing.reordered:
            if (groups != np.arange(columns.start, columns.stop) // self.group).any():
                raise _misfit(module, "its columns are out of order, and quantization_config does not say desc_act")
            own = codes[:, skipped * bits // 8 :][:, : len(columns) * bits // 8]
            return held(np.ascontiguousarray(own), groups[:: packing.group], None)

        runs = [np.flatnonzero(groups == group) for group in np.unique(groups)]
        padded = [np.pad(run, (0, -len(run) % packing.group), constant_values=-1) for run in runs]
        if (spare := packing.inputs - sum(map(len, padded))) < 0:
            raise _misfit(module, f"its groups do not each have {self.group} columns")
        order = np.concatenate([*padded, np.full(spare, -1)]).astype(np.int32)
        own = pack_codes(np.take(unpack_codes(codes, bits), skipped + order.clip(0), axis=1), bits)
        return held(own, groups[order[:: packing.group]], order)


def dequantize(rows: PackedRows, packing: Packing, inputs: int) -> NDArray[np.float32]:
    codes = unpack_codes(rows.codes, packing.code.bits).reshape(len(rows.codes), -1, packing.group)
    if packing.code is Code.FLOAT4:
        values, scales = float4.VALUES[codes], float4.decode_scales(rows.scales, codes.shape[1])
    else:
        zeros, scales = (rows.scales & 255).astype(np.float32), (rows.scales & -256).view(np.float32)
        values = E4M3_VALUES[codes] if packing.code is Code.FLOAT8 else codes - zeros[..., None]
    weights: NDArray[np.float32] = (values * scales[..., None]).reshape(len(codes), -1)
    return weights if rows.order is None else weights[:, np.argsort(rows.order)[-inputs:]]


def unpack_codes(packed: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Along the last axis, lowest bits first."""
    octets = np.ascontiguousarray(packed).view(np.uint8)
    return octets if bits == 8 else np.stack([octets & 15, octets >> 4], axis=-1).reshape(*octets.shape[:-1], -1)


def pack_codes(codes: NDArray[np.uint8], bits: int) -> NDArray[np.uint8]:
    return np.ascontiguousarray(codes if bits == 8 else codes[:, ::2] | codes[:, 1::2] << 4)


def integer_code(module: Module, words: int, declared_bits: int) -> Code:
    """Given how many 32-bit words hold a row. If that fits nothing, the declared bits let the shape be blamed."""
    for code in (Code.INT4, Code.INT8):
        if words == ceil_div(module.inputs * code.bits, 32):
            return code
    if declared_bits in (4, 8) and not module.options.values.get("dynamic"):
        return Code(f"int{declared_bits}")
    because = f"{module.name} has {32 * words / module.inputs:.3g} bits a weight, and 4 and 8 are supported"
    raise unsupported("its number of bits", because)


def unsupported(what: str, because: str) -> Diagnosis:
    fix = "serve a checkpoint that is unquantized, or in GPTQ, AWQ, FP8, MXFP4, NVFP4, W4A16, W8A16 or W8A8"
    return checkpoint_fault(f"the checkpoint is quantized, and {what} is not supported", because, fix)


def whole_words(columns: range) -> range:
    return range(columns.start // 8 * 8, round_up(columns.stop, 8))


def _misfit(module: str, because: str) -> Diagnosis:
    fix = "check that config.json and the safetensors files come from the same model"
    return Diagnosis(f"cannot use {module}", where="loading the weights", because=because, fix=fix)
