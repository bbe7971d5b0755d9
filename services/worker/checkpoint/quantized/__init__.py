"""Quantized formats. Each linear's is told from its tensors, since a checkpoint may mix them."""

from ....common.errors import Diagnosis, quoted
from ...backends.composite import Code
from ..config import Config
from . import awq, compressed_tensors, fp8, gptq
from .scheme import Module, Scheme, unsupported

_FORMATS = (awq.detect, gptq.detect, compressed_tensors.detect, fp8.detect)
_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8")
_LAYOUTS = ("pack-quantized", "float-quantized", "naive-quantized", "mixed-precision", "dense")

SKIP_RULES = {
    r".*\.(input_scale|activation_scale|input_scale_ub|input_zero_point)": "activations are not quantized",
    r".*\.self_attn\.([qkv]_scale|kv_scale|prob_scale|[kv]_proj\.(output|[kv])_scale)": "the KV cache is not quantized",
}


def check_method(options: Config) -> None:
    """Refuse what the tensors alone would not show."""
    if options and (method := options.get("quant_method", str, "").lower()) not in _METHODS:
        raise unsupported(quoted(method) if method else "its unnamed method", f"the methods are {', '.join(_METHODS)}")
    if options.get("quant_method", str, "") == "compressed-tensors":
        if (layout := options.get("format", str, _LAYOUTS[0])) not in _LAYOUTS:
            raise unsupported(f"compressed-tensors' {quoted(layout)}", "only pack-quantized and float-quantized are")
        if options.section("transform_config"):
            raise unsupported("its transform_config", "the weights were rotated, so the activations would have to be")


def check_flag(asked: str | None, options: Config) -> None:
    """vLLM's names also choose a kernel, as in gptq_marlin, and some quantize a plain checkpoint as it loads."""
    method = options.get("quant_method", str, "").lower()
    kind = (asked or "").lower().replace("compressed_", "compressed-")
    if kind in ("", "none") or (method and (method in (kind, *kind.split("_")) or kind == "moe_wna16")):
        return
    raise Diagnosis(
        f"cannot use --quantization {asked}",
        where="checking the checkpoint",
        because=f"the checkpoint is in {method}"
        if method
        else "the checkpoint is not quantized, and is never converted",
        fix="leave it out, since the format is read from the checkpoint; or serve a checkpoint in that format",
    )


def detect(module: Module) -> Scheme | None:
    return next(filter(None, (each(module) for each in _FORMATS)), None)


def assume(options: Config, inputs: int) -> Scheme:
    """For random weights, where there are no tensors to tell."""
    schemes = options.section("config_groups")
    weights = schemes.section(next(iter(schemes.values))).section("weights") if schemes else options
    if "fp8" in options.get("quant_method", str, "") or weights.get("type", str, "") == "float":
        return Scheme(Code.FLOAT8, 128 if options.values.get("weight_block_size") else inputs)
    if (bits := weights.get("bits", int, weights.get("num_bits", int, 4))) not in (4, 8):
        raise unsupported("its number of bits", f"it is {bits}, and 4 and 8 are supported")
    group = weights.get("group_size", int, -1)
    return Scheme(Code(f"int{bits}"), group if group > 0 else inputs, options.get("desc_act", bool, False))
