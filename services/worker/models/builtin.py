"""A built-in model's load plan and weights. All of it comes from what the layers declare, so it knows no family."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ...common.errors import Diagnosis, quoted
from ...common.settings.parallel import ParallelSettings
from ...common.settings.speculation import MTP, ROWS_WITH_DRAFTS
from ...common.settings.worker import WorkerSettings
from ..adapters.room import AdapterRoom
from ..adapters.stacks import AdapterStacks, stack_bytes
from ..backends.dtypes import BFLOAT16, DTYPES, FLOAT16, DType
from ..backends.encoders import PoolingType
from ..backends.interface import Backend, Forward
from ..checkpoint import quantized
from ..checkpoint.allocation import allocate_weights, randomize_weights
from ..checkpoint.config import Config
from ..checkpoint.headers import StoredTensor
from ..checkpoint.leftovers import BUFFERS, TRAINING_HEADS, training_heads_notice
from ..checkpoint.loader import read_weights
from ..checkpoint.matching import MatchedTensors, assume_tensors, match_tensors
from ..checkpoint.names import rename_tensors, within_roots
from ..checkpoint.output_head import settle_tied_head
from ..checkpoint.quantized.declared import DeclaredFormats
from ..checkpoint.quantized.on_load import Conversion
from ..checkpoint.reading import Reader
from ..checkpoint.ties import CanTie, are_one_tensor
from ..layers.base import Context, Layer, all_fingerprint_terms, all_parameters, total_cost
from ..layers.block import Block
from ..layers.decoder import Stage
from ..layers.embedding import Embedding, LogitsHead
from ..layers.encoder import SequenceAttention
from ..layers.kv_cache import KVCache
from ..layers.pooling import PooledHead
from ..layers.sharding import Shard
from ..layers.vision import VisionTower
from ..parallel.layout import check_layout
from .architecture import Architecture, tower_notice
from .families import FAMILIES
from .image_encoder import ImageEncoder
from .interface import Footprint, RankAssignment

if TYPE_CHECKING:
    from ..parallel.communicator import Communicator


class _Held(Layer):
    """The layers of one rank."""

    def __init__(self, stage: Stage, tower: VisionTower | None) -> None:
        self.stage, self.tower = stage, tower


@dataclass(frozen=True)
class BuiltinModel:
    name: str
    architecture: Architecture
    config: Config
    tower_tensors: tuple[str, ...] = ()  # Those of a tower that is left out.
    is_builtin = True

    @property
    def vocab_size(self) -> int:
        return self.architecture.decoder.embedding.vocab_size

    @property
    def max_length(self) -> int:
        return self.architecture.decoder.max_length

    @property
    def layers(self) -> int:
        return len(self.architecture.decoder.blocks)

    @property
    def joined_layers(self) -> int:
        return self.architecture.decoder.joined_layers

    @property
    def takes_images(self) -> bool:
        return self.architecture.tower is not None

    def check_layout(self, parallel: ParallelSettings, gpus: int | None) -> None:
        limits: dict[str, int] = {}
        for layer in self.architecture.decoder.stage().walk():
            for what, count in layer.tp_limits(parallel.enable_expert_parallel).items():
                limits[what] = min(count, limits.get(what, count))
        check_layout(self.layers, limits, parallel, gpus, self.joined_layers)

    def plan(
        self, stored: Mapping[str, StoredTensor] | None, dtype: DType | None, can_tie: CanTie = are_one_tensor
    ) -> "BuiltinPlan":
        """Many checkpoints were saved without their MTP layer or their tower. The fullest model that fits is served."""
        with_mtp, faults = self.architecture, list[Diagnosis]()
        for fuller in [with_mtp, _without_mtp(with_mtp)] if with_mtp.decoder.mtp else [with_mtp]:
            left_out = [f"The MTP layer is left out, since {faults[-1].message.error}."] if faults else []
            for architecture in filter(None, (fuller, fuller.without_tower)):
                try:
                    plan = replace(self, architecture=architecture)._plan(stored, dtype, can_tie)
                except Diagnosis as fault:
                    faults.append(fault)
                    continue
                no_tower = "" if architecture is fuller else tower_notice(faults[-1])
                plan.notice = " ".join(filter(None, [no_tower, plan.notice, *left_out]))
                return plan
        raise faults[-1]

    def _plan(self, stored: Mapping[str, StoredTensor] | None, dtype: DType | None, can_tie: CanTie) -> "BuiltinPlan":
        architecture, config, quantization = self.architecture, self.config, self.config.section("quantization_config")
        group = DeclaredFormats(quantization).group
        parameters = tuple(all_parameters(whole := _whole(architecture), Shard()))
        if stored is None:
            declared = DTYPES.get(config.get("dtype", str, "") or config.get("torch_dtype", str, ""), BFLOAT16)
            return BuiltinPlan(
                architecture,
                assume_tensors(parameters, quantization),
                dtype or _usual_type(architecture, declared),
                group,
            )
        wanted = {source.tensor for parameter in parameters for source in parameter.sources}
        renames = {module: rename for layer in whole.walk() for module, rename in layer.renames().items()}
        tensors = rename_tensors(stored, [*wanted, *self.tower_tensors], architecture.prefixes, renames)
        notices, decoder = [training_heads_notice(name for name in tensors if name not in wanted)], architecture.decoder
        if decoder.is_tied and isinstance(decoder.head, LogitsHead):
            names = decoder.embedding.table.name, decoder.head.matrix.name
            is_tied, tensors, notice = settle_tied_head(tensors, *names, can_tie)
            notices.append(notice)
            if not is_tied:
                architecture = replace(architecture, decoder=replace(decoder, is_tied=False))
                parameters = tuple(all_parameters(_whole(architecture), Shard()))
        matched = match_tensors(parameters, tensors, [BUFFERS, TRAINING_HEADS, *architecture.unused], quantization)
        if dtype is FLOAT16 and decoder.overflows_float16:
            notices.append(
                "On a GPU this model overflows float16, which fails its requests. Use --dtype bfloat16 there."
            )
        dtype = dtype or _usual_type(architecture, matched.stored_dtype)
        return BuiltinPlan(architecture, matched, dtype, group, " ".join(filter(None, notices)))

    def __repr__(self) -> str:
        return f"{self.name}({self.max_length}, {all_fingerprint_terms(_whole(self.architecture), self.max_length)})"


def describe_builtin(config: Config, settings: WorkerSettings = WorkerSettings()) -> BuiltinModel:  # noqa: B008
    names = config.get("architectures", list[str], [])
    if (name := next((name for name in names if name in FAMILIES), None)) is None:
        raise Diagnosis(
            f"the architecture {quoted(names[0])} is not supported" if names else "config.json names no architecture",
            where="reading config.json",
            because=f"`architectures` must hold one of {', '.join(FAMILIES)}",
            fix="leave out --model-impl, so that it runs on transformers' model code",
        )
    architecture = FAMILIES[name](config)
    if quantization := config.section("quantization_config"):
        quantized.check_method(quantization)
    architecture = _fit_mtp(architecture, settings)
    mtp = architecture.decoder.mtp
    for layer, block in enumerate([*architecture.decoder.blocks, *([mtp.block] if mtp else [])]):
        for cache in (each for each in block.walk() if isinstance(each, KVCache)):
            cache.is_fp8 = settings.caches_in_fp8(layer, cache.window)
    if settings.language_model_only:
        architecture = architecture.without_tower or architecture
    if not (settings.language_model_only and architecture.tower):
        return BuiltinModel(name, architecture, config)
    tensors = tuple(source.tensor for each in all_parameters(architecture.tower, Shard()) for source in each.sources)
    unused = {**architecture.unused, within_roots(tensors): "only text is served"}
    return BuiltinModel(name, replace(architecture, tower=None, unused=unused), config, tensors)


class BuiltinPlan:
    def __init__(
        self, architecture: Architecture, whole: MatchedTensors, dtype: DType, quantization_group: int, notice: str = ""
    ) -> None:
        self.architecture, self.whole, self._quantization_group = architecture, whole, quantization_group
        self.adapter_room: AdapterRoom | None = None  # It is planned once the model's modules are known.
        self.dtype, self.types, self.notice = dtype, whole.describe_types(dtype), notice
        self.has_mtp = architecture.decoder.mtp is not None
        self._first_alike = _first_alike(architecture, whole)
        self._whole_image_tokens = architecture.whole_image_tokens
        self._block_bytes: dict[tuple[Block, Shard], int] = {}

    def quantized(self, conversion: Conversion) -> "BuiltinPlan":
        """The plan for converting the weights as they load."""
        layers, whole = _whole(self.architecture).walk(), self.whole
        vocabulary = {layer.table.name for layer in layers if isinstance(layer, Embedding)}
        vocabulary |= {layer.matrix.name for layer in layers if isinstance(layer, LogitsHead)}
        whole = replace(whole, schemes={**conversion.schemes(whole.parameters, vocabulary), **whole.schemes})
        return BuiltinPlan(self.architecture, whole, self.dtype, conversion.group, self.notice)

    def footprint(self, assignment: RankAssignment) -> Footprint:
        layers, shard, held = self._place(assignment)
        stage, costs = held.stage, [total_cost(block, shard) for block in held.stage.blocks]
        ends = self._matched(_Held(stage.without_blocks(), held.tower), shard).bytes_in_memory(self.dtype)
        attention = [cost.multiplies_per_position for cost in costs]
        room, decoder = self.adapter_room, self.architecture.decoder
        adapter_bytes = stack_bytes(room, stage, shard, self.dtype) if room else 0
        pooled = decoder.head if isinstance(decoder.head, PooledHead) else None
        is_encoder = any(isinstance(layer, SequenceAttention) for layer in decoder.blocks[0].walk())
        return Footprint(
            layers=layers,
            caches=[spec for layer in stage.walk() if (spec := layer.cache(shard))],
            query_width=max(attention) // 2,
            weight_bytes=ends
            + adapter_bytes
            + sum(self._bytes_of(self._first_alike[block], shard) for block in stage.blocks),
            end_bytes=ends,
            step_width=3 * stage.hidden_size + 3 * stage.side_width + max(cost.activations for cost in costs),
            image_bytes=held.tower.work_bytes if held.tower else 0,
            attention_crossover=sum(cost.multiplies for cost in costs) // sum(attention) if any(attention) else 0,
            table_width=total_cost(stage, shard).table_width,
            whole_image_tokens=self._whole_image_tokens,
            pooled_width=pooled.width if pooled else 0,
            whole_prompts=is_encoder or bool(pooled and pooled.kind is not PoolingType.LAST),
        )

    def allocate(
        self, assignment: RankAssignment, backend: Backend, communicator: "Communicator | None"
    ) -> "BuiltinWeights":
        _, shard, held = self._place(assignment)
        return BuiltinWeights(held, shard, self._matched(held, shard), backend, communicator, self.adapter_room)

    def identity(self, assignment: RankAssignment, length: int) -> object:
        shard = self._place(assignment)[1]
        split = {"split at": shard.tp_size > 1 and shard.quantization_group, "expert parallel": shard.expert_parallel}
        return all_fingerprint_terms(_whole(_without_mtp(self.architecture)), length) | split

    def _place(self, assignment: RankAssignment) -> tuple[range, Shard, _Held]:
        decoder, tp_size = self.architecture.decoder, assignment.tp_size
        stage, tp_rank = divmod(assignment.rank, tp_size)
        bounds = [0, *itertools.accumulate(assignment.partition or [len(decoder.blocks)])]
        layers = range(bounds[stage], bounds[stage + 1])
        shard = Shard(tp_rank, tp_size, assignment.expert_parallel and tp_size > 1, self._quantization_group)
        return layers, shard, _Held(decoder.stage(layers), self.architecture.tower if assignment.rank == 0 else None)

    def _matched(self, layer: Layer, shard: Shard) -> MatchedTensors:
        return replace(self.whole, parameters=tuple(all_parameters(layer, shard)))

    def _bytes_of(self, block: Block, shard: Shard) -> int:
        if (block, shard) not in self._block_bytes:
            self._block_bytes[block, shard] = self._matched(block, shard).bytes_in_memory(self.dtype)
        return self._block_bytes[block, shard]


class BuiltinWeights:
    def __init__(
        self,
        held: _Held,
        shard: Shard,
        matched: MatchedTensors,
        backend: Backend,
        communicator: "Communicator | None",
        room: AdapterRoom | None = None,
    ) -> None:
        self._held, self._shard, self._matched = held, shard, matched
        self._backend, self._communicator, self._weights = backend, communicator, allocate_weights(matched, backend)
        self.adapters = AdapterStacks(room, held.stage, shard, backend) if room else None
        self._bind = functools.lru_cache(1)(self._bind_anew)

    def randomize(self) -> None:
        randomize_weights(self._matched, self._weights, self._backend)
        if self.adapters and self._backend.on_gpu:
            self.adapters.randomize()

    def read(self, read: Reader, progress: Callable[[int, int], None]) -> dict[str, str]:
        digests, mtp = read_weights(self._matched, self._weights, self._backend, read, progress), self._held.stage.mtp
        drafting = (
            {source.tensor for each in all_parameters(mtp[1], self._shard) for source in each.sources} if mtp else ()
        )
        return {name: digest for name, digest in digests.items() if name.split()[0] not in drafting}

    def forward(self, length: int) -> Forward:
        return self._bind(length)[0]

    def draft_forward(self, length: int) -> Forward | None:
        return self._bind(length)[1]

    def _bind_anew(self, length: int) -> tuple[Forward, Forward | None]:
        backend, stacks = self._backend, self.adapters.by_site if self.adapters else {}
        return self._held.stage.bind(
            Context(backend, self._weights, self._shard, self._communicator, length, backend.dtype, adapters=stacks)
        )

    def image_encoder(self) -> ImageEncoder | None:
        tower = self._held.tower
        return ImageEncoder(tower, self._weights, self._backend.new_eager_runner()) if tower else None


def _usual_type(architecture: Architecture, stored: DType) -> DType:
    return BFLOAT16 if stored is FLOAT16 and architecture.decoder.overflows_float16 else stored


def _without_mtp(architecture: Architecture) -> Architecture:
    text = architecture.without_tower and _without_mtp(architecture.without_tower)
    return replace(architecture, decoder=replace(architecture.decoder, mtp=None), without_tower=text)


def _fit_mtp(architecture: Architecture, settings: WorkerSettings) -> Architecture:
    """Faults of the flags are reported with the other flags'."""
    with contextlib.suppress(Diagnosis):
        if (mtp := architecture.decoder.mtp) and (options := settings.speculation) and options.method == MTP:
            # Rows are kept from before the accepted tokens that are fed again, up to the end of the next draft.
            mtp.slots, mtp.kept_positions = max(settings.max_num_seqs, ROWS_WITH_DRAFTS), 2 * options.draft_tokens + 2
            return architecture
    return _without_mtp(architecture)


def _whole(architecture: Architecture) -> _Held:
    return _Held(architecture.decoder.stage(), architecture.tower)


def _first_alike(architecture: Architecture, whole: MatchedTensors) -> dict[Block, Block]:
    """For each block, the first with its sizes and formats. One may have 768 linears, and many layouts are tried."""

    def form(block: Block) -> object:
        sources = (source for each in all_parameters(block, Shard()) for source in each.sources)
        schemes = (whole.schemes.get(source.tensor) for source in sources if whole.schemes)
        formats = tuple(scheme and (scheme.code, scheme.group, scheme.act_order) for scheme in schemes)
        return repr(all_fingerprint_terms(block, 0)), formats

    first: dict[object, Block] = {}
    return {block: first.setdefault(form(block), block) for block in architecture.decoder.blocks}
