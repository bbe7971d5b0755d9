"""What a model's small files and headers say. Nothing here touches a device, or loads a weight."""

import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...common.errors import Diagnosis, Problems
from ...common.settings.loader import LoaderOptions
from ...common.settings.worker import WorkerSettings
from ...common.sources import ModelSource
from ...common.sources.foreign import ADAPTER_CONFIG, MERGE_THE_ADAPTER
from ...common.sources.overrides import likely_slips
from ..backends.dtypes import DTYPES
from ..blueprint import Blueprint, Model
from ..checkpoint import quantized
from ..checkpoint.formats import FoundConfig, read_config, read_tensors
from ..checkpoint.headers import StoredTensor
from ..checkpoint.leftovers import refuse_wrapped
from ..checkpoint.reading import Chunks, Part, read_in_order
from ..checkpoint.shards import is_pickle
from ..checkpoint.ties import TieCheck, are_one_tensor
from ..models import FAMILIES
from ..models import transformers as fallback
from ..models.generation import GenerationConfig, read_generation
from ..native import NativeModel, describe_native


@dataclass
class Description:
    source: ModelSource
    model: Model
    generation: GenerationConfig
    config: FoundConfig
    settings: WorkerSettings
    notice: str  # What the user should hear once, if anything.
    draft: "Description | None" = None  # The model that guesses for it, known only where rank 0 is.
    trusts_samples: bool = True  # Whether tied tensors that are stored apart count as equal if a few of their rows are.

    @functools.cached_property
    def stored(self) -> dict[str, StoredTensor] | None:
        """This reads the headers. Random weights have none."""
        if self.settings.load_format == "dummy":
            return None
        head_size = self.model.architecture.head_size if isinstance(self.model, NativeModel) else 0
        return read_tensors(self.source, self.settings.load_format, self.config, head_size)

    @functools.cached_property
    def ties(self) -> TieCheck:
        """What `blueprint` has assumed."""
        return TieCheck(self.read)

    @functools.cached_property
    def blueprint(self) -> Blueprint:
        stored, can_tie = self.stored, self.ties.seem_equal if self.trusts_samples else are_one_tensor
        try:
            return self.model.plan(stored, DTYPES.get(self.settings.dtype), can_tie)
        except Diagnosis:
            refuse_wrapped(stored or ())
            raise

    @property
    def reads_pickles(self) -> bool:
        return any(is_pickle(tensor.path.name) for tensor in (self.stored or {}).values())

    def checkpoint_notices(self) -> Iterator[str]:
        if self.blueprint.notice:
            yield self.blueprint.notice
        if self.stored and self.source.is_known_to_have(ADAPTER_CONFIG):
            yield f"The adapter beside the model's weights is not applied. If they lack it, {MERGE_THE_ADAPTER}."

    def read(self, parts: Sequence[Part]) -> Iterator[Chunks]:
        return read_in_order(parts, self.source.pace, self.settings.model_loader_extra_config or LoaderOptions())


def describe(source: ModelSource, settings: WorkerSettings, problems: Problems | None = None) -> Description:
    """Faults that leave the model's shape known go to `problems`, if it is given."""
    found = problems or Problems()
    config_name, config, notice = found_config = read_config(source, settings)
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
    generation = found.attempt(read_generation, source, config, model.vocab_size, settings) or GenerationConfig()
    if not problems:
        found.raise_any()
    return Description(source, model, generation, found_config, settings, notice)
