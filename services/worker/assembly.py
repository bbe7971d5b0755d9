"""From a model's name to an engine: check everything that can be checked, and only then load."""

import functools
from dataclasses import dataclass

import xxhash

from ..common.errors import Diagnosis
from ..common.reporter import Reporter
from ..common.settings import WorkerSettings
from ..common.sources import FolderSource, open_source
from ..common.units import format_bytes
from ..protocol import inference_pb2, worker_pb2
from . import capacity
from .backends import choose_backend
from .backends.interface import CacheShape, Forward, StepLimits
from .backends.slot_table import SlotLayout
from .checkpoint.headers import read_headers
from .checkpoint.loader import allocate_weights, randomize_weights, read_weights
from .checkpoint.plan import Plan, make_plan
from .dtypes import BFLOAT16, DTYPES, DType
from .engine.block_pool import BLOCK_SIZE
from .engine.engine import Engine
from .engine.scheduler import Scheduler
from .models import describe_model
from .models.config import Config
from .models.decoder import Decoder, list_parameters, skip_rules
from .models.generation import read_default_sampling, read_eos_ids


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    info: worker_pb2.WorkerInfo
    summary: str


def load_model(name: str, settings: WorkerSettings, reporter: Reporter) -> LoadedModel:
    source = open_source(name, reporter)
    config = _read_config(source)
    model = describe_model(config)
    generation = Config(source.read_json("generation_config.json") or {}, "generation_config.json")
    eos_ids, default_sampling = read_eos_ids(model.vocab_size, config, generation), read_default_sampling(generation)
    model_limit = model.rotary.max_length
    capacity.check_settings(settings, model_limit)
    make_backend = choose_backend(settings, reporter)

    dummy = settings.load_format == "dummy"
    parameters = tuple(list_parameters(model))
    plan = Plan(parameters, {}) if dummy else make_plan(parameters, read_headers(source), skip_rules(model))
    backend = make_backend(DTYPES.get(settings.dtype) or (_declared_dtype(config) if dummy else plan.stored_dtype))
    cache_shape = CacheShape(model.layers, model.kv_heads, model.head_size)
    weight_bytes, block_bytes = plan.bytes_in_memory(backend.dtype), backend.block_bytes(cache_shape)
    memory, on_gpu = backend.memory(), backend.on_gpu
    budget = capacity.memory_budget(settings, memory, on_gpu)
    free = capacity.memory_after("the weights", weight_bytes, budget, memory)

    def build(length: int) -> tuple[Forward, StepLimits]:
        table = backend.new_vector(model.rotary.for_length(length).table(length))
        tokens, layout = capacity.step_tokens(settings, memory, on_gpu), SlotLayout(model.vocab_size, length)
        return Decoder(model, weights, table, backend).forward, StepLimits(settings.max_num_seqs, tokens, layout)

    # On a GPU everything is tried on random weights, in the memory that the real ones then take.
    weights = allocate_weights(plan, backend)
    if dummy or on_gpu:
        randomize_weights(plan, weights, backend)
    if on_gpu:
        peak = backend.rehearse(*build(settings.max_model_len or model_limit), cache_shape)
        free = capacity.memory_after("the weights and the largest step", peak, budget, memory)
    default_bytes = capacity.default_cache(settings, model_limit, block_bytes, free, on_gpu)
    room = capacity.size_cache(settings, model_limit, block_bytes, default_bytes, free, reporter)
    forward, limits = build(room.max_model_len)
    runner = backend.new_runner(forward, backend.new_cache(cache_shape, room.blocks), limits)

    if dummy:
        digest = "dummy"
        reporter.notice("The weights are random (--load-format dummy), so answers are nonsense.")
    else:
        digest = read_weights(plan, weights, backend, functools.partial(reporter.progress, "loading weights"))
    rotary = model.rotary.for_length(room.max_model_len)
    scheduler = Scheduler(room.blocks, limits.sequences, limits.tokens, settings.enable_prefix_caching)

    described = inference_pb2.GetModelInfoResponse(
        names=settings.served_model_name or [name],
        architecture=model.name,
        max_model_len=room.max_model_len,
        vocab_size=model.vocab_size,
        dtype=backend.dtype.name,
        backend=backend.label,
        fingerprint=xxhash.xxh3_64_hexdigest(repr((digest, model, rotary, backend.dtype, backend.identity)).encode()),
    )
    info = worker_pb2.WorkerInfo(
        model=described, block_size=BLOCK_SIZE, eos_token_ids=eos_ids, default_sampling=default_sampling
    )
    summary = (
        f"{format_bytes(weight_bytes)} of {backend.dtype.name} weights on {backend.label}; "
        f"a context of {room.max_model_len:,} tokens; a KV cache for {room.blocks * BLOCK_SIZE:,}"
    )
    return LoadedModel(Engine(scheduler, runner), info, summary)


def _declared_dtype(config: Config) -> DType:
    return DTYPES.get(config.get("dtype", str, "") or config.get("torch_dtype", str, ""), BFLOAT16)


def _read_config(source: FolderSource) -> Config:
    if (values := source.read_json("config.json")) is None:
        raise Diagnosis(
            f"{source.name} is not a model",
            where="finding the model",
            because=f"there is no config.json in {source.folder.absolute()}",
            fix="give the folder that holds config.json and the safetensors files",
        )
    return Config(values)
