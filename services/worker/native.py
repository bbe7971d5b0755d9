"""A model whose code is ours, as a blueprint."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..common.settings.parallel import ParallelSettings
from .backends.dtypes import BFLOAT16, DTYPES, DType
from .backends.interface import Backend, CacheShape, Forward
from .blueprint import Place, Portion
from .checkpoint import quantized
from .checkpoint.headers import StoredTensor
from .checkpoint.leftovers import training_heads_notice
from .checkpoint.loader import allocate_weights, randomize_weights, read_weights
from .checkpoint.names import rename_tensors
from .checkpoint.output_head import settle_tied_head
from .checkpoint.plan import Plan, make_plan, random_plan
from .checkpoint.reading import Read
from .checkpoint.ties import CanTie, are_one_tensor
from .models import describe_model
from .models.architecture import Architecture
from .models.config import Config
from .models.decoder import Decoder
from .models.layers import list_parameters, skip_rules
from .parallel.layout import Share, check_layout, share_of
from .vision import new_encoder
from .vision.encoder import TowerEncoder

if TYPE_CHECKING:
    from .parallel.communicator import Communicator


@dataclass(frozen=True)
class NativeModel:
    architecture: Architecture
    config: Config = field(repr=False)

    @property
    def name(self) -> str:
        return self.architecture.name

    @property
    def vocab_size(self) -> int:
        return self.architecture.vocab_size

    @property
    def max_length(self) -> int:
        return self.architecture.rotary.max_length

    @property
    def layers(self) -> int:
        return self.architecture.layers

    def check_layout(self, parallel: ParallelSettings, gpus: int | None) -> None:
        check_layout(self.architecture, parallel, gpus)

    def plan(
        self, stored: Mapping[str, StoredTensor] | None, dtype: DType | None, can_tie: CanTie = are_one_tensor
    ) -> "NativeBlueprint":
        model, config = self.architecture, self.config
        parameters, quantization = tuple(list_parameters(model, share_of(model))), config.section("quantization_config")
        if stored is None:
            declared = DTYPES.get(config.get("dtype", str, "") or config.get("torch_dtype", str, ""), BFLOAT16)
            return NativeBlueprint(model, random_plan(parameters, quantization), dtype or declared)
        tensors = rename_tensors(stored, model, (source.tensor for each in parameters for source in each.sources))
        notices = [training_heads_notice(tensors)]
        if model.tied_embeddings:
            is_tied, tensors, notice = settle_tied_head(tensors, can_tie)
            notices.append(notice)
            if not is_tied:
                model = dataclasses.replace(model, tied_embeddings=False)
                parameters = tuple(list_parameters(model, share_of(model)))
        whole = make_plan(parameters, tensors, skip_rules(model), quantization)
        return NativeBlueprint(model, whole, dtype or whole.stored_dtype, " ".join(filter(None, notices)))


def describe_native(config: Config) -> NativeModel:
    architecture = describe_model(config)
    if quantization := config.section("quantization_config"):
        quantized.check_method(quantization)
        architecture = dataclasses.replace(architecture, group_size=quantized.assume(quantization, 0).group)
    return NativeModel(architecture, config)


class NativeBlueprint:
    def __init__(self, model: Architecture, whole: Plan, dtype: DType, notice: str = "") -> None:
        self._model, self._whole, self.dtype, self.notice = model, whole, dtype, notice
        self.types = whole.describe_types(dtype)
        self._bytes = functools.cache(lambda share: self._plan_of(share).bytes_in_memory(dtype))

    def portion(self, place: Place) -> Portion:
        model, share = self._model, self._share(place)
        ends = self._bytes(dataclasses.replace(share, layers=range(0)))
        inner = dataclasses.replace(share, embeds=False, outputs=False)
        twins = (self._first_alike[layer] for layer in share.layers)
        layers = sum(self._bytes(dataclasses.replace(inner, layers=range(twin, twin + 1))) for twin in twins)
        attention, mlp = (len(share.heads) + len(share.kv_heads)) * 2 * model.head_size, len(share.mlp)
        if model.experts:
            mlp = max(mlp, model.experts.chosen * (len(share.expert_width) + model.hidden_size))
        cache = CacheShape(len(share.layers), len(share.kv_heads), model.head_size)
        width = 3 * model.hidden_size + attention + mlp
        images = model.tower.work_bytes if model.tower and place.rank == 0 else 0
        parity = model.hidden_size * (attention + 3 * mlp) // (2 * len(share.heads) * model.head_size)
        return Portion(share.layers, cache, len(share.heads), ends + layers, ends, width, images, parity)

    def allocate(self, place: Place, backend: Backend, communicator: "Communicator | None") -> "NativeWeights":
        share = self._share(place)
        return NativeWeights(self._placed(place), share, self._plan_of(share), backend, communicator)

    def identity(self, place: Place, length: int) -> object:
        return self._placed(place).terms(length, is_split=place.parts > 1)

    @functools.cached_property
    def _first_alike(self) -> dict[int, int]:
        """For each layer, the first that is stored as it is. One may have 768 linears, and many layouts are tried."""
        forms: dict[int, list[object]] = {layer: [] for layer in range(self._model.layers)}
        for parameter in self._whole.parameters:
            layer, _, name = parameter.name.partition(".")
            if layer.isdecimal():
                schemes = (self._whole.schemes.get(source.tensor) for source in parameter.sources)
                forms[int(layer)] += name, *(each and (each.code, each.group, each.act_order) for each in schemes)
        first: dict[object, int] = {}
        return {layer: first.setdefault(tuple(form), layer) for layer, form in forms.items()}

    def _placed(self, place: Place) -> Architecture:
        model = self._model
        if model.experts and place.whole_experts and place.parts > 1:
            return dataclasses.replace(model, experts=dataclasses.replace(model.experts, whole=True))
        return model

    def _share(self, place: Place) -> Share:
        return share_of(self._placed(place), place.parts, place.partition, place.rank)

    def _plan_of(self, share: Share) -> Plan:
        return dataclasses.replace(self._whole, parameters=tuple(list_parameters(self._model, share)))


class NativeWeights:
    def __init__(
        self, model: Architecture, share: Share, plan: Plan, backend: Backend, communicator: "Communicator | None"
    ) -> None:
        self._model, self._share, self._plan, self._backend, self._communicator = (
            model,
            share,
            plan,
            backend,
            communicator,
        )
        self._weights = allocate_weights(plan, backend)

    def randomize(self) -> None:
        randomize_weights(self._plan, self._weights, self._backend)

    def read(self, read: Read, progress: Callable[[int, int], None]) -> dict[str, str]:
        return read_weights(self._plan, self._weights, self._backend, read, progress)

    def encoder(self) -> TowerEncoder | None:
        """Once the weights are in."""
        return new_encoder(self._model, self._weights, self._backend)

    def forward(self, length: int) -> Forward:
        table = self._backend.new_vector(self._model.rotary.for_length(length).table(length))
        return Decoder(self._model, self._share, self._weights, table, self._backend, self._communicator).forward
