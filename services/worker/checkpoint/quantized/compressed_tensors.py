"""compressed-tensors, packed: weight_packed[outputs, inputs / per word], signed codes moved up by half."""

import functools

import numpy as np

from ....common.units import ceil_div
from .scheme import FLOATS, WORDS, Arrays, Decoded, Expected, Module, Scheme, integer_code, unpack_codes


def detect(module: Module) -> Scheme | None:
    if not (shape := module.shape("weight_packed")):
        return None
    code, group = integer_code(module, shape[-1], 0), module.group_size((module.shape("weight_scale") or (1,))[-1])
    groups = ceil_div(module.inputs, group)
    tensors = {
        "weight_packed": Expected(WORDS, (module.outputs, shape[-1])),
        "weight_scale": Expected(FLOATS, (module.outputs, groups)),
    }
    optional = {
        "weight_zero_point": Expected(WORDS, (ceil_div(module.outputs * code.bits, 32), groups)),
        "weight_g_idx": Expected(WORDS, (module.inputs,)),
        "weight_shape": Expected(("I64", "I32"), (2,)),
    }
    needed = {"weight_zero_point"} if module.is_asymmetric else set()
    tensors |= {suffix: each for suffix, each in optional.items() if module.has(suffix) or suffix in needed}
    return Scheme(code, group, module.has("weight_g_idx"), tensors, 0, functools.partial(_decode, code.bits))


def _decode(bits: int, arrays: Arrays, rows: range, columns: range) -> Decoded:
    own, points = slice(rows.start, rows.stop), arrays.get("weight_zero_point")
    codes = arrays["weight_packed"].view(np.uint8)[:, columns.start * bits // 8 : columns.stop * bits // 8]
    zeros = 1 << (bits - 1) if points is None else unpack_codes(points.T, bits)[:, own].T
    return Decoded(codes, arrays.floats("weight_scale")[own], zeros, arrays.get("weight_g_idx"))
