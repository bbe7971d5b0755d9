"""What a model's small files and headers say. Nothing here touches a device, or loads a weight."""

import functools
import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...common.errors import Diagnosis, Problems, quoted
from ...common.settings.loader import LoaderOptions
from ...common.settings.speculation import MTP
from ...common.settings.worker import WorkerSettings
from ...common.sources import ModelSource
from ...common.sources.foreign import ADAPTER_CONFIG
from ...common.sources.image_processor import pixel_bounds, read_image_processor
from ...common.sources.overrides import likely_slips
from ..adapters.room import AdapterRoom
from ..backends.dtypes import DTYPES, FLOAT16, FLOAT32
from ..checkpoint import quantized
from ..checkpoint.config import Config
from ..checkpoint.formats import FoundConfig, read_config, read_tensors
from ..checkpoint.generation_config import GenerationConfig, read_generation
from ..checkpoint.headers import StoredTensor
from ..checkpoint.leftovers import refuse_wrapped
from ..checkpoint.quantized.on_load import Conversion
from ..checkpoint.reading import Reader
from ..checkpoint.shards import is_pickle
from ..checkpoint.ties import TieCheck, are_one_tensor
from ..checkpoint.unsupported import UnsupportedVariant
from ..layers.vision import AnyShapeTower
from ..models import transformers
from ..models.builtin import BuiltinPlan, describe_builtin
from ..models.families import FAMILIES, IMAGE_FAMILIES, standard_class_name
from ..models.interface import LoadPlan, Model
from ..models.pooling.config import PoolingConfig, must_pool, read_pooling
from ..models.pooling.model import describe_pooled
from ..models.pooling.sentence_transformers import read_head_tensors


@dataclass
class Description:
    source: ModelSource
    model: Model
    generation: GenerationConfig
    config: FoundConfig
    settings: WorkerSettings
    notice: str  # What the user should hear once, if anything.
    draft: "Description | None" = None  # Its draft model, known only where rank 0 is.
    trusts_samples: bool = True  # Whether tied tensors that are stored apart count as equal if a few of their rows are.
    pooling: PoolingConfig | None = None
    on_gpu: bool = False
    adapter_room: AdapterRoom | None = None
    quantize_to: str | None = None  # The method by which plain weights are converted as they load.

    @functools.cached_property
    def stored(self) -> dict[str, StoredTensor] | None:
        """This reads the headers. Random weights have none."""
        if self.settings.load_format == "dummy":
            return None
        of_head = read_head_tensors(self.source, self.pooling.files.head) if self.pooling else {}
        return read_tensors(self.source, self.settings.load_format, self.config) | of_head

    @functools.cached_property
    def ties(self) -> TieCheck:
        """What `load_plan` has assumed."""
        return TieCheck(self.read)

    @functools.cached_property
    def load_plan(self) -> LoadPlan:
        return self.plan_with(self.stored)

    def plan_with(self, stored: dict[str, StoredTensor] | None) -> LoadPlan:
        """With no tensors, the plan goes by the config alone."""
        can_tie = self.ties.seem_equal if self.trusts_samples else are_one_tensor
        try:
            plan = self.model.plan(stored, DTYPES.get(self.settings.dtype), can_tie)
        except Diagnosis:
            refuse_wrapped(stored or ())
            raise
        # Most encoders are published in float32, and the CUDA kernels take 16 bits. vLLM does the same.
        if self.pooling and self.on_gpu and self.settings.dtype == "auto" and plan.dtype is FLOAT32:
            plan = self.model.plan(stored, FLOAT16, can_tie)
        if isinstance(plan, BuiltinPlan):
            if self.quantize_to:
                on_cpu_kernels = not self.on_gpu and self.settings.backend != "reference"
                plan = plan.quantized(Conversion(self.quantize_to, short_scales=on_cpu_kernels))
            plan.adapter_room = self.adapter_room
        return plan

    @property
    def reads_pickles(self) -> bool:
        return any(is_pickle(tensor.path.name) for tensor in (self.stored or {}).values())

    def checkpoint_notices(self) -> Iterator[str]:
        if self.load_plan.notice:
            yield self.load_plan.notice
        layers = {"sliding_window", *map(str, range(self.model.layers))}
        if unknown := [name for name in self.settings.kv_cache_dtype_skip_layers if name not in layers]:
            yield f"--kv-cache-dtype-skip-layers names {quoted(unknown[0])}, which is no layer of this model."
        if (options := self.settings.speculation) and options.method == MTP and not self.load_plan.has_mtp:
            yield "There is no MTP layer here that Tokenyard can run, so the server runs without speculation."
        if self.stored and self.source.is_known_to_have(ADAPTER_CONFIG):
            yield "The adapter beside the model's weights is not applied to them. --lora-modules can serve it."

    @property
    def read(self) -> Reader:
        return Reader(self.source.pace, self.settings.model_loader_extra_config or LoaderOptions())


def describe(source: ModelSource, settings: WorkerSettings, problems: Problems | None = None) -> Description:
    """Faults that leave the model's shape known go to `problems`, if it is given."""
    found = problems or Problems()
    found_config = read_config(source, settings)
    config_name, config = found_config.filename, _with_standard_class_names(found_config.config)
    method = found.attempt(quantized.check_flag, settings.quantization, config.section("quantization_config"))
    model, pooling, notice = _choose_runner(source, found_config._replace(config=config), settings)
    if method and not model.is_builtin:
        found.add(_only_builtin(method))
    if method and method != (asked := str(settings.quantization)).lower():
        notice = f"{notice} --quantization {asked} runs as {method}, which has a scale for each row.".strip()
    if settings.hf_overrides:
        slips = likely_slips(source.read_json(config_name) or {}, json.loads(settings.hf_overrides))
        notice = " ".join(filter(None, (notice, *slips)))
    generation = found.attempt(read_generation, source, config, model.vocab_size, settings) or GenerationConfig()
    if not problems:
        found.raise_any()
    return Description(source, model, generation, found_config, settings, notice, pooling=pooling, quantize_to=method)


def _only_builtin(method: str) -> Diagnosis:
    return Diagnosis(
        f"cannot use --quantization {method}",
        where="checking the checkpoint",
        because="this model runs on transformers' model code, and quantized weights run only on Tokenyard's own",
        fix="leave it out",
    )


def _with_standard_class_names(config: Config) -> Config:
    """A model that brings its own code may mean something else by a name."""
    names = config.get("architectures", list[str], [])
    standard = [standard_class_name(name) for name in names]
    return (
        config
        if config.values.get("auto_map") or standard == names
        else Config(config.values | {"architectures": standard})
    )


def _image_processor(source: ModelSource, settings: WorkerSettings) -> dict[str, Any]:
    overrides = json.loads(settings.mm_processor_kwargs or "{}")
    try:
        stored = read_image_processor(source)
    except Diagnosis:  # The tokenizer reports it.
        stored = {}
    return {**stored, **pixel_bounds(stored), **overrides, **pixel_bounds(overrides)}


def _choose_runner(
    source: ModelSource, found: FoundConfig, settings: WorkerSettings
) -> tuple[Model, PoolingConfig | None, str]:
    """A decoder whose pooling we lack can still generate."""
    lacking = "--pooler-config changes nothing, since this model generates." * bool(settings.pooler_config)
    try:
        if pooling := read_pooling(source, found.config, settings):
            return describe_pooled(found.config, pooling, settings), pooling, pooling.notice
    except Diagnosis as fault:
        if must_pool(found.config, settings):
            raise
        lacking = f"Only text generation is served: {fault.message.error}, because {fault.message.because}."
    model, notice = _choose_implementation(source, found, settings)
    return model, None, f"{lacking} {notice}".strip()


def _choose_implementation(source: ModelSource, found: FoundConfig, settings: WorkerSettings) -> tuple[Model, str]:
    """Return the model, and what the user should hear of it. By default, built-in code serves whatever it can."""
    config, reason = found.config, ""
    names = config.get("architectures", list[str], [])
    is_known = any(name in FAMILIES for name in names)
    if settings.model_impl != "transformers" and (is_known or settings.model_impl != "auto"):
        try:
            builtin = describe_builtin(config, settings)
            if isinstance(tower := builtin.architecture.tower, AnyShapeTower):
                tower.limit_to(_image_processor(source, settings), settings.max_model_len)
            return builtin, "" if settings.language_model_only else found.notice or builtin.architecture.notice
        except UnsupportedVariant as variant:
            would_lose = any(name in IMAGE_FAMILIES for name in names) or config.section("quantization_config")
            if settings.model_impl != "auto" or would_lose:
                raise
            reason = f"The built-in code {variant.message.error}: {variant.message.because}. "
    model = transformers.describe(source, found.filename, config, settings)
    return model, reason + model.notice
