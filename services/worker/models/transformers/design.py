"""Which class a config.json calls for, and an instance of it that has no weights."""

import copy
import inspect
import json
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode
from transformers.initialization import no_init_weights
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from ....common.errors import Diagnosis, quoted
from ....common.sources import ModelSource
from ....common.sources.remote_code import remote_class
from ...checkpoint.config import Config
from ..families import FAMILIES
from .refusals import Unfit, failing_as

_GENERATORS = {
    *MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.values(),
    *MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values(),
}
_LENGTH_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len", "seq_length")
_UNSTATED_LENGTH = 2048
_MOST_LAYERS = 10_000
_LARGE = 1 << 26  # Elements. No buffer is.
# With these, transformers would fetch kernels from the hub, and run them.
_CHOICES_OF_CODE = ("attn_implementation", "experts_implementation", "fusion_config")


class Design:
    """Its repr holds all that decides the answers, but for the weights and the back end."""

    def __init__(self, model_class: Any, config: Config, max_model_len: int | None) -> None:
        self._class, self._values = model_class, _without_choices_of_code(config.values)
        self.is_remote = not model_class.__module__.startswith("transformers.")
        if self._values.get("is_encoder_decoder"):
            raise Unfit("it is an encoder-decoder, and only decoders are served")
        with failing_as("transformers refuses its config.json", "correct the file, or download it again"):
            kind = model_class.config_class
            values = kind._decode_special_floats(self._values)  # A copy, with transformers' spelling of infinity read.
            self.config = kind.from_dict(values | {"model_type": kind.model_type})
            text = self.config.get_text_config(decoder=True)
            if getattr(text, "num_hidden_layers", 0) > _MOST_LAYERS:
                raise Unfit(f"it has more than {_MOST_LAYERS:,} layers", "correct config.json")
        lengths = (getattr(text, key, None) for key in _LENGTH_KEYS)
        unstated = max(max_model_len or 0, _UNSTATED_LENGTH)
        self.max_length = next((each for each in lengths if isinstance(each, int) and each > 1), unstated)
        self.length = max(2, min(max_model_len or self.max_length, self.max_length))  # The longest that is served.

    def build(self, dtype: torch.dtype) -> Any:
        """Its parameters are on the meta device. Its buffers are real, since many are computed and never stored."""
        with (
            failing_as("it cannot be built from its config.json", "correct the file, or serve another model"),
            register_module_parameter_registration_hook(_to_meta),
            no_init_weights(),
            _LargeOnMeta(),
        ):
            model = self._class._from_config(
                copy.deepcopy(self.config), dtype=dtype, attn_implementation="eager", experts_implementation="eager"
            )
            model.tie_weights()
            _settle_longrope(model, self.length)
        return model.eval()

    def __repr__(self) -> str:
        digest = xxhash.xxh3_64(json.dumps(self._values, sort_keys=True).encode())
        length = self.length if "longrope" in self.config.to_json_string() else 0  # Nothing else depends on it.
        if self.is_remote:
            for path in sorted(Path(inspect.getfile(self._class)).parent.glob("*.py")):
                digest.update(path.read_bytes())
        versions = f"transformers {transformers.__version__}, torch {torch.__version__}"
        return f"{self._class.__name__}({digest.hexdigest()}, {length}, {versions})"


def find_model_class(source: ModelSource, config: Config, trusted: bool) -> Any:
    """By `architectures`, as for our own families. Remote code comes last."""
    names, model_type = config.get("architectures", list[str], []), config.get("model_type", str, "")
    if not names and model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        names = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    known = [name for name in names if name in vars(transformers)["__all__"]]
    for name in known:
        if name in _GENERATORS or name.endswith("ForCausalLM"):
            return getattr(transformers, name)
    if known:
        because, fix = "it is not a model that generates text", "serve a causal language model"
    elif reference := config.section("auto_map").get("AutoModelForCausalLM", str, ""):
        return remote_class(source, reference, trusted)
    elif any(name in FAMILIES for name in names):
        because, fix = (
            f"Tokenyard has it, and transformers {transformers.__version__} does not",
            "leave out --model-impl",
        )
    else:
        because = (
            f"neither Tokenyard nor transformers {transformers.__version__} has it, and `auto_map` names no "
            "AutoModelForCausalLM of its own"
        )
        fix = "check `architectures` in config.json; if the model is new, upgrade transformers"
    error = f"the architecture {quoted(names[0])} is not supported" if names else "config.json names no architecture"
    raise Diagnosis(error, where="reading config.json", because=because, fix=fix)


def _without_choices_of_code(values: Any) -> Any:
    if not isinstance(values, dict):
        return values
    kept = (key for key in values if not key.lstrip("_").startswith(_CHOICES_OF_CODE))
    return {key: _without_choices_of_code(values[key]) for key in kept}


class _LargeOnMeta(TorchFunctionMode):
    """A parameter is made before it is registered, and a stack of experts may be more than the machine would lend."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.empty, torch.zeros, torch.randn):
            on_meta = function(*args, **(kwargs or {}) | {"device": "meta"})
            if on_meta.numel() >= _LARGE:
                return on_meta
        return function(*args, **kwargs or {})


def _to_meta(module: nn.Module, name: str, parameter: Tensor) -> Any:
    return parameter if parameter.is_meta else nn.Parameter(torch.empty_like(parameter, device="meta"), False)


def _settle_longrope(model: nn.Module, length: int) -> None:
    """transformers chooses its factors by a batch's last position. We choose once, by the context's."""
    module: Any
    for module in model.modules():
        if getattr(module, "rope_type", None) == "longrope":
            module(torch.zeros(1), torch.tensor([[length - 1]]))
            module.rope_type = "default"
