"""FP8: weight[outputs, inputs] in e4m3, times a scale for the tensor, for each output, or for each block."""

import functools

import numpy as np

from ....common.units import ceil_div
from ...backends.composite import Code
from ..headers import checkpoint_fault
from .scheme import FLOATS, Arrays, Decoded, Expected, Module, Scheme

_CODE = "F8_E4M3"


def detect(module: Module) -> Scheme | None:
    if module.code("weight") != _CODE:
        return None
    suffix = "weight_scale_inv" if module.has("weight_scale_inv") else "weight_scale"  # Either one multiplies.
    shape, outputs, inputs = module.shape(suffix), module.outputs, module.inputs
    if shape in ((), (1,), (1, 1)):
        block = (outputs, inputs)
    elif shape in ((outputs,), (outputs, 1)):
        block = (1, inputs)
    else:
        block = _block_size(module)
        down, across = ceil_div(outputs, block[0]), ceil_div(inputs, block[1])
        shape = (down, 1, across, 1) if len(shape) == 4 else (down, across)  # ModelOpt keeps the blocks' own axes.
    tensors = {"weight": Expected((_CODE,), (outputs, inputs)), suffix: Expected(FLOATS, shape)}
    return Scheme(Code.FLOAT8, block[1], False, tensors, 0, functools.partial(_decode, suffix, block[0]))


def _block_size(module: Module) -> tuple[int, int]:
    schemes = module.options.section("config_groups")
    given = [schemes.section(name).section("weights").get("block_structure", list[int], []) for name in schemes.values]
    sizes = module.options.get("weight_block_size", list[int], next(filter(None, given), [128, 128]))
    if len(sizes) != 2 or min(sizes) < 1:
        raise module.options.wrong("weight_block_size", "it must be two numbers above 0")
    return sizes[0], sizes[1]


def _decode(suffix: str, block_rows: int, arrays: Arrays, rows: range, columns: range) -> Decoded:
    codes, scales = arrays["weight"].view(np.uint8)[:, columns.start : columns.stop], arrays.floats(suffix)
    if (codes & 0x7F).max() == 0x7F:  # The kernels would read it as 480.
        raise checkpoint_fault(f"{arrays.module} is damaged", "one of its 8-bit weights is NaN")
    return Decoded(codes, scales.reshape(len(scales), -1)[np.arange(rows.start, rows.stop) // block_rows], 0)
