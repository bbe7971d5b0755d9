"""A model that has passed its dry run."""

from collections.abc import Mapping

import torch
import transformers

from ....common.settings.parallel import ParallelSettings
from ....common.settings.worker import WorkerSettings
from ....common.sources import ModelSource
from ...backends.dtypes import DType
from ...cache.spec import CacheSpec
from ...checkpoint.config import Config
from ...checkpoint.headers import StoredTensor
from ...checkpoint.ties import CanTie, are_one_tensor
from ...parallel.layout import given_partition
from .design import Design, find_model_class
from .dry_run import dry_run
from .load_plan import TransformersPlan
from .refusals import Unfit, refusing


class TransformersModel:
    is_builtin = takes_images = False
    joined_layers = 1

    def __init__(self, source: ModelSource, config: Config, settings: WorkerSettings) -> None:
        transformers.logging.set_verbosity_error()
        model_class = find_model_class(source, config, settings.trust_remote_code)
        self.name: str = model_class.__name__
        with refusing(self.name):
            self._design = design = Design(model_class, config, settings.max_model_len)
            self._findings = dry_run(design.build(torch.float32), design.length)
        self.max_length, self.vocab_size = design.max_length, self._findings.vocab_size
        self.layers = len(self._findings.layers)
        self._caches = [
            CacheSpec(each.kv_heads, each.head_size, each.window, is_fp8=settings.caches_in_fp8(layer, each.window))
            for layer, each in enumerate(self._findings.layers)
        ]

    @property
    def notice(self) -> str:
        theirs = f"the model code of transformers {transformers.__version__}"
        return (
            f"{self.name} runs on {'its own remote code' if self._design.is_remote else theirs}, with Tokenyard's "
            "linears, paged attention, batching and prefix cache. Its answers are not reproducible: they may depend on "
            "the batch and on the cache. It is slower than Tokenyard's own model code, and lacks -tp, -pp, quantized "
            "weights, CUDA graphs and images."
        )

    def check_layout(self, parallel: ParallelSettings, gpus: int | None) -> None:
        splitting = parallel.ranks > 1 or (parallel.nnodes or 1) > 1 or parallel.enable_expert_parallel
        with refusing(self.name):
            if splitting or given_partition(parallel):
                because = "it runs on transformers' model code, which Tokenyard does not split among ranks"
                raise Unfit(because, "leave out -tp, -pp and the flags that go with them")
            if gpus is not None and (replicas := parallel.data_parallel_size) > gpus:
                raise Unfit(f"-dp {replicas} needs as many GPUs, and there are {gpus}", "lower -dp")

    def plan(
        self, stored: Mapping[str, StoredTensor] | None, dtype: DType | None, can_tie: CanTie = are_one_tensor
    ) -> TransformersPlan:
        return TransformersPlan(self._design, self._findings, self._caches, stored, dtype, can_tie)

    def __repr__(self) -> str:
        return repr(self._design)
