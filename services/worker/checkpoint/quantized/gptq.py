"""GPTQ: qweight[inputs / per word, outputs], qzeros[groups, outputs / per word], scales[groups, outputs], g_idx."""

import functools
from typing import Any

import numpy as np

from ....common.errors import quoted
from ....common.units import ceil_div
from .scheme import FLOATS, WORDS, Arrays, Decoded, Expected, Module, Scheme, integer_code, unpack_codes, unsupported


def detect(module: Module) -> Scheme | None:
    if not (shape := module.shape("qweight")):
        return None
    options, code = module.options, integer_code(module, shape[0], module.options.get("bits", int, 0))
    layout = options.get("checkpoint_format", str, options.get("format", str, "gptq")).lower()
    if layout not in ("gptq", "gptq_v2"):
        raise unsupported(f"GPTQ's {quoted(layout)} layout", "only gptq and gptq_v2 are")
    group = module.group_size((module.shape("scales") or (1,))[0], checked=module.has("g_idx"))
    groups, per_word = ceil_div(module.inputs, group), 32 // code.bits
    tensors = {
        "qweight": Expected(WORDS, (ceil_div(module.inputs, per_word), module.outputs)),
        "qzeros": Expected(WORDS, (groups, ceil_div(module.outputs, per_word))),
        "scales": Expected(FLOATS, (groups, module.outputs)),
    }
    # Memory is planned before g_idx is read, so only the config can say that it may be out of order.
    rules = [options.values, *options.get("dynamic", dict[str, Any], {}).values()]
    act_order = any(isinstance(rule, dict) and rule.get("desc_act") for rule in rules)
    act_order = act_order and not options.get("static_groups", bool, False)
    if act_order or module.has("g_idx"):
        tensors["g_idx"] = Expected(WORDS, (module.inputs,))
    decode = functools.partial(_decode, code.bits, layout == "gptq", options.get("sym", bool, True))
    return Scheme(code, group, act_order, tensors, per_word, decode)


def _decode(bits: int, first_version: bool, symmetric: bool, arrays: Arrays, rows: range, columns: range) -> Decoded:
    own, zeros = slice(rows.start, rows.stop), arrays["qzeros"].view(np.uint32)
    # The first version took 1 from every zero, as one subtraction for the word: a zero of 0 borrowed from the next.
    # Symmetric zeros are all in the middle, so they show their version, whatever the config says.
    ones = 0x11111111 if bits == 4 else 0x01010101
    middle, usual = ones << (bits - 1), int(zeros[0, 0])
    if symmetric and usual in (middle, middle - ones) and (zeros[:, :-1] == usual).all():  # The last word may be short.
        first_version = usual != middle
    if first_version:
        zeros = zeros + np.uint32(ones)
    codes = np.ascontiguousarray(arrays["qweight"][:, own].T).view(np.uint8)
    return Decoded(codes, arrays.floats("scales")[:, own].T, unpack_codes(zeros, bits)[:, own].T, arrays.get("g_idx"))
