"""What a model's small files and headers say. Nothing here touches a device, or reads a weight."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..common.loader_options import LoaderOptions
from ..common.settings import WorkerSettings
from ..common.sources import ModelSource
from ..protocol.common_pb2 import Sampling
from . import capacity
from .checkpoint import quantized
from .checkpoint.formats import read_config, read_tensors
from .checkpoint.headers import StoredTensor
from .checkpoint.plan import Plan, make_plan, random_plan
from .checkpoint.reading import Chunks, Part, read_in_order
from .dtypes import BFLOAT16, DTYPES, DType
from .models import describe_model
from .models.architecture import Architecture
from .models.config import Config
from .models.generation import read_default_sampling, read_eos_ids
from .models.layers import list_parameters, skip_rules
from .parallel.layout import share_of


@dataclass(frozen=True)
class Description:
    source: ModelSource
    config: Config  # In transformers' terms, whichever file it came from.
    model: Architecture
    eos_ids: list[int]
    default_sampling: Sampling
    config_name: str
    settings: WorkerSettings
    notice: str  # What the user should hear once, if anything.

    def read_headers(self) -> dict[str, StoredTensor]:
        return read_tensors(self.source, self.settings.load_format, self.config_name, self.model.head_size)

    def read(self, parts: Sequence[Part]) -> Iterator[Chunks]:
        self.source.fetch()
        return read_in_order(parts, self.source.pace, self.settings.model_loader_extra_config or LoaderOptions())


def describe(source: ModelSource, settings: WorkerSettings) -> Description:
    config_name, config, notice = read_config(source, settings)
    model = describe_model(config)
    if quantization := config.section("quantization_config"):
        quantized.check_method(quantization)
        model = dataclasses.replace(model, group_size=quantized.assume(quantization, 0).group)
    generation = Config(source.read_json("generation_config.json") or {}, "generation_config.json")
    eos_ids, default_sampling = read_eos_ids(model.vocab_size, config, generation), read_default_sampling(generation)
    capacity.check_settings(settings, model.rotary.max_length)
    return Description(source, config, model, eos_ids, default_sampling, config_name, settings, notice)


def plan_checkpoint(described: Description, settings: WorkerSettings) -> tuple[Plan, DType]:
    """The plan of the whole model, and the type of its weights in memory."""
    model, config = described.model, described.config
    parameters = tuple(list_parameters(model, share_of(model)))
    if settings.load_format == "dummy":
        plan = random_plan(parameters, config.section("quantization_config"))
        stored = DTYPES.get(config.get("dtype", str, "") or config.get("torch_dtype", str, ""), BFLOAT16)
    else:
        plan = make_plan(parameters, described.read_headers(), skip_rules(model), config.section("quantization_config"))
        stored = plan.stored_dtype
    return plan, DTYPES.get(settings.dtype, stored)
