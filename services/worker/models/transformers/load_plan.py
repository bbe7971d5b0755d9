"""A model together with its checkpoint: the room that its weights take, and their type."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch

from ...backends.dtypes import BFLOAT16, DTYPES, DType
from ...backends.interface import Backend
from ...cache.spec import CacheSpec
from ...checkpoint.headers import DTYPE_OF_CODE, StoredTensor
from ...checkpoint.leftovers import training_heads_notice
from ...checkpoint.ties import CanTie, untied_notice
from ..interface import Footprint, RankAssignment
from .design import Design
from .dry_run import Findings
from .matching import differing_twins, match_tensors, needed_tensors, untie
from .ops import ops_for
from .weights import TransformersWeights

if TYPE_CHECKING:
    from ...parallel.communicator import Communicator

_COPIES = 4  # torch keeps the widest rows this many times over, between one op and the next.


class TransformersPlan:
    has_mtp = False

    def __init__(
        self,
        design: Design,
        findings: Findings,
        caches: Sequence[CacheSpec],
        stored: Mapping[str, StoredTensor] | None,
        dtype: DType | None,
        can_tie: CanTie,
    ) -> None:
        self._design, self._findings, self._caches, self._stored = design, findings, caches, stored or {}
        model = design.build(torch.float32)
        self._recipes = [] if stored is None else match_tensors(model, findings.idle, stored)
        self._untied = differing_twins(model, self._recipes, self._stored, can_tie)
        untie(model, self._untied)
        unread = sorted(self._stored.keys() - {name for recipe in self._recipes for name in recipe.sources})
        notices = (training_heads_notice(unread), *(untied_notice(*pair) for pair in self._untied.items()))
        self.notice = " ".join(filter(None, notices))
        self.dtype = dtype or self._stored_dtype()
        self.types = self.dtype.name
        is_matrix = {each: name in findings.matrices for name, each in needed_tensors(model, findings.idle).items()}
        self._bytes = sum(each.numel() * (self.dtype.size if held else 4) for each, held in is_matrix.items())
        tables = {each.weight for each in model.modules() if isinstance(each, torch.nn.Embedding)}
        sizes = (size for each in is_matrix.keys() - tables for size in each.shape[-2:])
        self._widest = max((size for size in sizes if size < findings.vocab_size), default=0)

    def footprint(self, assignment: RankAssignment) -> Footprint:
        layers = self._findings.layers
        query_width = max(each.heads * each.head_size for each in layers)
        return Footprint(range(len(layers)), self._caches, query_width, self._bytes, 0, _COPIES * self._widest)

    def allocate(
        self, assignment: RankAssignment, backend: Backend, communicator: "Communicator | None"
    ) -> TransformersWeights:
        backend.role = backend.role._replace(capturable=False)  # The model's code may read a tensor on the host.
        ops = ops_for(backend)
        untie(model := self._design.build(ops.dtype), self._untied)
        return TransformersWeights(model, self._findings, self._recipes, self._stored, ops)

    def identity(self, assignment: RankAssignment, length: int) -> object:
        in_fp8 = [layer for layer, spec in enumerate(self._caches) if spec.is_fp8]
        return {"design": repr(self._design), "FP8 cache": in_fp8}

    def _stored_dtype(self) -> DType:
        """That of most of the weights, or else the one that the config names."""
        elements: Counter[str] = Counter()
        for tensor in (self._stored[name] for recipe in self._recipes for name in recipe.sources):
            elements[tensor.code] += math.prod(tensor.shape)
        named = DTYPES.get(str(self._design.config.dtype).removeprefix("torch."), BFLOAT16)
        return DTYPE_OF_CODE.get(max(elements, key=elements.__getitem__, default=""), named)
