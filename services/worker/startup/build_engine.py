"""From a model's description to an engine: check everything that can be checked, and only then load.

Every rank of a group runs this, and they agree wherever `gather` is called.
"""

import contextlib
import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from ...common.errors import Diagnosis
from ...common.lifecycle.reporter import Reporter
from ...common.settings.worker import WorkerSettings
from ...common.sources import ModelSource, open_source
from ...common.units import format_bytes
from ...protocol import inference_pb2, worker_pb2
from ..backends import choose_backend
from ..backends.interface import Memory, StepLimits
from ..backends.slot_table import SlotLayout
from ..blueprint import Place, Weights
from ..engine.block_pool import BLOCK_SIZE
from ..engine.engine import Engine
from ..engine.scheduler import Scheduler
from ..engine.step import Runner
from ..native import NativeWeights
from ..parallel.group import Group
from ..speculation.checks import describe_draft, with_draft
from ..speculation.loading import DraftLoader
from ..speculation.lookup import Lookup
from ..speculation.speculator import Drafter, Speculator
from . import fingerprint, memory_plan
from .description import Description, describe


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
    described = describe(source or open_source(name, reporter, settings), settings)
    memory_plan.check_settings(settings, described.model.max_length)
    draft = None if group and group.rank else describe_draft(settings, reporter)
    return assemble(with_draft(described, draft), reporter, group or Group())


def assemble(described: Description, reporter: Reporter, group: Group) -> LoadedModel:
    model, settings, layout, local_rank = described.model, described.settings, group.layout, group.local_rank
    group.enter("opening the device")
    make_backend = choose_backend(settings, reporter, local_rank.gpu, local_rank.replicas * local_rank.ranks)
    described = _confirm_ties(described, group, reporter)
    blueprint = described.blueprint
    backend = make_backend(blueprint.dtype)
    kind = f"{backend.dtype.name} on {'a GPU' if backend.on_gpu else 'the CPU'}"
    _check_alike(group, kind, "choosing a back end", "give --device and --dtype on every machine")
    communicator = group.connect(backend, settings.reproducible)

    group.enter("planning memory")
    sharers = 1 if backend.on_gpu else local_rank.replicas
    memories = [Memory(*each) for each in group.gather([size // sharers for size in backend.memory()])]
    given = Place(layout.tp_size, group.partition, whole_experts=group.whole_experts)
    speculation, rows = settings.speculation, memory_plan.sampled_rows(settings)
    draft = (
        DraftLoader(_confirm_ties(described.draft, Group(), reporter), backend, local_rank) if described.draft else None
    )
    draft_bytes = group.gather(draft.weight_bytes if draft else 0)[0]
    spread = memory_plan.spread(model, blueprint, settings, layout, given, memories, backend.on_gpu, draft_bytes)
    spread.check_weights()
    place, portion = spread.places[group.rank], spread.portions[group.rank]

    def limits(length: int) -> StepLimits:
        return StepLimits(rows, spread.step_tokens, SlotLayout(model.vocab_size, length, settings.max_logprobs))

    # On a GPU everything is tried on random weights, in the memory that the real ones then take.
    dummy, weights, peak = settings.load_format == "dummy", blueprint.allocate(place, backend, communicator), 0
    if dummy or backend.on_gpu:
        weights.randomize()
    if backend.on_gpu:
        group.enter("testing and tuning the kernels")
        length = settings.max_model_len or model.max_length
        with communicator.muted() if communicator else contextlib.nullcontext():
            peak = backend.rehearse(weights.forward(length), limits(length), portion.cache)
        backend.role = backend.role._replace(capturable=all(group.gather(backend.captures)))
    block_bytes = backend.block_bytes(portion.cache)
    if draft:
        peak, block_bytes = peak + draft.rehearse(spread.step_tokens), block_bytes + draft.block_bytes
    peaks = group.gather(peak + portion.image_bytes) if backend.on_gpu else None
    blocks, length, notice = spread.size_cache(group.gather(block_bytes), peaks)
    sizes = f"{blocks} blocks of KV cache, a context of {length} and stages of {[*place.partition]} layers"
    _check_alike(group, sizes, "planning memory", "give every machine the same --kv-cache-memory-bytes")
    if notice:
        reporter.notice(notice)
    group.enter("preparing the step")
    runner = backend.new_runner(weights.forward(length), backend.new_cache(portion.cache, blocks), limits(length))
    drafter: Drafter | None = None
    if speculation and draft:
        drafter = draft.new_drafter(speculation.guesses, blocks, spread.step_tokens, length)
    elif speculation and not speculation.model:
        drafter = Lookup(speculation.lookup_lengths, speculation.guesses)

    if dummy:
        digests = {"dummy": "random"}
        reporter.notice("The weights are random (--load-format dummy), so answers are nonsense.", "warning")
    else:
        digests = _read(described, weights, draft, group, reporter)
    digests, identities, labels = _combine(group.gather([digests, backend.identity, backend.label]))
    encoder = weights.encoder() if isinstance(weights, NativeWeights) else None
    terms = {
        "arithmetic": fingerprint.ARITHMETIC_REVISION,
        "weights": digests,
        "type": blueprint.dtype.name,
        "model": blueprint.identity(place, length),
        # A pipeline changes no bit, unless its stages run on different kernels.
        "kernels": identities[0] if len(set(identities)) == 1 else [identities, place.partition],
        "tower's kernels": encoder and encoder.identity,
        "tensor ranks": layout.tp_size,
        "sums in any order": layout.tp_size > 2 and not settings.reproducible,
    }
    about = inference_pb2.GetModelInfoResponse(
        names=settings.served_model_name or [described.source.name],
        architecture=model.name,
        max_model_len=length,
        vocab_size=model.vocab_size,
        dtype=blueprint.dtype.name,
        backend=" and ".join(dict.fromkeys(labels)),
        fingerprint=fingerprint.digest(terms),
    )
    generation = described.generation
    info = worker_pb2.WorkerInfo(
        model=about,
        block_size=BLOCK_SIZE,
        eos_token_ids=generation.eos_ids,
        default_sampling=generation.default_sampling,
        weights=fingerprint.digest(digests),
        shares_constraints=True,
        max_logprobs=settings.max_logprobs,
        max_new_tokens=generation.max_new_tokens,
    )
    summary = (
        f"{format_bytes(blueprint.portion(Place()).weight_bytes)} of {blueprint.types} weights on {about.backend}; "
        f"{_describe_ranks(group, place.partition)}a context of {length:,} tokens; "
        f"a KV cache for {blocks * BLOCK_SIZE:,}"
    )
    if speculation and drafter:
        summary += f"; up to {speculation.guesses} guesses a step from {draft or 'n-gram lookup'}"
    scheduler = Scheduler(
        blocks,
        settings.max_num_seqs,
        spread.step_tokens,
        settings.enable_prefix_caching,
        layout.stages,
        rows,
        portion.attention_parity,
    )
    engine = Engine(scheduler, group.lead(runner), encoder, Speculator(drafter) if drafter else None)
    return LoadedModel(engine, runner, info, summary)


def _confirm_ties(described: Description, group: Group, reporter: Reporter) -> Description:
    """The plan compared tied tensors by a few rows. If any other row differs, plan again with them apart."""
    described.blueprint  # noqa: B018
    if described.ties.unconfirmed:
        reporter.wait_for_load_permit()
        described.source.fetch()
    progress = functools.partial(group.enter, "comparing the tied weights")
    if all(group.gather(described.ties.confirm(group.rank, group.layout.ranks, progress))):
        return described
    described = replace(described, trusts_samples=False)
    if group.rank == 0:
        reporter.notice(described.blueprint.notice)
    return described


def _check_alike(group: Group, own: str, where: str, fix: str) -> None:
    first, *others = group.gather(own)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            because = f"{group.layout.name(rank)} has {theirs}, and {group.layout.name(0)} has {first}"
            raise Diagnosis("the ranks would not compute alike", where=where, because=because, fix=fix)


def _read(
    described: Description, weights: Weights, draft: DraftLoader | None, group: Group, reporter: Reporter
) -> dict[str, str]:
    reporter.wait_for_load_permit()
    described.source.fetch()
    group.gather(None)  # No rank reads a weight until every rank has passed its checks.

    def progress(done: int, total: int, task: str = "loading weights") -> None:
        group.enter("loading the weights")
        reporter.progress(task, done, total)

    if draft:
        draft.read(functools.partial(progress, task="loading the draft model"))
    return weights.read(described.read, progress)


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
    words = [f"{layout.tp_size} tensor ranks"] * (layout.tp_size > 1)
    words += [f"{layout.stages} stages of {','.join(map(str, partition))} layers"] * (layout.stages > 1)
    machines = f" on {layout.machines} machines" * (layout.machines > 1)
    return f"{' in each of '.join(words)}{machines}, over {group.way}; "
