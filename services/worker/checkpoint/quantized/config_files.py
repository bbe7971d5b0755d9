"""Finds a checkpoint's quantization_config, which not every quantizer puts at the top of config.json."""

from typing import Any

from ....common.sources import ModelSource
from ..config import Config

_OWN_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
_MODELOPTS_FILE = "hf_quant_config.json"


def find_quantization(source: ModelSource, config: Config) -> dict[str, Any]:
    """Empty if there is none. ModelOpt's always gets the method `modelopt`, which its older releases do not write."""
    given = config.section("quantization_config") or config.section("text_config").section("quantization_config")
    method = given.get("quant_method", str, "").lower()
    if method and not method.startswith("modelopt"):
        return given.values
    own = Config(source.read_json(_MODELOPTS_FILE) or {}, _MODELOPTS_FILE)
    if method or own or given.section("producer").get("name", str, "") == "modelopt":
        nested = given.section("quantization").values
        values = given.values | nested | (own.section("quantization") or own).values
        is_cache_alone = not given and "quant_algo" in values and values["quant_algo"] is None
        return {} if is_cache_alone else values | {"quant_method": "modelopt"}
    for filename, usual in () if given else _OWN_FILES.items():
        if (found := source.read_json(filename)) is not None:
            return found | {"quant_method": found.get("quant_method") or usual}
    return given.values
