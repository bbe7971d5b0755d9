"""Quantized formats. Each linear's is told from its tensors, since a checkpoint may mix them."""

from ....common.errors import Diagnosis, quoted
from ..config import Config
from . import awq, compressed_tensors, fp4, fp8, gptq, on_load, w8a8
from .declared import DeclaredFormats
from .scheme import Module, Scheme, unsupported

_FORMATS = (awq.detect, gptq.detect, fp4.detect, compressed_tensors.detect, fp8.detect, w8a8.detect)
_METHODS = ("gptq", "awq", "compressed-tensors", "fp8", "fbgemm_fp8", "mxfp4", "modelopt")
_LAYOUTS = ("pack-quantized", "float-quantized", "int-quantized", "nvfp4-pack-quantized", "mxfp4-pack-quantized")
_OTHER_LAYOUTS = ("naive-quantized", "mixed-precision", "dense")  # The tensors tell what these are.

SKIP_RULES = {
    r".*\.(input_(global_)?scale|activation_scale|input_scale_ub|input_zero_point)": "activations are not quantized",
    r".*\.(self_attn|mixer)\.((\w+\.)?(q|k|v|kv|prob)_(scale|zero_point)|[kv]_proj\.(output_scale|[kv]_bias))": (
        "only an FP8 cache has scales, and it reads those of its keys and values"
    ),
}


def check_method(options: Config) -> None:
    """Refuse what the tensors alone would not show."""
    if options and (method := options.get("quant_method", str, "").lower()) not in _METHODS:
        raise unsupported(quoted(method) if method else "its unnamed method", f"the methods are {', '.join(_METHODS)}")
    if options.get("quant_method", str, "") == "compressed-tensors":
        if (layout := options.get("format", str, _LAYOUTS[0])) not in _LAYOUTS + _OTHER_LAYOUTS:
            raise unsupported(f"compressed-tensors' {quoted(layout)}", f"the layouts are {', '.join(_LAYOUTS)}")
        if options.section("transform_config"):
            raise unsupported("its transform_config", "the weights were rotated, so the activations would have to be")
    DeclaredFormats(options)


def check_flag(asked: str | None, options: Config) -> str | None:
    """Return the method to quantize with while loading, if any. vLLM's names may add a kernel, as in gptq_marlin."""
    method = options.get("quant_method", str, "").lower()
    kind = (asked or "").lower().replace("compressed_", "compressed-")
    if kind in ("", "none") or (method and (method in (kind, *kind.split("_")) or kind == "moe_wna16")):
        return None
    if not method and (own := on_load.method_named(kind)):
        return own
    raise Diagnosis(
        f"cannot use --quantization {asked}",
        where="checking the checkpoint",
        because=f"the checkpoint is in {method} already"
        if method
        else f"the checkpoint is not quantized, and it can only be converted to {', '.join(on_load.METHODS)}",
        fix="leave it out, since the format is read from the checkpoint"
        if method
        else "name one of those, or serve a checkpoint that is in that format",
    )


def detect(module: Module) -> Scheme | None:
    return next(filter(None, (each(module) for each in _FORMATS)), None)
