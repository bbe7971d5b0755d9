"""The formats that a quantization_config declares. With random weights there are no tensors to tell them from."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ....common.errors import quoted
from ...backends.composite import SMALLEST_GROUP, Code
from ..config import Config
from .fp4 import MXFP4_GROUP, NVFP4_GROUP
from .scheme import Scheme, unsupported

_LEFT_PLAIN = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules")
_NESTING = re.compile(r"^(model\.|language_model\.|backbone\.)+")  # A decoder has several names.
_EXPERT = re.compile(r"(?<=\.experts\.)\d+")


class _Format(NamedTuple):
    code: Code
    group: int = 0  # 0 for a whole row.
    act_order: bool = False


_NVFP4, _MXFP4 = _Format(Code.FLOAT4, NVFP4_GROUP), _Format(Code.FLOAT4, MXFP4_GROUP)
_OF_MODELOPT = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN"), _Format(Code.FLOAT8)),
    "FP8_PB_WO": _Format(Code.FLOAT8, 128),
    **dict.fromkeys(("NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), _NVFP4),
    **dict.fromkeys(("MXFP4", "W4A8_MXFP4_FP8"), _MXFP4),
}
_Rule = tuple[list[str] | None, _Format | None]  # The modules that it names, or None for all, and their format.


class DeclaredFormats:
    """Making one refuses a format that we lack."""

    def __init__(self, options: Config) -> None:
        self._options, self._rules = options, list(_rules(options)) if options else []

    @property
    def group(self) -> int:
        """Where ranks had best split a matrix's inputs, or 0 for anywhere."""
        first = next((format for _, format in self._rules if format), _Format(Code.INT8))
        return SMALLEST_GROUP if first.code is Code.FLOAT4 else first.group

    def scheme_finder(self) -> Callable[[str, int], Scheme | None]:
        """The function takes a module's name and its number of inputs. A layer's experts all count as its first."""
        plain = [name for key in _LEFT_PLAIN for name in self._options.get(key, list[str], [])]
        rules = [(self._matcher(names), format) for names, format in [(plain, None), *self._rules]]

        @functools.cache
        def find(module: str, inputs: int) -> Scheme | None:
            format = next((format for matches, format in rules if matches(module)), None)
            return format and Scheme(format.code, format.group or inputs, format.act_order)

        return lambda module, inputs: find(_EXPERT.sub("0", module), inputs)

    def _matcher(self, names: Iterable[str] | None) -> Callable[[str], object]:
        try:
            return re.compile("" if names is None else "|".join(map(_pattern, names)) or "(?!)").match
        except re.error as error:
            raise self._options.wrong("ignore", f"a pattern of modules cannot be read: {error}") from None


def _pattern(name: str) -> str:
    """A name stands for a module and all within it. It may have wildcards, or be a regular expression after "re:"."""
    if name.startswith("re:"):
        return rf"(?:{name[3:]})"
    glob = re.escape(_NESTING.sub("", name)).replace(r"\*", ".*")
    return rf"(?:.*\.)?{glob}(?:\.|$)"


def _rules(options: Config) -> Iterator[_Rule]:
    method = options.get("quant_method", str, "").lower()
    if method == "modelopt":
        yield from _rules_of_modelopt(options)
    elif method == "mxfp4":
        yield ["experts"], _MXFP4
    elif groups := options.section("config_groups"):
        named = {name: groups.section(name).get("targets", list[str], ["Linear"]) for name in groups.values}
        for name in sorted(named, key=lambda name: "Linear" in named[name]):
            weights = groups.section(name).section("weights")
            yield None if "Linear" in named[name] else named[name], _format(weights, options) if weights else None
    else:
        yield None, _format(options, options)


def _rules_of_modelopt(options: Config) -> Iterator[_Rule]:
    layers, by_algorithm = options.section("quantized_layers"), dict[str, list[str] | None]()
    for name in layers.values:
        names = by_algorithm.setdefault(layers.section(name).get("quant_algo", str).upper(), [])
        assert names is not None
        names.append(name)
    if not layers and (overall := options.get("quant_algo", str, "").upper()) not in ("", "MIXED_PRECISION"):
        by_algorithm[overall] = None
    for algorithm, names in by_algorithm.items():
        if algorithm not in _OF_MODELOPT:
            raise unsupported(f"ModelOpt's {quoted(algorithm)}", f"the supported ones are {', '.join(_OF_MODELOPT)}")
        yield names, _OF_MODELOPT[algorithm]


def _format(weights: Config, options: Config) -> _Format:
    bits, group = weights.get("bits", int, weights.get("num_bits", int, 0)), max(weights.get("group_size", int, 0), 0)
    if weights.get("type", str, "") == "float" and bits == 4:
        return _MXFP4 if group == MXFP4_GROUP else _NVFP4
    if weights.get("type", str, "") == "float" or "fp8" in options.get("quant_method", str, ""):
        is_by_block = options.values.get("weight_block_size") or weights.values.get("block_structure")
        return _Format(Code.FLOAT8, 128 if is_by_block else 0)
    if bits not in (0, 4, 8):
        raise unsupported("its number of bits", f"it is {bits}, and 4 and 8 are supported")
    return _Format(Code(f"int{bits or 4}"), group, options.get("desc_act", bool, False))
