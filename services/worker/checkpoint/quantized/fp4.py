"""4-bit floats: codes[outputs, inputs / 2], low nibble first, and weight_scale[outputs, groups].

MXFP4 has a power of 2 for each 32 columns. NVFP4 has an e4m3 for each 16, and one scale for the tensor, by which
ModelOpt multiplies and compressed-tensors divides.
"""

import functools

import numpy as np

from ....common.units import ceil_div
from ...backends.composite import Code
from ..headers import checkpoint_fault
from .scheme import E4M3_VALUES, FLOATS, Arrays, Decoded, Expected, Module, Scheme

MXFP4_GROUP, NVFP4_GROUP = 32, 16
_POWERS = ("U8", "F8_E8M0")
_POWER_VALUES = np.append(np.ldexp(np.float32(1), np.arange(-127, 128)), np.float32("nan"))
_DIVIDES, _MULTIPLIES = "weight_global_scale", "weight_scale_2"


def detect(module: Module) -> Scheme | None:
    codes = "weight_packed" if module.has("weight_packed") else "weight"
    if module.code(codes) != "U8" or (codes == "weight" and not module.has("weight_scale")):
        return None
    is_mx = module.code("weight_scale") in _POWERS
    group, overall = MXFP4_GROUP if is_mx else NVFP4_GROUP, _MULTIPLIES if codes == "weight" else _DIVIDES
    tensors = {
        codes: Expected(("U8",), (module.outputs, ceil_div(module.inputs, 2))),
        "weight_scale": Expected(_POWERS if is_mx else ("F8_E4M3",), (module.outputs, ceil_div(module.inputs, group))),
    }
    if not is_mx:
        tensors[overall] = Expected(FLOATS, (1,) if module.shape(overall) else ())
    return Scheme(Code.FLOAT4, group, False, tensors, 0, functools.partial(_decode, codes, "" if is_mx else overall))


def _decode(codes: str, overall: str, arrays: Arrays, rows: range, columns: range) -> Decoded:
    scales = (E4M3_VALUES if overall else _POWER_VALUES)[arrays["weight_scale"].view(np.uint8)[rows.start : rows.stop]]
    factor = arrays.floats(overall).item() if overall else 1.0
    if overall == _DIVIDES:
        factor = 1 / factor if factor else np.inf
    if not 0 <= factor < np.inf or (scales < 0).any():
        raise checkpoint_fault(f"{arrays.module} is damaged", "one of its scales is negative, or not a finite number")
    own = arrays[codes].view(np.uint8)[:, columns.start // 2 : columns.stop // 2]
    return Decoded(own, np.abs(scales), 0, factor=factor)
