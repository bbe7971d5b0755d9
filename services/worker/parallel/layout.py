"""How ranks are laid out over pipeline stages and machines, and which layouts a model allows."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...common.settings.parallel import ParallelSettings, refusal
from ...common.units import ceil_div

_MOST_SUGGESTIONS = 6
_UNITS = {64: 1024, 32: 32, 8: 8, 1: 1}  # Each with the least share that it suits.


@dataclass(frozen=True)
class Layout:
    """Ranks count through a stage first, so that those that exchange the most share a machine."""

    tp_size: int = 1  # Tensor-parallel ranks in each stage.
    stages: int = 1
    machines: int = 1

    @classmethod
    def of(cls, settings: ParallelSettings) -> "Layout":
        return cls(settings.tensor_parallel_size, settings.pipeline_parallel_size, settings.nnodes or 1)

    @property
    def ranks(self) -> int:
        return self.tp_size * self.stages

    @property
    def sampler(self) -> int:
        return self.ranks - self.tp_size

    def machine_of(self, rank: int) -> int:
        return rank * self.machines // self.ranks

    def on_machine(self, machine: int) -> range:
        count = self.ranks // self.machines
        return range(machine * count, (machine + 1) * count)

    def in_stage(self, stage: int) -> range:
        return range(stage * self.tp_size, (stage + 1) * self.tp_size)

    def name(self, rank: int) -> str:
        places = [f"stage {rank // self.tp_size}"] * (self.stages > 1 and self.tp_size > 1)
        places += [f"machine {self.machine_of(rank)}"] * (self.machines > 1)
        return f"rank {rank}" + (f" ({', '.join(places)})" if places else "")

    def machine_name(self, machine: int) -> str:
        first, *more = self.on_machine(machine)
        return f"machine {machine} ({f'ranks {first} to {more[-1]}' if more else f'rank {first}'})"


def split_width(size: int, tp_size: int, group: int = 0) -> list[range]:
    """On the borders of quantized groups, unless the shares would be far from even; then on those of the kernels' own.

    The CUDA linear needs multiples of 8, and reads multiples of 64 faster.
    """
    if group and (size % (group * tp_size) == 0 or size >= 8 * group * tp_size):
        return split_evenly(size, tp_size, group)
    return split_evenly(
        size, tp_size, next(unit for unit, least in _UNITS.items() if size >= least * tp_size or unit == 1)
    )


def split_evenly(size: int, count: int, unit: int = 1) -> list[range]:
    units = ceil_div(size, unit)
    bounds = [min(size, ceil_div(units * index, count) * unit) for index in range(count + 1)]
    return [range(start, stop) for start, stop in itertools.pairwise(bounds)]


def split_layers(layers: int, room: Sequence[int], joined: int = 1) -> list[int]:
    """Each stage's number of layers, given its room for them, so that the tightest stage has the largest KV cache.

    A stage's cache per layer is its room per layer, less the weights, so each layer goes where that stays greatest.
    The last stage has at least the `joined` layers.
    """
    counts = [*[1] * (len(room) - 1), joined]
    for _ in range(layers - sum(counts)):
        counts[max(range(len(room)), key=lambda stage: room[stage] / (counts[stage] + 1))] += 1
    return counts


def given_partition(settings: ParallelSettings) -> list[int]:
    return [int(count) for count in (settings.pp_layer_partition or "").split(",") if count]


def check_layout(
    layers: int, tp_limits: Mapping[str, int], settings: ParallelSettings, gpus: int | None, joined: int = 1
) -> None:
    """Refuse what cannot work, and name what would.

    `tp_limits` has what every tensor-parallel rank needs some of. `gpus` is this machine's number, if it uses any.
    The last `joined` layers must be on one stage.
    """
    layout, replicas, partition = Layout.of(settings), settings.data_parallel_size, given_partition(settings)
    tp_size, stages, machines = layout.tp_size, layout.stages, layout.machines
    typed = (
        layout_flags(tp_size, stages) + f" -dp {replicas}" * (replicas > 1) + f" --nnodes {machines}" * (machines > 1)
    )
    needed, ranks, other = replicas * ceil_div(layout.ranks, machines), layout.ranks, ""
    if settings.enable_expert_parallel and "experts" not in tp_limits:
        raise refusal("cannot use --enable-expert-parallel", "the model is not a mixture of experts", "leave it out")
    if tp_size > (most_tp := min(tp_limits.values())):
        what = min(sorted(tp_limits), key=tp_limits.__getitem__)
        because = f"each tensor-parallel rank needs some of the {what}, and the model has {most_tp}"
    elif stages > layers - joined + 1:
        because = f"each stage needs a layer, and the model has {layers}"
        because += f", of which the last {joined} share a KV cache" * (joined > 1)
    elif ranks % machines:
        because = f"that is {ranks} rank{'s' * (ranks > 1)}, which {machines} machines cannot share equally"
    elif gpus is not None and needed > gpus:
        because = f"it needs {needed} GPUs on this machine, and {gpus} {'is' if gpus == 1 else 'are'} visible"
        other = "; or check CUDA_VISIBLE_DEVICES; or add machines, with --nnodes"
    else:
        return _check_partition(partition, stages, layers, joined)

    if gpus is not None and replicas > gpus:
        raise refusal(f"cannot use {typed}", because, f"lower -dp to {gpus}{other}")
    most = ceil_div(ranks, machines) if gpus is None else min(ceil_div(ranks, machines), gpus // replicas)
    fix = "use " + (
        ", or ".join(itertools.islice(_layouts(layers - joined + 1, most_tp, most, machines), _MOST_SUGGESTIONS))
        or "fewer machines"
    )
    raise refusal(f"cannot use {typed}", because, fix + other)


def _check_partition(partition: list[int], stages: int, layers: int, joined: int) -> None:
    if partition and (len(partition) != stages or sum(partition) != layers or partition[-1] < joined):
        even = ",".join(map(str, split_layers(layers, [1] * stages, joined)))
        raise refusal(
            f"cannot use the layer partition {','.join(map(str, partition))}",
            f"it has {sum(partition)} layers in {len(partition)} stages; the model has {layers}, and -pp is {stages}"
            + f"; its last {joined} share a KV cache, so one stage must have them" * (joined > 1),
            f"give --pp-layer-partition or VLLM_PP_LAYER_PARTITION a split such as {even}, or leave both out",
        )


def _layouts(layers: int, most_tp: int, most_per_machine: int, machines: int) -> Iterator[str]:
    """Those with the most ranks that any can have."""
    for count in range(min(most_per_machine, most_tp * layers // machines), 0, -1):
        ranks = count * machines
        stages = [each for each in range(1, layers + 1) if ranks % each == 0 and ranks // each <= most_tp]
        if stages:
            yield from (layout_flags(ranks // each, each) for each in stages)
            return


def layout_flags(tp_size: int, stages: int) -> str:
    return " ".join([f"-tp {tp_size}"] * (tp_size > 1 or stages == 1) + [f"-pp {stages}"] * (stages > 1))
