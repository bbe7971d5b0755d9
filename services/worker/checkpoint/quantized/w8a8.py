"""compressed-tensors' int-quantized, known as W8A8: weight[outputs, inputs] in signed bytes, times weight_scale."""

import numpy as np

from ....common.units import ceil_div
from ...backends.composite import Code
from .scheme import FLOATS, Arrays, Decoded, Expected, Module, Scheme


def detect(module: Module) -> Scheme | None:
    if module.code("weight") != "I8" or not (module.has("weight_scale") or module.options):
        return None
    shape, group = module.shape("weight_scale"), module.inputs
    if shape not in ((), (1,), (1, 1), (module.outputs,)):
        group = module.group_size(shape[-1])
        shape = module.outputs, ceil_div(module.inputs, group)
    tensors = {"weight": Expected(("I8",), (module.outputs, module.inputs)), "weight_scale": Expected(FLOATS, shape)}
    if module.has("weight_zero_point") or module.is_asymmetric:
        tensors["weight_zero_point"] = Expected(("I8",), shape)
    return Scheme(Code.INT8, group, False, tensors, 0, _decode)


def _decode(arrays: Arrays, rows: range, columns: range) -> Decoded:
    """Flipping the top bit adds 128, which makes a signed byte an unsigned code."""
    scales = arrays.floats("weight_scale")
    zeros = arrays.get("weight_zero_point", np.zeros(scales.shape, np.int8)).view(np.uint8) ^ np.uint8(0x80)
    own = np.arange(rows.start, rows.stop) % len(scales)  # One row may serve all.
    codes = arrays["weight"].view(np.uint8)[:, columns.start : columns.stop] ^ np.uint8(0x80)
    return Decoded(codes, scales.reshape(len(scales), -1)[own], zeros.reshape(len(scales), -1)[own])
