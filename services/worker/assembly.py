"""From a model's name to an engine: check everything that can be checked, and only then load.

Every rank of a group runs this, and they agree wherever `gather` is called.
"""

import contextlib
import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from ..common.errors import Diagnosis
from ..common.reporter import Reporter
from ..common.settings import WorkerSettings
from ..common.sources import ModelSource, open_source
from ..common.units import format_bytes
from ..protocol import inference_pb2, worker_pb2
from . import capacity
from .backends import choose_backend
from .backends.interface import Backend, CacheShape, Forward, Memory, StepLimits
from .backends.slot_table import SlotLayout
from .checkpoint.loader import allocate_weights, randomize_weights, read_weights
from .checkpoint.plan import Plan
from .description import Description, describe, plan_checkpoint
from .engine.block_pool import BLOCK_SIZE
from .engine.engine import Engine
from .engine.scheduler import Scheduler
from .engine.step import Runner
from .models.architecture import Architecture
from .models.decoder import Decoder
from .models.layers import list_parameters
from .parallel.group import Group
from .parallel.layout import Share, share_of, split_layers


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    runner: Runner  # This rank's own.
    info: worker_pb2.WorkerInfo
    summary: str


def load_model(
    name: str,
    settings: WorkerSettings,
    reporter: Reporter,
    group: Group | None = None,
    source: ModelSource | None = None,
) -> LoadedModel:
    group = group or Group()
    layout, seat = group.layout, group.seat
    described = describe(source or open_source(name, reporter, settings), settings)
    model, model_limit = described.model, described.model.rotary.max_length
    if model.experts and group.whole_experts and layout.parts > 1:
        model = dataclasses.replace(model, experts=dataclasses.replace(model.experts, whole=True))
    group.enter("opening the device")
    make_backend = choose_backend(settings, reporter, seat.gpu, seat.replicas * seat.ranks)
    whole, dtype = plan_checkpoint(described, settings)
    backend = make_backend(dtype)
    _check_alike(group, backend)
    team = group.connect(backend, settings.reproducible)

    group.enter("planning memory")
    memory, on_gpu = backend.memory(), backend.on_gpu
    if not on_gpu:
        memory = Memory(memory.available // seat.replicas, memory.total // seat.replicas)
    budget = capacity.memory_budget(settings, memory, on_gpu)
    tokens = min(group.gather(capacity.step_tokens(settings, memory, on_gpu)))
    partition = group.partition or _split_by_memory(
        model, whole, group, backend, budget if on_gpu else budget // seat.ranks
    )
    shares = [share_of(model, layout.parts, partition, rank) for rank in range(layout.ranks)]
    share, plan = shares[group.rank], _plan_of(model, shares[group.rank], whole)
    # On the CPU, a machine's ranks draw on one memory.
    sharing = [share] if on_gpu else [shares[rank] for rank in layout.on_machine(layout.machine_of(group.rank))]
    block_bytes = sum(backend.block_bytes(_cache_shape(model, each)) for each in sharing)
    free = capacity.memory_after("the weights", _weight_bytes(model, sharing, whole, backend), budget, memory)

    def build(length: int) -> tuple[Forward, StepLimits]:
        table = backend.new_vector(model.rotary.for_length(length).table(length))
        limits = StepLimits(settings.max_num_seqs, tokens, SlotLayout(model.vocab_size, length))
        return Decoder(model, share, weights, table, backend, team).forward, limits

    # On a GPU everything is tried on random weights, in the memory that the real ones then take.
    dummy, weights = settings.load_format == "dummy", allocate_weights(plan, backend)
    if dummy or on_gpu:
        randomize_weights(plan, weights, backend)
    if on_gpu:
        group.enter("testing and tuning the kernels")
        with team.muted() if team else contextlib.nullcontext():
            peak = backend.rehearse(*build(settings.max_model_len or model_limit), _cache_shape(model, share))
        free = capacity.memory_after("the weights and the largest step", peak, budget, memory)
        backend.role = backend.role._replace(capturable=all(group.gather(backend.captures)) or not team)
    default_bytes = capacity.default_cache(settings, model_limit, block_bytes, free, on_gpu)
    blocks = capacity.count_blocks(settings, block_bytes, default_bytes, free)
    blocks, block_bytes = min(group.gather([blocks, block_bytes]))
    length = capacity.fit_context(settings, model_limit, blocks, block_bytes, reporter)
    group.enter("preparing the step")
    forward, limits = build(length)
    runner = backend.new_runner(forward, backend.new_cache(_cache_shape(model, share), blocks), limits)

    if dummy:
        digests = {"dummy": ""}
        reporter.notice("The weights are random (--load-format dummy), so answers are nonsense.")
    else:
        digests = _read(described, plan, weights, backend, group, reporter)
    digests, identities, labels = _combine(group.gather([digests, backend.identity, backend.label]))
    # A pipeline changes no bit, unless its stages run on different kernels.
    kernels = identities[0] if len(set(identities)) == 1 else (identities, partition)
    sums = (layout.parts, layout.parts <= 2 or settings.reproducible)
    everything = (sorted(digests.items()), model, model.rotary.for_length(length), dtype, kernels, sums)
    about = inference_pb2.GetModelInfoResponse(
        names=settings.served_model_name or [name],
        architecture=model.name,
        max_model_len=length,
        vocab_size=model.vocab_size,
        dtype=dtype.name,
        backend=" and ".join(dict.fromkeys(labels)),
        fingerprint=xxhash.xxh3_64_hexdigest(repr(everything).encode()),
    )
    info = worker_pb2.WorkerInfo(
        model=about, block_size=BLOCK_SIZE, eos_token_ids=described.eos_ids, default_sampling=described.default_sampling
    )
    summary = (
        f"{format_bytes(whole.bytes_in_memory(dtype))} of {whole.describe_types(dtype)} weights on {about.backend}; "
        f"{_describe_ranks(group, partition)}a context of {length:,} tokens; a KV cache for {blocks * BLOCK_SIZE:,}"
    )
    scheduler = Scheduler(blocks, limits.sequences, limits.tokens, settings.enable_prefix_caching, layout.stages)
    return LoadedModel(Engine(scheduler, group.lead(runner)), runner, info, summary)


def _plan_of(model: Architecture, share: Share, whole: Plan) -> Plan:
    return dataclasses.replace(whole, parameters=tuple(list_parameters(model, share)))


def _cache_shape(model: Architecture, share: Share) -> CacheShape:
    return CacheShape(len(share.layers), len(share.kv_heads), model.head_size)


def _weight_bytes(model: Architecture, shares: Sequence[Share], whole: Plan, backend: Backend) -> int:
    return sum(_plan_of(model, share, whole).bytes_in_memory(backend.dtype) for share in shares)


def _split_by_memory(model: Architecture, whole: Plan, group: Group, backend: Backend, budget: int) -> list[int]:
    layout = group.layout
    share = share_of(model, layout.parts, split_layers(model.layers, [1] * layout.stages), group.rank)
    rooms = group.gather(budget - _weight_bytes(model, [dataclasses.replace(share, layers=range(0))], whole, backend))
    return split_layers(model.layers, [min(rooms[rank] for rank in layout.in_stage(s)) for s in range(layout.stages)])


def _check_alike(group: Group, backend: Backend) -> None:
    kinds = group.gather(f"{backend.dtype.name} on {'a GPU' if backend.on_gpu else 'the CPU'}")
    for rank, kind in enumerate(kinds):
        if kind != kinds[0]:
            raise Diagnosis(
                "the ranks would not compute alike",
                where="choosing a back end",
                because=f"{group.layout.name(rank)} has {kind}, and {group.layout.name(0)} has {kinds[0]}",
                fix="give --device and --dtype on every machine",
            )


def _read(
    described: Description, plan: Plan, weights: Mapping[str, Any], backend: Backend, group: Group, reporter: Reporter
) -> dict[str, str]:
    group.gather(None)  # No rank reads a weight until every rank has passed its checks.

    def progress(done: int, total: int) -> None:
        group.enter("loading the weights")
        reporter.progress("loading weights", done, total)

    return read_weights(plan, weights, backend, described.read, progress)


def _combine(gathered: list[Any]) -> tuple[dict[str, str], list[str], list[str]]:
    digests: dict[str, str] = {}
    for own, _, _ in gathered:
        for part, digest in own.items():
            if digests.setdefault(part, digest) != digest:
                raise Diagnosis(
                    "the machines have different checkpoints",
                    where="loading the weights",
                    because=f"two ranks read {part.split()[0]}, and got different values",
                    fix="give every machine the same files",
                )
    return digests, [each[1] for each in gathered], [each[2] for each in gathered]


def _describe_ranks(group: Group, partition: Sequence[int]) -> str:
    layout = group.layout
    if layout.ranks == 1:
        return ""
    words = [f"{layout.parts} tensor ranks"] * (layout.parts > 1)
    words += [f"{layout.stages} stages of {','.join(map(str, partition))} layers"] * (layout.stages > 1)
    machines = f" on {layout.machines} machines" * (layout.machines > 1)
    return f"{' in each of '.join(words)}{machines}, over {group.way}; "
