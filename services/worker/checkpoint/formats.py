"""Which of a model's files are read. A folder often holds both transformers' format and Mistral's."""

from typing import NamedTuple

from ...common.errors import Diagnosis, DiagnosisKind, quoted
from ...common.settings.worker import WorkerSettings
from ...common.sources import ModelSource
from ...common.sources.foreign import refuse_foreign
from .config import Config
from .headers import StoredTensor, checkpoint_fault, likewise
from .mistral_format import PARAMS, translate_params, translate_tensors
from .quantized.config_files import find_quantization
from .shards import INDEX_SUFFIX, is_inside, read_checkpoint, read_shards

_CONFIG = "config.json"
_SAFETENSORS, _MISTRALS, _PICKLE = "model.safetensors", "consolidated.safetensors", "pytorch_model.bin"
_WEIGHTS_BY_FORMAT = {
    "safetensors": [_SAFETENSORS],
    "mistral": [_MISTRALS],
    "pt": [_PICKLE],
    "hf": [_SAFETENSORS, _PICKLE],
}
_WEIGHTS_BY_CONFIG = {_CONFIG: [_SAFETENSORS, _MISTRALS, _PICKLE], PARAMS: [_MISTRALS, _SAFETENSORS, _PICKLE]}
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".distcp", ".h5", ".msgpack", ".onnx")
_TRAINING_STATE = ("optimizer", "scheduler", "scaler", "rng_state", "training_args")  # How those files' names start.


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
            quantization = find_quantization(source, config := Config(values))
            return FoundConfig(
                filename, config.with_values(quantization_config=quantization) if quantization else config
            )
        notice = "Only text is served: the model's vision encoder is not loaded."
        config = translate_params(values)
        is_left_out = values.get("vision_encoder") and not config.section("vision_config")
        return FoundConfig(filename, config, notice if is_left_out else "")
    if not any(map(source.open, {_CONFIG, PARAMS}.difference(filenames))):
        refuse_foreign(source.name, source.list_files())
    fix = f"give the folder that holds {filenames[0]} and the weights"
    raise Diagnosis(
        f"{source.name} is not a model",
        where="finding the model",
        kind=DiagnosisKind.NO_MODEL,
        because=f"there is no {' or '.join(filenames)} in {source.place}",
        fix=fix + ", or leave out --config-format" * (len(filenames) == 1),
    )


def read_tensors(source: ModelSource, load_format: str, found: FoundConfig) -> dict[str, StoredTensor]:
    """By transformers' names. Unless `load_format` says which, the safetensors that go with the config come first."""
    if load_format == "pt" and (shards := [each for each in _weights_files(source) if each.endswith(".pt")]):
        return read_shards(source, shards, {}, f"{source.place} lists it")  # vLLM's: every .pt file, with no index.
    filenames = _WEIGHTS_BY_FORMAT.get(load_format, _WEIGHTS_BY_CONFIG[found.filename])
    if _SAFETENSORS in filenames:
        filenames = [*_named_by_config(found.config), *filenames]
    for filename in filenames:
        if (tensors := read_checkpoint(source, filename)) is not None:
            return translate_tensors(tensors, found.config) if filename == _MISTRALS else tensors
    raise _no_weights(source, filenames, is_chosen=load_format in _WEIGHTS_BY_FORMAT)


def _named_by_config(config: Config) -> list[str]:
    name = config.values.get("transformers_weights")
    if (
        isinstance(name, str)
        and is_inside(name)
        and (single := name.removesuffix(INDEX_SUFFIX)).endswith(".safetensors")
    ):
        return [single]
    return []


def _weights_files(source: ModelSource) -> list[str]:
    """Those that look like weights, in any format."""
    names = (name for name in source.list_files() if name.endswith(_WEIGHTS_SUFFIXES) and "/" not in name)
    return sorted(name for name in names if not name.startswith((*_TRAINING_STATE, "adapter_model", ".")))


def _no_weights(source: ModelSource, filenames: list[str], is_chosen: bool) -> Diagnosis:
    because = f"there is no {' or '.join(filenames)} in {source.place}, and no index of shards"
    fix = "download them"
    if others := _weights_files(source):
        because += f"; it has {quoted(others[0])}{likewise(others[1:])}"
        fix = "save the model with save_pretrained, or give its weights one of those names"
        fix += ", or add --load-format pt" * any(name.endswith(".pt") for name in others)
    else:
        refuse_foreign(source.name, source.list_files())
    return checkpoint_fault(
        f"found no weights for {source.name}", because, "leave out --load-format, or " * is_chosen + fix
    )
