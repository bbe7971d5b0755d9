"""The CUDA kernels and the reference ops side by side, on batches of our choosing."""

import random

import numpy as np
import torch

from tests.support.engines import SILENT
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.units import ceil_div
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.worker.backends.composite import Composite, Router, SubmatrixForm
from tokenyard.worker.backends.cuda.attention_work import Appetite, Appetites
from tokenyard.worker.backends.cuda.backend import CudaBackend
from tokenyard.worker.backends.cuda.linears import Operands
from tokenyard.worker.backends.cuda.runner import CudaRunner
from tokenyard.worker.backends.interface import Backend, StepLimits
from tokenyard.worker.backends.ops import AttentionParams
from tokenyard.worker.backends.slot_table import SlotLayout
from tokenyard.worker.cache.manager import NewBlocks
from tokenyard.worker.cache.spec import CacheSpec
from tokenyard.worker.engine.step import Admission, NewTokens, Step

SPLITTING = Appetites(Appetite(4, 100), Appetite(32, 100))


class Bench:
    def __init__(self, gpu, dtype):
        self.gpu, self.element = gpu, getattr(torch, dtype.name)
        self.ours = CudaBackend(dtype, gpu, WorkerSettings(enforce_eager=True), SILENT)
        self.reference = CudaBackend(dtype, gpu, WorkerSettings(backend="reference"), SILENT)
        assert not self.ours.fallbacks
        self.linears = self.ours.kernels.linears
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape, scale=1.0, dtype=None):
        values = torch.randn(shape, generator=self._generator, device="cpu") * scale
        return values.to(self.gpu.place, dtype or self.element)

    def floats(self, *shape):
        return self.random(*shape, dtype=torch.float32)

    def multiply(self, way, product, x, picked=None):
        out = self.linears.new_output(product, len(x if picked is None else picked)).fill_(torch.nan)
        return self.linears.run(way, product, Operands(x, out, picked))

    def batch(self, runs, lengths=None, vocab_size=50, appetites=SPLITTING, images=()):
        """`runs` has (slot, start, count) for each sequence. A slot's blocks depend only on `lengths`."""
        lengths = lengths or {slot: start + count for slot, start, count in runs}
        blocks = list(range(self.blocks(lengths)))
        random.Random(0).shuffle(blocks)
        step = Step([], [], [], *map(list, zip(*runs, strict=True)), [1] * len(runs))
        for slot, length in lengths.items():
            step.admissions.append(Admission(slot, length, vocab_size, Sampling(), images))
            step.new_tokens.append(NewTokens(slot, 0, random.Random(slot).choices(range(vocab_size), k=length)))
            step.new_blocks.append(NewBlocks(slot, 0, [blocks.pop() for _ in range(ceil_div(length, 16))]))
        layout = SlotLayout(vocab_size, max(lengths.values()) + 1)
        limits = StepLimits(max(lengths) + 1, sum(step.counts), layout)
        runner = CudaRunner(self.gpu, lambda batch: None, None, limits, appetites, graphs=False)
        runner.feed(step)
        step.admissions.clear()  # As in any step but a sequence's first.
        return runner.feed(step)[1]

    def blocks(self, lengths):
        return sum(ceil_div(length, 16) for length in lengths.values())

    def attention(self, head_starts, head_size, window=0, rotary_size=None, norms=False, positions=1):
        rotary_size = rotary_size or head_size
        angles = self.floats(positions, rotary_size // 2)
        q_norm, k_norm = (self.floats(head_size), self.floats(head_size)) if norms else (None, None)
        table = torch.cat([angles.cos(), angles.sin()], dim=1)
        return AttentionParams(head_starts, head_size, rotary_size, table, window, q_norm, k_norm, 1e-5)

    def cache(self, attention, lengths, is_fp8=False):
        """Random keys and values where the sequences have them, and NaN in the rest of their blocks."""
        spec = CacheSpec(attention.kv_heads, attention.head_size, is_latent=bool(attention.latent_size), is_fp8=is_fp8)
        (cache,) = self.ours.new_cache([spec], self.blocks(lengths))
        cache.pages.copy_(self.random(*cache.pages.shape))
        batch = self.batch([(slot, 0, 1) for slot in lengths], lengths)
        for slot, length in lengths.items():
            if length % 16:
                cache.pages[int(batch.table[slot, batch.layout.blocks + length // 16]), :, :, length % 16 :] = np.nan
        return cache

    def composite(self, packing, rows, inputs, gated=False, experts=(), to_float=False):
        return self.join([SubmatrixForm(rows, inputs, 0, gated, packing, tuple(experts))], rows, gated, to_float)

    def join(self, forms, rows, gated=False, to_float=False):
        """With its own scales for every row, unlike a dummy model's."""
        submatrices = tuple((form, self.ours.new_submatrix(form)) for form in forms)
        for seed, (form, submatrix) in enumerate(submatrices):
            Backend.write_random_submatrix(self.ours, submatrix, form, seed)
        return Composite(submatrices, rows, gated, to_float)

    def routes(self, tokens, experts, chosen, held=None):
        router = Router(experts, chosen, False, True, held or range(experts))
        return self.reference.route(self.floats(tokens, experts), None, router, None)

    def assert_close(self, ours, expected, roundings=1):
        """To within so many roundings of each row's largest value."""
        ours, expected = ours.double().flatten(1), expected.double().flatten(1)
        allowed = roundings * torch.finfo(self.element).eps * expected.abs().amax(1, keepdim=True)
        assert ours.shape == expected.shape and ((ours - expected).abs() <= allowed).all()


def same_bits(a, b):
    return torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))


def in_the_kernels_order(x, matrix, out):
    """A stand-in for cuBLAS that adds as the emulator's tensor cores do: 16 products, and then those to the sum."""
    total = torch.zeros(out.shape)
    for own, weights in zip(x.float().split(16, dim=1), matrix.float().split(16, dim=1), strict=True):
        total += sum(torch.outer(a, b) for a, b in zip(own.T, weights.T, strict=True))
    return out.copy_(total)
