"""Decoders that run on transformers' model code, with a back end's linears and paged attention.

Importing this package imports neither torch nor transformers: `describe` does.
"""

import importlib.util
from typing import TYPE_CHECKING

from ....common.errors import Diagnosis, brief, quoted
from ....common.settings.worker import WorkerSettings
from ....common.sources import ModelSource
from ...checkpoint.config import Config
from .refusals import WHERE

if TYPE_CHECKING:
    from .model import TransformersModel


def describe(source: ModelSource, config_name: str, config: Config, settings: WorkerSettings) -> "TransformersModel":
    """Refuse whatever would run wrongly. This touches no device, and reads no weight."""
    names = config.get("architectures", list[str], [])
    name = quoted(names[0]) if names else "this model"

    def refusal(because: str, fix: str) -> Diagnosis:
        return Diagnosis(f"cannot run {name} on transformers' model code", where=WHERE, because=because, fix=fix)

    if missing := [each for each in ("torch", "transformers") if importlib.util.find_spec(each) is None]:
        raise refusal(f"that needs {' and '.join(missing)}, which this worker lacks", "install it with pip")
    if config_name != "config.json":
        raise refusal(f"transformers does not read {config_name}", "leave out --model-impl")
    if config.section("quantization_config"):
        because = "it is quantized, and quantized weights run only on Tokenyard's own model code"
        raise refusal(because, "serve a checkpoint in 16 or 32 bits")

    try:
        from .model import TransformersModel
    except ImportError as error:
        raise refusal(f"it cannot be imported: {brief(error)}", "install a current transformers and torch") from None
    return TransformersModel(source, config, settings)
