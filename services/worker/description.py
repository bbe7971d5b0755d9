"""What a model's small files and headers say. Nothing here touches a device, or reads a weight."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..common.errors import Problems
from ..common.loader_options import LoaderOptions
from ..common.settings import WorkerSettings
from ..common.sources import ModelSource
from ..common.sources.overrides import likely_slips
from . import fallback
from .blueprint import Blueprint, Model
from .checkpoint import quantized
from .checkpoint.formats import read_config, read_tensors
from .checkpoint.reading import Chunks, Part, read_in_order
from .dtypes import DTYPES
from .models import FAMILIES
from .models.generation import Generation, read_generation
from .native import NativeModel, describe_native


@dataclass(frozen=True)
class Description:
    source: ModelSource
    model: Model
    generation: Generation
    config_name: str
    settings: WorkerSettings
    notice: str  # What the user should hear once, if anything.
    draft: "Description | None" = None  # The model that guesses for it, known only where rank 0 is.

    @functools.cached_property
    def blueprint(self) -> Blueprint:
        """This reads the headers."""
        settings, stored = self.settings, None
        if settings.load_format != "dummy":
            head_size = self.model.architecture.head_size if isinstance(self.model, NativeModel) else 0
            stored = read_tensors(self.source, settings.load_format, self.config_name, head_size)
        return self.model.plan(stored, DTYPES.get(settings.dtype))

    def read(self, parts: Sequence[Part]) -> Iterator[Chunks]:
        return read_in_order(parts, self.source.pace, self.settings.model_loader_extra_config or LoaderOptions())


def describe(source: ModelSource, settings: WorkerSettings, problems: Problems | None = None) -> Description:
    """Faults that leave the model's shape known go to `problems`, if it is given."""
    found = problems or Problems()
    config_name, config, notice = read_config(source, settings)
    found.attempt(quantized.check_flag, settings.quantization, config.section("quantization_config"))
    model: Model
    if fallback.is_wanted(settings, known=any(name in FAMILIES for name in config.get("architectures", list[str], []))):
        model = borrowed = fallback.describe(source, config_name, config, settings)
        notice = borrowed.notice
    else:
        model = describe_native(config)
    if settings.hf_overrides:
        slips = likely_slips(source.read_json(config_name) or {}, json.loads(settings.hf_overrides))
        notice = " ".join(filter(None, (notice, *slips)))
    generation = found.attempt(read_generation, source, config, model.vocab_size, settings) or Generation()
    if not problems:
        found.raise_any()
    return Description(source, model, generation, config_name, settings, notice)
