"""Which of a model's files are read. A folder often holds both transformers' format and Mistral's."""

from typing import Any, NamedTuple

from ...common.errors import Diagnosis
from ...common.settings import WorkerSettings
from ...common.sources import ModelSource
from ..models.config import Config
from .headers import StoredTensor, checkpoint_fault, read_headers
from .mistral_format import PARAMS, translate_params, translate_tensors

_CONFIG = "config.json"
_WEIGHTS = {_CONFIG: "model.safetensors", PARAMS: "consolidated.safetensors"}
_QUANTIZERS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}


class FoundConfig(NamedTuple):
    filename: str
    config: Config  # In transformers' terms.
    notice: str = ""


def read_config(source: ModelSource, settings: WorkerSettings) -> FoundConfig:
    either = [PARAMS, _CONFIG] if settings.load_format == "mistral" else [_CONFIG, PARAMS]
    filenames = {"hf": [_CONFIG], "mistral": [PARAMS]}.get(settings.config_format, either)
    for filename in filenames:
        if (values := source.read_config(filename, settings.hf_overrides)) is None:
            continue
        if filename == _CONFIG:
            return FoundConfig(filename, Config(values | _quantizers_config(source, values)))
        notice = "Only text is served: the model's vision encoder is not loaded."
        config = translate_params(values)
        is_left_out = values.get("vision_encoder") and not config.section("vision_config")
        return FoundConfig(filename, config, notice if is_left_out else "")
    fix = f"give the folder that holds {filenames[0]} and the safetensors files"
    raise Diagnosis(
        f"{source.name} is not a model",
        where="finding the model",
        because=f"there is no {' or '.join(filenames)} in {source.place}",
        fix=fix + ", or leave out --config-format" * (len(filenames) == 1),
    )


def read_tensors(source: ModelSource, load_format: str, config_name: str, head_size: int) -> dict[str, StoredTensor]:
    """By transformers' names. Unless `load_format` says which, the weights that go with the config come first."""
    either = sorted(_WEIGHTS.values(), key=lambda filename: filename != _WEIGHTS[config_name])
    filenames = {"safetensors": [_WEIGHTS[_CONFIG]], "mistral": [_WEIGHTS[PARAMS]]}.get(load_format, either)
    for filename in filenames:
        if (tensors := read_headers(source, filename)) is not None:
            return translate_tensors(tensors, head_size) if filename == _WEIGHTS[PARAMS] else tensors
    fix = "download them, or convert the checkpoint to safetensors; .bin, .pth and .gguf files are not read"
    raise checkpoint_fault(
        f"found no weights for {source.name}",
        f"there is no {' or '.join(filenames)} in {source.place}, and no index of shards",
        "leave out --load-format, or " * (len(filenames) == 1) + fix,
    )


def _quantizers_config(source: ModelSource, values: dict[str, Any]) -> dict[str, Any]:
    """Older GPTQ and AWQ checkpoints keep their `quantization_config` in a file of its own."""
    if not values.get("quantization_config"):
        for filename, method in _QUANTIZERS_FILES.items():
            if (found := source.read_json(filename)) is not None:
                return {"quantization_config": found | {"quant_method": found.get("quant_method") or method}}
    return {}
