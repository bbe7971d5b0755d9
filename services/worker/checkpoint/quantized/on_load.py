"""--quantization on a plain checkpoint: which weights it converts, and the conversion of a few rows at a time."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from ....common.units import ceil_div, round_up
from ...backends import quantizing
from ...backends.composite import SMALLEST_GROUP, PackedRows
from ...backends.dtypes import RawArray
from ...backends.interface import Backend
from ...backends.quantizing import Recipe
from ..headers import checkpoint_fault
from ..parameters import Kind, Parameter, Source
from .scheme import Decoded, Scheme, whole_words

_FP8 = quantizing.FP8, None
# For each name: the recipe of the layers' linears, and that of the embedding and the output layer.
METHODS = {"fp8": _FP8, "int8": (quantizing.INT8, quantizing.INT8), "int4": (quantizing.INT4, quantizing.INT8)}
OTHER_NAMES = dict.fromkeys(("fp8_per_tensor", "fp8_per_block", "fp8_per_channel", "ptpc_fp8"), "fp8")


@dataclass(frozen=True)
class Conversion:
    method: str
    short_scales: bool  # Whether the back end can hold them.

    @property
    def group(self) -> int:
        """Where ranks had best split a matrix's inputs, or 0 for anywhere."""
        return METHODS[self.method][0].group

    def schemes(self, parameters: Iterable[Parameter], vocabulary: Collection[str]) -> dict[str, Scheme]:
        """By tensor. `vocabulary` names the parameters that have a row for each token."""
        (of_layers, of_vocabulary), schemes = METHODS[self.method], dict[str, Scheme]()
        for parameter in parameters:
            inputs = parameter.sources[0].shape[-1]
            if parameter.name in vocabulary:
                recipe = None if inputs % SMALLEST_GROUP else of_vocabulary  # A row is looked up with no padding.
            else:
                recipe = of_layers if parameter.kind in (Kind.MATRIX, Kind.GATED_MATRIX) else None
            if recipe:
                is_short = self.short_scales and recipe is quantizing.INT4
                scheme = Scheme(recipe.code, recipe.group or inputs, recipe=recipe, short_scales=is_short)
                schemes |= {source.tensor: scheme for source in parameter.sources}
        return schemes


def method_named(flag: str | None) -> str | None:
    name = (flag or "").lower()
    return name if name in METHODS else OTHER_NAMES.get(name)


def convert_rows(rows: RawArray, source: Source, scheme: Scheme, recipe: Recipe, backend: Backend) -> PackedRows:
    """`rows` are whole. Every group that this rank has a part of is quantized whole, as any other rank would."""
    inputs, columns, bits = source.shape[1], source.kept[1], scheme.code.bits
    group = round_up(scheme.group, SMALLEST_GROUP)
    first_group = columns.start // group
    start, stop = first_group * group, ceil_div(columns.stop, group) * group
    own = rows.bits[:, start:stop]
    own = np.pad(own, ((0, 0), (0, stop - inputs))) if stop > inputs else np.ascontiguousarray(own)
    codes, scales, zeros = backend.quantize(RawArray(own, rows.dtype), recipe)
    if not (scales <= quantizing.LARGEST_SCALE).all():
        raise checkpoint_fault(f"{source.tensor} is damaged", "one of its values is not finite, or is far too large")
    if first_group:
        scales, zeros = np.pad(scales, ((0, 0), (first_group, 0))), np.pad(zeros, ((0, 0), (first_group, 0)))
    wide = whole_words(columns)
    codes = codes[:, (wide.start - start) * bits // 8 : (wide.stop - start) * bits // 8]
    return scheme.lay_out(source.module, Decoded(codes, scales, zeros), inputs, columns)
