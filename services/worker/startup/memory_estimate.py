"""The memory plan, made with no device: estimates stand in for the figures that the ranks will measure."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ...common import host
from ...common.errors import Diagnosis
from ...common.settings.parallel import ParallelSettings
from ...common.settings.worker import WorkerSettings
from ...common.units import format_bytes
from ..backends import block_sizer
from ..backends.interface import Memory
from ..backends.slot_table import SlotLayout
from ..models.interface import Footprint, LoadPlan, Model, RankAssignment
from ..parallel.layout import Layout, given_partition, layout_flags
from . import memory_plan
from .description import Description
from .hardware import Hardware
from .host_tier_plan import PROCESS_BYTES_BESIDE_A_GPU, size_host_tier

_MIB = 1 << 20
# What a process takes before any weight. Those for the CPU were measured, and those for a GPU are assumed.
_PLAIN_PROCESS, _TORCH_PROCESS = 75 * _MIB, 210 * _MIB
_CUDA_CONTEXT, _NCCL, _GRAPHS_AND_CODE = 600 * _MIB, 600 * _MIB, 300 * _MIB
_USEFUL_CONTEXT = 32 << 10  # A suggested layout holds this much, unless --max-model-len or the model says otherwise.


class RankEstimate(NamedTuple):
    layers: range
    weight_bytes: int
    cache_bytes: int
    other_bytes: int  # The process itself, and the largest step. An estimate.
    memory: Memory  # On the CPU, a machine's ranks share it.


class MemoryEstimate(NamedTuple):
    ranks: list[RankEstimate]
    cache_tokens: int
    length: int
    notice: str
    sequences: int
    state_bytes: int  # Of each sequence's recurrent state, over all ranks.
    host_tier_bytes: int
    host_tier_tokens: int


@dataclass(frozen=True)
class MemoryEstimator:
    model: Model
    load_plan: LoadPlan
    settings: WorkerSettings
    hardware: Hardware
    with_overheads: bool  # Without the assumed overheads, what it refuses is certain not to fit.
    draft: Description | None = None
    reads_pickles: bool = False  # That takes torch.

    def estimate(self, parallel: ParallelSettings) -> MemoryEstimate:
        """A misfit's fix names layouts that do fit, if there are any."""
        try:
            return self._estimate(parallel)
        except memory_plan.DoesNotFit as misfit:
            if advice := dataclasses.replace(self, with_overheads=True)._advise(parallel):
                misfit.message.fix = f"{advice}; or {misfit.message.fix}"
            raise

    def _estimate(self, parallel: ParallelSettings) -> MemoryEstimate:
        layout, on_gpu, settings = Layout.of(parallel), self.hardware.on_gpu, self.settings
        process, devices = self._process_bytes(layout), self._devices(layout, parallel)
        taken = self.with_overheads * process * (1 if on_gpu else len(layout.on_machine(0)))
        memories = [Memory(max(0, each.available - taken), each.total) for each in devices]
        given = RankAssignment(
            layout.tp_size, given_partition(parallel), expert_parallel=parallel.enable_expert_parallel
        )
        draft_bytes = self.draft.load_plan.footprint(RankAssignment()).weight_bytes if self.draft else 0
        plan = memory_plan.plan_memory(
            self.model, self.load_plan, settings, layout, given, memories, on_gpu, draft_bytes
        )
        plan.check_weights()
        footprints, size_of = plan.footprints, block_sizer(settings, self.load_plan.dtype, on_gpu)
        tokens = plan.step_rows
        steps = [self._step_bytes(self.model, each, tokens, layout, rank) for rank, each in enumerate(footprints)]
        block_bytes = [size_of(each.caches) for each in footprints]
        if draft := self.draft:
            whole = draft.load_plan.footprint(RankAssignment())
            steps[0] += self._step_bytes(draft.model, whole._replace(image_bytes=0), tokens, Layout(), 0)
            block_bytes[0] += block_sizer(settings, draft.load_plan.dtype, on_gpu)(whole.caches)
        peaks = [each.weight_bytes + step for each, step in zip(footprints, steps, strict=True)]
        cache = plan.size_cache(block_bytes, peaks if on_gpu and self.with_overheads else None)
        ranks = [
            RankEstimate(each.layers, each.weight_bytes, cache.blocks * size, process + step, device)
            for each, size, step, device in zip(footprints, block_bytes, steps, devices, strict=True)
        ]
        if not plan.has_cache:
            ranks = [each._replace(cache_bytes=0) for each in ranks]
        state_bytes = plan.cache_groups.state_blocks * sum(block_bytes)
        tier = size_host_tier(settings, layout, block_bytes, self._spare(ranks, layout, parallel), plan.has_cache)
        of_tier = tier.blocks * sum(block_bytes), plan.cache_groups.tokens_in(tier.blocks, cache.length)
        notice = f"{cache.notice} {tier.notice}".strip()
        return MemoryEstimate(ranks, cache.tokens, cache.length, notice, cache.sequences, state_bytes, *of_tier)

    def _spare(self, ranks: list[RankEstimate], layout: Layout, parallel: ParallelSettings) -> list[int] | None:
        """The host memory that each machine has left."""
        if not self.hardware.is_here:
            return None
        available = host.available_memory() // parallel.data_parallel_size
        on_cpu = [each.weight_bytes + each.cache_bytes + each.other_bytes for each in ranks]
        taken = [PROCESS_BYTES_BESIDE_A_GPU] * len(ranks) if self.hardware.on_gpu else on_cpu
        return [available - sum(taken[rank] for rank in layout.on_machine(each)) for each in range(layout.machines)]

    def _devices(self, layout: Layout, parallel: ParallelSettings) -> list[Memory]:
        """For each rank. Of several replicas, each rank gets the least that it has in any."""
        memories, replicas, own = self.hardware.memories, parallel.data_parallel_size, parallel.data_parallel_rank
        if not self.hardware.on_gpu:
            return [Memory(*(size // replicas for size in memories[0]))] * layout.ranks
        count, stride = len(layout.on_machine(0)), 0 if self.hardware.is_here else self.hardware.gpus or 0
        starts = [replica * count for replica in (range(replicas) if own is None else [own])]
        places = [layout.machine_of(rank) * stride + rank % count for rank in range(layout.ranks)]
        return [min(memories[start + place] for start in starts) for place in places]

    def _process_bytes(self, layout: Layout) -> int:
        if self.hardware.on_gpu:
            return _CUDA_CONTEXT + _NCCL * (layout.ranks > 1)
        is_builtin = all(each.model.is_builtin for each in (self, self.draft) if each)
        is_plain = layout.ranks == 1 and self.settings.backend != "reference" and is_builtin
        reads_pickles = self.reads_pickles or (self.draft and self.draft.reads_pickles)
        return _PLAIN_PROCESS if is_plain and not reads_pickles else _TORCH_PROCESS

    def _step_bytes(self, model: Model, footprint: Footprint, tokens: int, layout: Layout, rank: int) -> int:
        sequences, vocab = memory_plan.sampled_rows(self.settings), footprint.pooled_width or model.vocab_size
        length = min(self.settings.max_model_len or self.model.max_length, model.max_length)
        gathered = vocab if rank == layout.sampler else 0
        logits = gathered + (vocab // layout.tp_size if layout.tp_size > 1 and rank >= layout.sampler else 0)
        words = tokens * footprint.step_width + sequences * logits + length * footprint.table_width
        if not self.hardware.on_gpu:
            return 4 * words + footprint.image_bytes
        # The sampler's scratch, attention's partial sums, and the whole of the slot table.
        words += sequences * (logits + SlotLayout(vocab, length).width) + 8192 * footprint.query_width
        return 4 * words + footprint.image_bytes + _GRAPHS_AND_CODE

    def _advise(self, parallel: ParallelSettings) -> str:
        """The smallest layout that fits, and the one with the largest cache."""
        fitting = list(self._fitting(parallel))
        wanted = self.settings.max_model_len or min(self.model.max_length, _USEFUL_CONTEXT)
        if fitting := [each for each in fitting if each[1].length >= wanted] or fitting:
            chosen = dict([fitting[0], max(fitting, key=lambda each: each[1].cache_tokens)])
            unset = ", with no layer partition" * bool(parallel.pp_layer_partition)
            layouts = (f"{flags} (a KV cache for {each.cache_tokens:,} tokens)" for flags, each in chosen.items())
            return f"use {' or '.join(layouts)}{unset}"
        total = sum(each.total for each in self.hardware.memories)
        weights = self.load_plan.footprint(RankAssignment()).weight_bytes
        if not (self.hardware.on_gpu and parallel.nnodes == 1 and weights > total * memory_plan.USUAL_GPU_SHARE):
            return ""
        return f"find more GPUs: the weights take {format_bytes(weights)}, and these have {format_bytes(total)} in all"

    def _fitting(self, parallel: ParallelSettings) -> Iterator[tuple[str, MemoryEstimate]]:
        """Fewer ranks first, then fewer stages. Past 8, tensor-parallel ranks spend their time on exchanges."""
        gpus, machines = self.hardware.gpus or 0, parallel.nnodes or 1
        for count, tp_size in itertools.product(range(1, gpus // parallel.data_parallel_size + 1), range(8, 0, -1)):
            if (stages := count * machines // tp_size) * tp_size == count * machines:
                sizes = {"tensor_parallel_size": tp_size, "pipeline_parallel_size": stages}
                other = dataclasses.replace(parallel, pp_layer_partition=None, **sizes)  # type: ignore[arg-type]
                with contextlib.suppress(Diagnosis):
                    self.model.check_layout(other, gpus)
                    yield layout_flags(tp_size, stages), self._estimate(other)
