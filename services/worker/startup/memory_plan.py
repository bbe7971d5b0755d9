"""How the layers are spread, and how large a KV cache and a context fit. The ranks and `check` both plan with this."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...common import host
from ...common.errors import Diagnosis, Problems
from ...common.settings.speculation import ROWS_WITH_DRAFTS
from ...common.settings.speculation import refusal as speculation_refusal
from ...common.settings.worker import WorkerSettings
from ...common.units import ceil_div, format_bytes
from ..backends.interface import Memory
from ..cache.groups import CacheGroups, group_layers, one_group, with_states
from ..cache.spec import BLOCK_SIZE, CacheSpec
from ..models.interface import Footprint, LoadPlan, Model, RankAssignment
from ..parallel.layout import Layout, split_layers

_USUAL_CPU_CACHE = 4 << 30
USUAL_GPU_SHARE = 0.9
_LARGE_GPU = 70 << 30
_SHORT_CONTEXT = 256  # --max-num-seqs is lowered until that many states fit, each with so many tokens.
_LIMITS = {"max_num_seqs": 1 << 14, "max_num_batched_tokens": 1 << 18}


class DoesNotFit(Diagnosis):
    """Another layout, or more memory, may help."""


class DeviceMemory(NamedTuple):
    """One memory, and the ranks that draw on it: a GPU's one, or on the CPU all of a machine's."""

    ranks: range
    memory: Memory
    budget: int  # How much of it the worker may take, all told.
    name: str  # To end a sentence with. Empty if there is only one.


class CacheSize(NamedTuple):
    blocks: int
    length: int  # The longest context.
    tokens: int  # How many it holds, in sequences of that length.
    sequences: int  # The most that run at once.
    notice: str = ""


def check_settings(settings: WorkerSettings, model_limit: int | None) -> None:
    """Refuse what no amount of memory would make possible."""
    problems = Problems()
    if model_limit and settings.max_model_len is not None and not 2 <= settings.max_model_len <= model_limit:
        error = f"--max-model-len {settings.max_model_len} is out of range"
        because = f"the config gives this model positions for {model_limit} tokens, and a prompt and an answer take 2"
        problems.add(_refusal(error, because, f"give a value from 2 to {model_limit}, or leave it out"))
    for name, limit in _LIMITS.items():
        if (value := getattr(settings, name) or 0) > limit:
            error = f"--{name.replace('_', '-')} {value} is too large"
            problems.add(_refusal(error, f"the limit is {limit}", "lower it"))
    if settings.kv_cache_memory_bytes and settings.num_gpu_blocks_override:
        error = "--kv-cache-memory-bytes and --num-gpu-blocks-override were both given"
        problems.add(_refusal(error, "each sets the size of the KV cache", "leave one out"))
    if problems.attempt(lambda: settings.speculation) and settings.max_num_batched_tokens == 1:
        problems.add(
            speculation_refusal("a step of one token has no room for a draft token", "raise --max-num-batched-tokens")
        )
    problems.raise_any()


def sampled_rows(settings: WorkerSettings) -> int:
    """The most rows of logits in a step: one for each sequence, and room for drafts even if the sequences are few."""
    sequences, drafted = settings.max_num_seqs, options.draft_tokens if (options := settings.speculation) else 0
    return max(sequences, min(sequences * (1 + drafted), ROWS_WITH_DRAFTS))


@dataclass(frozen=True)
class MemoryPlan:
    """A model over its ranks' memories."""

    settings: WorkerSettings
    model_limit: int
    on_gpu: bool
    devices: list[DeviceMemory]
    assignments: list[RankAssignment]  # For each rank, as are the footprints.
    footprints: list[Footprint]
    cache_groups: CacheGroups
    step_tokens: int

    @property
    def step_rows(self) -> int:
        """A step may go past its budget, to finish an image or to take a whole prompt."""
        longest = (self.settings.max_model_len or self.model_limit) * self.footprints[0].whole_prompts
        return max(self.step_tokens, longest) + self.footprints[0].whole_image_tokens

    @property
    def has_cache(self) -> bool:
        """An encoder has none. Its sequences still take blocks, which hold nothing, and never run out."""
        return any(each.caches for each in self.footprints)

    def check_weights(self) -> None:
        self._left("the weights", [each.weight_bytes for each in self.footprints])

    def size_cache(self, block_bytes: Sequence[int], peaks: Sequence[int] | None = None) -> CacheSize:
        """Each has an entry for each rank. A GPU's peak is that of its weights and the largest step together."""
        if peaks is None:
            rooms = self._left("the weights", [each.weight_bytes for each in self.footprints])
        else:
            rooms = self._left("the weights and the largest step", peaks)
        sizes = [sum(block_bytes[rank] for rank in device.ranks) for device in self.devices]
        counts = [self._count_blocks(*each) for each in zip(self.devices, sizes, rooms, strict=True)]
        tightest = counts.index(min(counts))
        cache = self._fit_context(self.devices[tightest], counts[tightest], sizes[tightest])
        return self._fit_states(cache, sizes[tightest])

    def _left(self, what: str, taken: Sequence[int]) -> list[int]:
        """Of each device's budget. `what` is a plural."""
        rooms = [device.budget - sum(taken[rank] for rank in device.ranks) for device in self.devices]
        if (least := min(rooms)) > 0:
            return rooms
        _, (available, _), budget, name = self.devices[rooms.index(least)]
        needed, because = budget - least, f"{format_bytes(available)} is available"
        fix = "free some memory, use more GPUs or machines with -tp or -pp, or serve a quantized checkpoint"
        if budget < available:
            because += f", of which --gpu-memory-utilization allows {format_bytes(budget)}"
        if needed < available:
            fix = "raise --gpu-memory-utilization, or lower --max-num-batched-tokens and --max-num-seqs"
        elif not self.on_gpu and (limit := host.memory_limit()):
            because += f" under the cgroup's limit of {format_bytes(limit)}"
            fix = f"raise the container's memory limit above {format_bytes(limit + needed - available)}, or {fix}"
        raise _misfit(f"{what} do not fit in memory", f"they take {format_bytes(needed)}{name}, and {because}", fix)

    def _count_blocks(self, device: DeviceMemory, block_bytes: int, free: int) -> int:
        settings = self.settings
        if not self.has_cache:
            return self.cache_groups.blocks_for(settings.max_model_len or self.model_limit) * settings.max_num_seqs
        one_sequence = self.cache_groups.blocks_for(settings.max_model_len or self.model_limit) * block_bytes
        whole = ceil_div(settings.max_model_len or self.model_limit, BLOCK_SIZE) * len(self.cache_groups)
        # More would only hold prefixes that nobody asks for again.
        size = min(free, (whole + self.cache_groups.state_blocks) * block_bytes * settings.max_num_seqs * 16)
        if not self.on_gpu:  # A length that the user asked for may take more than the usual half.
            room = max(free // 2, one_sequence) if settings.max_model_len else free // 2
            size = min(size, room, max(_USUAL_CPU_CACHE, one_sequence))
        given = (settings.num_gpu_blocks_override or 0) * len(self.cache_groups)  # That flag's block spans all layers.
        blocks = given or (settings.kv_cache_memory_bytes or size) // block_bytes
        if (size := blocks * block_bytes) > free:
            because = f"it would take {format_bytes(size)}{device.name}, and the model leaves {format_bytes(free)}"
            raise _misfit("the KV cache does not fit in memory", because, "ask for a smaller one")
        return blocks

    def _fit_context(self, device: DeviceMemory, blocks: int, block_bytes: int) -> CacheSize:
        """The cache always holds one sequence of the greatest length: the scheduler relies on that."""
        asked, groups, size = self.settings.max_model_len, self.cache_groups, format_bytes(blocks * block_bytes)
        tokens = groups.longest_context(blocks, length := asked or self.model_limit)
        if tokens == length:
            return CacheSize(blocks, length, groups.tokens_in(blocks, length), self.settings.max_num_seqs)
        if asked or not tokens:
            needed = format_bytes(groups.blocks_for(length) * block_bytes)
            raise _misfit(
                f"the KV cache cannot hold one sequence of {length} tokens",
                f"that takes {needed}{device.name}, and the cache has {size}, for {tokens} tokens",
                "lower --max-model-len, or give the cache more, by --gpu-memory-utilization or --kv-cache-memory-bytes",
            )
        notice = f"The context is {tokens} tokens, not the model's {length}: a KV cache of {size} holds no more."
        return CacheSize(blocks, tokens, tokens, self.settings.max_num_seqs, notice)

    def _fit_states(self, cache: CacheSize, block_bytes: int) -> CacheSize:
        groups = self.cache_groups
        most = cache.blocks // groups.blocks_for(min(cache.length, _SHORT_CONTEXT))
        if not groups.state_blocks or most >= cache.sequences:
            return cache
        state, whole = format_bytes(groups.state_blocks * block_bytes), format_bytes(cache.blocks * block_bytes)
        notice = f"--max-num-seqs is {most}, not {cache.sequences}: each one's state takes {state} of a {whole} cache."
        return cache._replace(sequences=most, notice=f"{cache.notice} {notice}".strip())


def plan_memory(
    model: Model,
    load_plan: LoadPlan,
    settings: WorkerSettings,
    layout: Layout,
    given: RankAssignment,
    memories: Sequence[Memory],
    on_gpu: bool,
    draft_bytes: int = 0,
) -> MemoryPlan:
    """`memories` is what each rank sees. `given` has the user's partition, or none. Rank 0 holds a draft model too."""
    devices = _devices(settings, layout, memories, on_gpu)
    partition = given.partition or _balance_stages(model, load_plan, layout, given, devices, draft_bytes)
    assignments = [given._replace(partition=partition, rank=rank) for rank in range(layout.ranks)]
    footprints = [load_plan.footprint(each) for each in assignments]
    footprints[0] = footprints[0]._replace(weight_bytes=footprints[0].weight_bytes + draft_bytes)
    # A draft model uses the served model's block numbers, and may read any earlier position.
    length = None if draft_bytes or footprints[0].whole_prompts else settings.max_model_len or model.max_length
    groups, footprints = _group_caches(footprints, layout, length, load_plan.dtype.size)
    usual = 512 if not on_gpu else 8192 if min(memory.total for memory in memories) >= _LARGE_GPU else 2048
    step_tokens = settings.max_num_batched_tokens or usual
    return MemoryPlan(settings, model.max_length, on_gpu, devices, assignments, footprints, groups, step_tokens)


def _devices(settings: WorkerSettings, layout: Layout, memories: Sequence[Memory], on_gpu: bool) -> list[DeviceMemory]:
    if on_gpu:
        owners = {layout.name(rank): range(rank, rank + 1) for rank in range(layout.ranks)}
    else:
        owners = {f"machine {machine}": layout.on_machine(machine) for machine in range(layout.machines)}
    devices = []
    for owner, ranks in owners.items():
        memory, name = min(memories[rank] for rank in ranks), f" on {owner}" * (len(owners) > 1)
        devices.append(DeviceMemory(ranks, memory, _budget(settings, memory, on_gpu, name), name))
    return devices


def _balance_stages(
    model: Model,
    load_plan: LoadPlan,
    layout: Layout,
    given: RankAssignment,
    devices: Sequence[DeviceMemory],
    draft_bytes: int,
) -> list[int]:
    """Each pipeline stage's number of layers, by the memory that it has left for them."""
    even = split_layers(model.layers, [1] * layout.stages, model.joined_layers)
    if layout.stages == 1:
        return even
    budgets = [device.budget // len(device.ranks) for device in devices for _ in device.ranks]
    ends = [load_plan.footprint(given._replace(partition=even, rank=rank)).end_bytes for rank in range(layout.ranks)]
    ends[0] += draft_bytes
    stages = map(layout.in_stage, range(layout.stages))
    rooms = [min(budgets[rank] - ends[rank] for rank in stage) for stage in stages]
    return split_layers(model.layers, rooms, model.joined_layers)


def _group_caches(
    footprints: list[Footprint], layout: Layout, length: int | None, element_bytes: int
) -> tuple[CacheGroups, list[Footprint]]:
    """All ranks share the block tables, so the groups are the whole model's. With no length, none is freed early."""
    by_stage = [each.caches for each in footprints[:: layout.tp_size]]
    stages = [range(*ends) for ends in itertools.pairwise(itertools.accumulate(map(len, by_stage), initial=0))]
    specs: list[CacheSpec] = [spec for caches in by_stage for spec in caches]
    if any(spec.state_floats for spec in specs):
        groups = with_states(specs, stages, element_bytes)
    else:
        groups = group_layers(specs, stages, length) if length else one_group(len(specs))
    groups = replace(groups, least_chunk=max(groups.least_chunk, footprints[0].whole_image_tokens))
    firsts = [stage.start for stage in stages for _ in range(layout.tp_size)]
    return groups, [
        each._replace(caches=groups.assign(each.caches, first)) for each, first in zip(footprints, firsts, strict=True)
    ]


def _budget(settings: WorkerSettings, memory: Memory, on_gpu: bool, name: str) -> int:
    if (share := settings.gpu_memory_utilization) is None:
        sized = settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override
        return int(memory.available * USUAL_GPU_SHARE) if on_gpu and not sized else memory.available
    asked = int(memory.total * share)
    if on_gpu and asked > memory.available:
        raise _refusal(
            f"--gpu-memory-utilization {share} asks for more than is free",
            f"that is {format_bytes(asked)}{name}, and {format_bytes(memory.available)} of the GPU's "
            f"{format_bytes(memory.total)} is free",
            "end the other programs that use it (nvidia-smi lists them), lower the flag, or leave it out",
        )
    return min(asked, memory.available)


def _refusal(error: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(error, where="planning memory and lengths", because=because, fix=fix)


def _misfit(error: str, because: str, fix: str) -> DoesNotFit:
    return DoesNotFit(error, where="planning memory and lengths", because=because, fix=fix)
