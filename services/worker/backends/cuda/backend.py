"""The reference back end on a GPU, with each op replaced by our kernel unless that fails its test."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ....common.errors import Diagnosis, brief
from ....common.lifecycle.heartbeat import Heart
from ....common.lifecycle.reporter import Reporter
from ....common.settings.worker import WorkerSettings
from ...cache.spec import CacheSpec
from ..composite import Code, SubmatrixForm, random_rows
from ..dtypes import FLOAT32, DType, RawArray
from ..interface import Forward, Memory, StepLimits
from ..ops import AttentionParams, Head
from ..peer_sum import PeerSum
from ..reference.backend import ReferenceBackend
from ..reference.cache import TorchCache
from ..reference.runner import TorchBatch
from ..reference.submatrices import TorchSubmatrix
from .attention_work import most_parts
from .batch import CudaBatch
from .gpu import Gpu
from .ops import OPS, KernelOps
from .peer_sum import GpuPeerSum
from .programs import KernelError, sources_digest
from .runner import CudaRunner
from .self_test import Op, SelfTest
from .tuning import tune
from .warm_up_steps import STATES, WarmUpStep, largest_step, varied_step


class CudaBackend(ReferenceBackend):
    on_gpu = True

    def __init__(self, dtype: DType, gpu: Gpu, settings: WorkerSettings, reporter: Reporter) -> None:
        super().__init__(dtype, gpu)
        self.gpu, self._settings, self._reporter = gpu, settings, reporter
        self.kernels = KernelOps(gpu, dtype)
        self.fallbacks: dict[str, str] = {}  # Why, for each op that the reference runs.
        self._compiler, self._used = "", list(OPS)  # People are told only of the ops that their model has.
        try:
            if settings.backend == "reference":
                raise KernelError("--backend asks for the reference")
            self._compiler = gpu.compiler_version()
            if dtype is FLOAT32:
                self.fallbacks = {op: "the kernels take 16-bit types" for op in OPS if op != "sample"}
        except KernelError as error:
            self.fallbacks = dict.fromkeys(OPS, str(error))
        self._settle()

    @property
    def captures(self) -> bool:
        # The reference's ops read a step's lengths on the host, which a graph cannot. Sampling is outside the graphs.
        return self.role.capturable and not self._settings.enforce_eager and set(self.fallbacks) <= {"sample"}

    def memory(self) -> Memory:
        return self.gpu.memory()

    def warm_up(self, forward: Forward, limits: StepLimits, specs: Sequence[CacheSpec]) -> int:
        limits = replace(limits, layout=replace(limits.layout, state_blocks=min(limits.layout.state_blocks, 1)))
        with _out_of_memory("trying the largest step", "lower --max-num-batched-tokens or --max-num-seqs"):
            weights = self.gpu.peak_bytes()
            self.gpu.memory()
            self._test_and_tune(forward, limits, specs)
            self._warn()
            kept = self.gpu.kept_bytes()  # Kernels' code, and libraries' own.
            self.gpu.memory()
            # Only the reference's attention takes more memory as the context grows.
            runner = self._run(forward, largest_step(limits, longest_context="attend" in self.fallbacks), specs)
            # That step had no long context to split. The graphs do have room for one.
            parts = most_parts(limits.tokens, limits.layout.max_model_len) * self.kernels.largest_part_bytes
            peak = weights + kept + self.gpu.peak_bytes() + parts
            del runner  # Its graphs count only while they live.
            self.gpu.memory()
        return peak

    def new_matrix(self, shape: tuple[int, ...], gated: bool) -> Tensor:
        with _out_of_memory("making room for the weights", "end the other programs that use the GPU"):
            return super().new_matrix(shape, gated)

    def write_random(self, matrix: Tensor, shape: tuple[int, ...], seed: int) -> None:
        matrix.normal_(0, shape[1] ** -0.5, generator=torch.Generator(matrix.device).manual_seed(seed))

    def new_submatrix(self, form: SubmatrixForm) -> TorchSubmatrix:
        with _out_of_memory("making room for the weights", "end the other programs that use the GPU"):
            return super().new_submatrix(form)

    def write_random_submatrix(self, submatrix: TorchSubmatrix, form: SubmatrixForm, seed: int) -> None:
        """The host makes one row. The device varies it, so that the self-test sees a wrong row or expert."""
        if isinstance(row := random_rows(form, 1, np.random.default_rng(seed)), RawArray):
            return self.write_random(submatrix.weights, (form.rows, form.inputs), seed)
        assert submatrix.scales is not None
        generator = torch.Generator(self.gpu.place).manual_seed(seed)
        submatrix.weights.view(torch.uint8).random_(generator=generator)
        mantissas = submatrix.scales.random_(1 << 15, generator=generator).bitwise_left_shift_(8)
        if submatrix.code is Code.FLOAT4:
            mantissas &= 0x070700  # Those of its bytes.
        submatrix.scales.copy_(submatrix.held_scales(mantissas ^ torch.from_numpy(row.scales).to(self.gpu.place)))
        if submatrix.order is not None and row.order is not None:
            submatrix.order.copy_(
                torch.from_numpy(np.stack([np.roll(row.order, place) for place in range(form.stack)]))
            )

    def new_cache(self, specs: Sequence[CacheSpec], blocks: int) -> list[TorchCache]:
        with _out_of_memory("making the KV cache", "lower --gpu-memory-utilization or --kv-cache-memory-bytes"):
            return super().new_cache(specs, blocks)

    def new_elements(self, shape: tuple[int, ...], is_summed_down: bool = False) -> Tensor:
        with _out_of_memory("making room for the adapters", "lower --max-loras or --max-lora-rank"):
            return super().new_elements(shape, is_summed_down)

    def new_runner(self, forward: Forward, caches: Sequence[TorchCache], limits: StepLimits) -> CudaRunner:
        with _out_of_memory("capturing CUDA graphs", "lower --gpu-memory-utilization, or add --enforce-eager"):
            run, appetites = lambda batch: forward(batch, caches), self.kernels.appetites
            return CudaRunner(self.gpu, run, self.sample, limits, appetites, self.captures, self.role)

    def new_peer_sum(self, rank: int, ranks: int, heart: Heart) -> PeerSum:
        try:
            return GpuPeerSum(self.gpu, self.dtype, rank, ranks)
        except KernelError as error:
            raise OSError(str(error)) from None

    def store_and_attend(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> Tensor:
        if self.fallbacks.keys() & {"rotate_and_store", "attend"}:
            attended: Tensor = super().store_and_attend(qkv, attention, cache, batch)
            return attended
        return self.kernels.store_and_attend(qkv, attention, cache, batch)

    def on_sampled_rows(self, head: Head, x: Tensor, batch: CudaBatch) -> Tensor | None:
        def into_results(x: Tensor, batch: CudaBatch) -> Tensor:
            return batch.logits.copy_(head(x, batch))

        own = into_results if batch.layout.pooled_width else head
        return batch.defer_head(own, x) if batch.defer_head else own(x, batch)

    def new_rows(self, batch: TorchBatch, width: int, sampled_only: bool = False) -> Tensor:
        return batch.logits if sampled_only and isinstance(batch, CudaBatch) else super().new_rows(batch, width)

    def _test_and_tune(self, forward: Forward, limits: StepLimits, specs: Sequence[CacheSpec]) -> None:
        if "linear" not in self.fallbacks:
            self.gpu.split_sums(not self._settings.reproducible)
        test = SelfTest(self.gpu, self.kernels, self.weight_type)
        test.failures, self.fallbacks = self.fallbacks, dict.fromkeys(OPS, "")  # Meanwhile nothing is captured.
        for op in OPS:
            setattr(self, op, test.watch(op, self._reference(op)))
        for has_adapters in range(1 + limits.has_adapters):
            self._run(forward, varied_step(limits.layout, bool(has_adapters)), specs)
        self.fallbacks, self._used = test.failures, [op for op in OPS if op in test.used]
        self._settle()
        linears = self.kernels.linears
        for (op, kind), products in test.products.items():
            if op not in self.fallbacks:
                rows = min(limits.tokens, limits.sequences) if op == "logits" else limits.tokens
                linears.tuned[kind] = tune(linears, products, rows, self._settings.reproducible)

    def _run(self, forward: Forward, warm_up: WarmUpStep, specs: Sequence[CacheSpec]) -> CudaRunner:
        """Layers of one shape share one small cache, of random keys and values."""
        shapes = [spec._replace(window=0, group=0, state_blocks=1) for spec in specs]
        caches = {
            shape: self.new_cache([shape], STATES if shape.state_floats else warm_up.blocks)[0]
            for shape in dict.fromkeys(shapes)
        }
        for cache in caches.values():
            values = torch.empty_like(cache.pages, dtype=self.weight_type) if cache.is_fp8 else cache.pages
            cache.pages.copy_(values.normal_(generator=torch.Generator(cache.pages.device).manual_seed(0)))
        runner = self.new_runner(forward, [caches[shape] for shape in shapes], warm_up.limits)
        runner.launch(warm_up.step)()
        return runner

    def _reference(self, op: str) -> Op:
        method: Op = getattr(super(), op)
        return method

    def _settle(self) -> None:
        """Put each op in its place, and say what the back end now is."""
        for op in OPS:
            setattr(self, op, self._reference(op) if op in self.fallbacks else getattr(self.kernels, op))
        gpu, by_torch = self.gpu, [op for op in self._used if op in self.fallbacks]
        notes = [gpu.name]
        if 0 < len(by_torch) < len(self._used):
            notes.append(f"torch for {', '.join(by_torch)}")
        if not self._settings.reproducible:
            notes.append("not reproducible")
        self.label = f"{'reference' if len(by_torch) == len(self._used) else 'cuda'} ({'; '.join(notes)})"
        self.identity = f"cuda {gpu.architecture} {self._compiler} {sources_digest()}"
        if by_torch or not self._settings.reproducible:
            self.identity += f" {by_torch} {self._settings.reproducible} {torch.__version__}"

    def _warn(self) -> None:
        if self._settings.backend == "reference":
            return
        for why in dict.fromkeys(self.fallbacks[op] for op in self._used if op in self.fallbacks):
            ops = ", ".join(op for op in self._used if self.fallbacks.get(op) == why)
            self._reporter.notice(
                f"Warning: torch runs {ops} in place of our CUDA kernels, because {why}. That is slower, and answers "
                "may now depend on the batch.",
                "warning",
            )


@contextlib.contextmanager
def _out_of_memory(where: str, fix: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise Diagnosis("the GPU ran out of memory", where=where, because=brief(error), fix=fix) from None
