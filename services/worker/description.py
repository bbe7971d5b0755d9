"""What a model's small files and headers say. Nothing here touches a device, or reads a weight."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..common.errors import Diagnosis
from ..common.settings import WorkerSettings
from ..common.sources import FolderSource
from ..protocol.common_pb2 import Sampling
from . import capacity
from .checkpoint.headers import read_headers
from .checkpoint.plan import Plan, make_plan
from .checkpoint.reading import Chunks, Part, read_in_order
from .dtypes import BFLOAT16, DTYPES, DType
from .models import describe_model
from .models.architecture import Architecture
from .models.config import Config
from .models.decoder import list_parameters, skip_rules
from .models.generation import read_default_sampling, read_eos_ids
from .parallel.layout import share_of


@dataclass(frozen=True)
class Description:
    source: FolderSource
    config: Config
    model: Architecture
    eos_ids: list[int]
    default_sampling: Sampling

    def read(self, parts: Sequence[Part]) -> Iterator[Chunks]:
        return read_in_order(parts)


def describe(source: FolderSource, settings: WorkerSettings) -> Description:
    if (values := source.read_json("config.json")) is None:
        raise Diagnosis(
            f"{source.name} is not a model",
            where="finding the model",
            because=f"there is no config.json in {source.folder.absolute()}",
            fix="give the folder that holds config.json and the safetensors files",
        )
    model = describe_model(config := Config(values))
    generation = Config(source.read_json("generation_config.json") or {}, "generation_config.json")
    eos_ids, default_sampling = read_eos_ids(model.vocab_size, config, generation), read_default_sampling(generation)
    capacity.check_settings(settings, model.rotary.max_length)
    return Description(source, config, model, eos_ids, default_sampling)


def plan_checkpoint(described: Description, settings: WorkerSettings) -> tuple[Plan, DType]:
    """The plan of the whole model, and the type of its weights in memory. A hub model is downloaded here."""
    model, config = described.model, described.config
    parameters = tuple(list_parameters(model, share_of(model)))
    if settings.load_format == "dummy":
        plan = Plan(parameters, {})
        stored = DTYPES.get(config.get("dtype", str, "") or config.get("torch_dtype", str, ""), BFLOAT16)
    else:
        plan = make_plan(parameters, read_headers(described.source), skip_rules(model))
        stored = plan.stored_dtype
    return plan, DTYPES.get(settings.dtype, stored)
