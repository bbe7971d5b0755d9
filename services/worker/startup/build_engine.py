"""From a model's description to an engine: check everything that can be checked, and only then load.

Every rank of a group runs this, and they agree wherever `gather` is called.
"""

import contextlib
import functools
from dataclasses import dataclass, replace

from ...common import host
from ...common.errors import Diagnosis
from ...common.lifecycle.reporter import Reporter
from ...common.settings.speculation import NGRAM
from ...common.settings.worker import WorkerSettings
from ...common.sources import open_source
from ...protocol import transfer_pb2, worker_pb2
from ..adapters.registry import AdapterRegistry
from ..adapters.stacks import RunnerWithAdapters
from ..backends import choose_backend
from ..backends.block_copies import BYTES_PER_STEP, RunnerWithCopies
from ..backends.interface import Memory, StepLimits
from ..backends.slot_table import SlotLayout
from ..backends.step_arrays import no_results
from ..cache.manager import CacheManager
from ..engine.engine import Engine
from ..engine.scheduler import Scheduler
from ..engine.step import Runner
from ..models.image_encoder import ImageEncoder
from ..models.interface import RankAssignment, Weights
from ..models.pooling.config import PoolingConfig
from ..parallel.group import Group
from ..speculation.lookup import Lookup
from ..speculation.mtp import MtpDrafter
from ..speculation.speculator import Drafter, Speculator
from .adapter_loader import new_registry, plan_adapters
from .description import Description, describe
from .draft_checks import describe_draft, with_draft
from .draft_loader import DraftLoader
from .host_tier_plan import PROCESS_BYTES_BESIDE_A_GPU, size_host_tier
from .memory_plan import CacheSize, MemoryPlan, check_settings, plan_memory, sampled_rows
from .mtp_loader import draft_limits, in_one_pass, runner_bytes, with_mtp
from .worker_info import describe_blocks, describe_worker, summarize


@dataclass(frozen=True)
class LoadedModel:
    engine: Engine
    runner: Runner  # This rank's own.
    info: worker_pb2.WorkerInfo
    summary: str
    copier: RunnerWithCopies  # The same, for steps that may carry copies.
    block_bytes: list[int]  # For each rank.
    ports: list[transfer_pb2.RankPort]  # Where the ranks after the first lend and fetch blocks.
    pooling: PoolingConfig | None = None
    adapters: AdapterRegistry | None = None  # Only on rank 0.
    stream_delay: float = 0


def load_model(name: str, settings: WorkerSettings, reporter: Reporter, group: Group | None = None) -> LoadedModel:
    """An engine in this process, without the checks of the host that `preflight` makes."""
    described = describe(open_source(name, reporter, settings), settings)
    check_settings(settings, described.model.max_length)
    plan_adapters(described, reporter)
    draft = None if group and group.rank else describe_draft(settings, reporter)
    return build_engine(with_draft(described, draft), reporter, group or Group())


def build_engine(described: Description, reporter: Reporter, group: Group) -> LoadedModel:
    builder = _Builder(described, reporter, group)
    weights, peak_bytes = builder.allocate_weights()
    cache = builder.size_cache(peak_bytes)
    builder.size_host_tier(cache)
    runner, copier = builder.new_runners(weights, cache)
    drafter = builder.new_drafter(cache)
    adapters = builder.read_adapters()
    digests = builder.read_weights(weights)
    encoder = weights.image_encoder()
    info = builder.worker_info(digests, encoder, cache.length)
    ports = builder.offer_blocks(info)
    leader = group.lead(copier)
    drafter = drafter or builder.new_mtp_drafter(leader, cache)
    engine = Engine(builder.new_scheduler(cache), leader, encoder, Speculator(drafter) if drafter else None)
    summary = builder.summary(info.model.backend, cache)
    pooling, delay = described.pooling, described.settings.stream_delay_on(described.on_gpu)
    return LoadedModel(engine, runner, info, summary, copier, builder.block_bytes, ports, pooling, adapters, delay)


class _Builder:
    """One rank's steps from an open device to an engine. Making it opens the device, and plans the memory."""

    def __init__(self, described: Description, reporter: Reporter, group: Group) -> None:
        self._reporter, self._group, self._settings, local = reporter, group, described.settings, group.local_rank
        group.enter("opening the device")
        make_backend = choose_backend(self._settings, reporter, local.gpu, local.replicas * local.ranks)
        self._described = described = _confirm_ties(described, group, reporter)
        self._backend = backend = make_backend(described.load_plan.dtype)
        kind = f"{backend.dtype.name} on {'a GPU' if backend.on_gpu else 'the CPU'}"
        _check_alike(group, kind, "choosing a back end", "give --device and --dtype on every machine")
        if room := described.adapter_room:
            _check_alike(
                group, f"{room} in {len(room.changed)} modules", "planning memory", "give each the same adapters"
            )
        self._communicator = group.connect(backend, self._settings.reproducible, reporter)

        group.enter("planning memory")
        draft = described.draft and _confirm_ties(described.draft, Group(), reporter)
        self._draft = DraftLoader(draft, backend, local) if draft else None
        self._memory = self._plan_memory()
        self._assignment, self._footprint = self._memory.assignments[group.rank], self._memory.footprints[group.rank]
        self.block_bytes: list[int] = group.gather(backend.block_bytes(self._footprint.caches))
        self._host_blocks = 0

    def allocate_weights(self) -> tuple[Weights, int]:
        """On a GPU, also run the largest step on random weights, and return the most memory that it took."""
        backend, settings = self._backend, self._settings
        weights = self._described.load_plan.allocate(self._assignment, backend, self._communicator)
        if settings.load_format == "dummy" or backend.on_gpu:
            weights.randomize()
        if not backend.on_gpu:
            return weights, 0
        self._group.enter("testing and tuning the kernels")
        length = settings.max_model_len or self._described.model.max_length
        with self._communicator.muted() if self._communicator else contextlib.nullcontext():
            forward, limits = in_one_pass(weights.forward(length), weights.draft_forward(length)), self._limits(length)
            peak_bytes = backend.warm_up(forward, limits, self._footprint.caches)
        if weights.draft_forward(length):
            peak_bytes += runner_bytes(draft_limits(limits, settings.max_num_seqs))
        backend.role = backend.role._replace(capturable=all(self._group.gather(backend.captures)))
        return weights, peak_bytes

    def size_cache(self, peak_bytes: int) -> CacheSize:
        group, block_bytes = self._group, self.block_bytes[self._group.rank]
        if self._draft:
            peak_bytes += self._draft.warm_up(self._memory.step_tokens)
            block_bytes += self._draft.block_bytes
        peaks = group.gather(peak_bytes + self._footprint.image_bytes) if self._backend.on_gpu else None
        cache, stages = self._memory.size_cache(group.gather(block_bytes), peaks), [*self._assignment.partition]
        sizes = f"{cache.blocks} blocks of KV cache, a context of {cache.length} and stages of {stages} layers"
        _check_alike(group, sizes, "planning memory", "give every machine the same --kv-cache-memory-bytes")
        if cache.notice:
            self._reporter.notice(cache.notice)
        return cache

    def size_host_tier(self, cache: CacheSize) -> None:
        """On the CPU, the weights and the KV cache have not been touched yet, so their memory still counts as free."""
        if not (self._settings.kv_offloading_size or self._settings.swap_space):
            return
        group, layout, on_gpu = self._group, self._group.layout, self._backend.on_gpu
        planned = self._footprint.weight_bytes + cache.blocks * self.block_bytes[group.rank]
        own = host.available_memory() // group.local_rank.replicas, PROCESS_BYTES_BESIDE_A_GPU if on_gpu else planned
        available, taken = zip(*group.gather(own), strict=True)
        machines = map(layout.on_machine, range(layout.machines))
        spare = [available[ranks[0]] - sum(taken[rank] for rank in ranks) for ranks in machines]
        self._host_blocks, notice = size_host_tier(
            self._settings, layout, self.block_bytes, spare, self._memory.has_cache
        )
        if notice and not group.rank:
            self._reporter.notice(notice)

    def new_runners(self, weights: Weights, cache: CacheSize) -> tuple[Runner, RunnerWithCopies]:
        self._group.enter("preparing the step")
        forward, caches = weights.forward(cache.length), self._backend.new_cache(self._footprint.caches, cache.blocks)
        runner = self._backend.new_runner(forward, caches, limits := self._limits(cache.length))
        empty = no_results(limits.layout.result_width)
        if weights.adapters:
            runner = RunnerWithAdapters(runner, weights.adapters, empty)
        if self._described.load_plan.has_mtp:
            limits = draft_limits(limits, cache.sequences)
            runner = with_mtp(runner, weights.draft_forward(cache.length), caches, limits, self._backend, self._group)
        return runner, RunnerWithCopies(runner, self._backend.new_mover(self._footprint.caches, caches), empty)

    def new_drafter(self, cache: CacheSize) -> Drafter | None:
        if not (options := self._settings.speculation):
            return None
        if self._draft:
            return self._draft.new_drafter(options.draft_tokens, cache.blocks, self._memory.step_tokens, cache.length)
        return Lookup(options.lookup_lengths, options.draft_tokens) if options.method == NGRAM else None

    def new_mtp_drafter(self, leader: Runner, cache: CacheSize) -> Drafter | None:
        if not (self._described.load_plan.has_mtp and (options := self._settings.speculation)):
            return None
        return MtpDrafter(leader, options.draft_tokens, cache.sequences, cache.length, self._described.model.vocab_size)

    def read_adapters(self) -> AdapterRegistry | None:
        """Before the model's own weights, so that a fault in one is found soon. Some read a part of those."""
        if self._group.rank or not self._described.adapter_room:
            return None
        if self._settings.load_format != "dummy":
            self._reporter.wait_for_load_permit()
            self._described.source.fetch()
        return new_registry(self._described, self._reporter, lambda: self._group.enter("loading the adapters"))

    def read_weights(self, weights: Weights) -> dict[str, str]:
        """Return a digest of each tensor that any rank read."""
        group, reporter = self._group, self._reporter
        if self._settings.load_format == "dummy":
            reporter.notice("The weights are random (--load-format dummy), so answers are nonsense.", "warning")
            return {"dummy": "random"}
        reporter.wait_for_load_permit()
        self._described.source.fetch()
        group.gather(None)  # No rank reads a weight until every rank has passed its checks.

        def progress(done: int, total: int, task: str = "loading weights") -> None:
            group.enter("loading the weights")
            reporter.progress(task, done, total)

        if self._draft:
            self._draft.read(functools.partial(progress, task="loading the draft model"))
        return _merge_digests(group.gather(weights.read(self._described.read, progress)))

    def worker_info(self, digests: dict[str, str], encoder: ImageEncoder | None, length: int) -> worker_pb2.WorkerInfo:
        return describe_worker(self._described, self._group, self._backend, self._memory, digests, encoder, length)

    def offer_blocks(self, info: worker_pb2.WorkerInfo) -> list[transfer_pb2.RankPort]:
        """Say in `info` that this worker can exchange blocks with others, if it can. Return the other ranks' ports."""
        places = self._group.gather([self._group.transfer_host, self._group.transfer_port])[1:]
        ports = [transfer_pb2.RankPort(host=at, port=port) for at, port in places]
        if self._caches_prefixes and all(each.port for each in ports):
            describe_blocks(info, self._memory, self.block_bytes)
        return ports

    def new_scheduler(self, cache: CacheSize) -> Scheduler:
        whole_prompts, room = self._footprint.whole_prompts, self._described.adapter_room
        tier = self._host_blocks, max(BYTES_PER_STEP // max(self.block_bytes), 1)
        return Scheduler(
            CacheManager(cache.blocks, self._memory.cache_groups, self._caches_prefixes, *tier),
            max_sequences=cache.sequences,
            max_step_tokens=self._memory.step_tokens,
            stages=self._group.layout.stages,
            rows=sampled_rows(self._settings),
            attention_crossover=self._footprint.attention_crossover,
            whole_image_tokens=self._footprint.whole_image_tokens,
            whole_prompts=whole_prompts,
            adapter_slots=room.slots if room else 0,
        )

    def summary(self, backends: str, cache: CacheSize) -> str:
        host_bytes, draft = self._host_blocks * sum(self.block_bytes), str(self._draft or "")
        return summarize(self._described, self._group, self._memory, cache, backends, host_bytes, draft)

    @property
    def _caches_prefixes(self) -> bool:
        return self._settings.enable_prefix_caching and not self._footprint.whole_prompts

    def _plan_memory(self) -> MemoryPlan:
        group, backend, described = self._group, self._backend, self._described
        sharers = 1 if backend.on_gpu else group.local_rank.replicas
        memories = [Memory(*each) for each in group.gather([size // sharers for size in backend.memory()])]
        given = RankAssignment(group.layout.tp_size, group.partition, expert_parallel=group.expert_parallel)
        draft_bytes = group.gather(self._draft.weight_bytes if self._draft else 0)[0]
        plan = plan_memory(
            described.model,
            described.load_plan,
            self._settings,
            group.layout,
            given,
            memories,
            backend.on_gpu,
            draft_bytes,
        )
        plan.check_weights()
        return plan

    def _limits(self, length: int) -> StepLimits:
        settings, groups = self._settings, self._memory.cache_groups
        sizes = settings.max_logprobs, len(groups), groups.state_blocks, self._footprint.pooled_width
        layout = SlotLayout(self._described.model.vocab_size, length, *sizes)
        return StepLimits(sampled_rows(settings), self._memory.step_rows, layout, bool(self._described.adapter_room))


def _confirm_ties(described: Description, group: Group, reporter: Reporter) -> Description:
    """The plan compared tied tensors by a few rows. If any other row differs, plan again with them apart."""
    described.load_plan  # noqa: B018
    if described.ties.unconfirmed:
        reporter.wait_for_load_permit()
        described.source.fetch()
    progress = functools.partial(group.enter, "comparing the tied weights")
    if all(group.gather(described.ties.confirm(group.rank, group.layout.ranks, progress))):
        return described
    described = replace(described, trusts_samples=False)
    if group.rank == 0:
        reporter.notice(described.load_plan.notice)
    return described


def _check_alike(group: Group, own: str, where: str, fix: str) -> None:
    first, *others = group.gather(own)
    for rank, theirs in enumerate(others, 1):
        if theirs != first:
            because = f"{group.layout.name(rank)} has {theirs}, and {group.layout.name(0)} has {first}"
            raise Diagnosis("the ranks would not compute alike", where=where, because=because, fix=fix)


def _merge_digests(by_rank: list[dict[str, str]]) -> dict[str, str]:
    digests: dict[str, str] = {}
    for own in by_rank:
        for name, digest in own.items():
            if digests.setdefault(name, digest) != digest:
                raise Diagnosis(
                    "the machines have different checkpoints",
                    where="loading the weights",
                    because=f"two ranks read {name.split()[0]}, and got different values",
                    fix="give every machine the same files",
                )
    return digests
