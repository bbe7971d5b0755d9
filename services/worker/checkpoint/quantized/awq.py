"""AWQ's GEMM layout: qweight[inputs, outputs / 8], qzeros[groups, outputs / 8] and scales[groups, outputs]."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ....common.errors import quoted
from ....common.units import ceil_div
from ...backends.composite import Code
from .scheme import FLOATS, WORDS, Arrays, Decoded, Expected, Module, Scheme, pack_codes, unpack_codes, unsupported

_NIBBLE_OF_OUTPUT = np.array([0, 4, 1, 5, 2, 6, 3, 7])  # A word holds its outputs in the order 0,2,4,6,1,3,5,7.


def detect(module: Module) -> Scheme | None:
    if not module.has("qweight"):
        return None
    if module.options.get("quant_method", str, "").lower() == "awq":
        if (version := module.options.get("version", str, "gemm").lower()) != "gemm":
            raise unsupported(f"AWQ's {quoted(version)} layout", "only gemm is")
    elif module.shape("qweight") != (module.inputs, ceil_div(module.outputs, 8)):
        return None
    group = module.group_size((module.shape("scales") or (1,))[0])
    groups, words = ceil_div(module.inputs, group), ceil_div(module.outputs, 8)
    tensors = {
        "qweight": Expected(WORDS, (module.inputs, words)),
        "qzeros": Expected(WORDS, (groups, words)),
        "scales": Expected(FLOATS, (groups, module.outputs)),
    }
    return Scheme(Code.INT4, group, False, tensors, 1, _decode)


def _decode(arrays: Arrays, rows: range, columns: range) -> Decoded:
    codes = _by_output(arrays["qweight"], rows)
    codes = pack_codes(np.pad(codes, ((0, 0), (0, codes.shape[1] % 2))), 4)
    return Decoded(codes, arrays.floats("scales")[:, rows.start : rows.stop].T, _by_output(arrays["qzeros"], rows))


def _by_output(words: NDArray[Any], rows: range) -> NDArray[np.uint8]:
    first, outputs = rows.start // 8, np.arange(rows.start, rows.stop)
    nibbles = unpack_codes(words[:, first : ceil_div(rows.stop, 8)], 4)
    order: NDArray[np.intp] = (outputs // 8 - first) * 8 + _NIBBLE_OF_OUTPUT[outputs % 8]
    return nibbles.T[order]
