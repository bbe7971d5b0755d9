"""Each op as launches of our kernels. They take what the reference's ops take, so one can stand in for the other."""

import torch
from torch import Tensor

from ....common.requests.limits import MAX_LOGIT_BIASES
from ....common.units import ceil_div, round_up
from ..composite import Composite, WideNorm
from ..dtypes import DType
from ..ops import AttentionParams, add_in_order
from ..reference.cache import TorchCache
from .gpu import Gpu
from .launch import Library
from .linears import Linears, Product
from .mixed import MixedOps
from .programs import HEAD_SIZES, NARROW, REDUCE_BYTES, WIDE, KernelError, program
from .runner import CudaBatch

OPS = (
    *("embed", "add_norm", "linear", "gated_linear", "mixed_linear", "sum_squares", "normalize", "rotate_and_store"),
    *("attend", "route", "combine", "sum_parts", "scale", "logits", "sample"),
)
_HEADS_PER_BLOCK = 4
_SUM_THREADS = 128
_NORM_THREADS = 256


class KernelOps(MixedOps):
    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        super().__init__(Library(gpu), dtype)
        self._gpu = gpu
        self._element = getattr(torch, dtype.name)
        self._sampling = program("sampling.cu", dtype)
        self._head_starts: dict[tuple[int, ...], Tensor] = {}
        self.linears = Linears(gpu, self._library, dtype)

    def embed(self, table: Tensor, batch: CudaBatch, first_token: int = 0) -> Tensor:
        rows, width = len(batch.slots), table.shape[1]
        out = table.new_empty((rows, width), dtype=torch.float32)
        held = {"first_token": first_token, "tokens": len(table)}
        self._library.get(self._rowwise, "embed")(
            rows, _row_threads(width), out=out, embedding=table, width=width, **held, **_tokens(batch)
        )
        return batch.with_features(out, self._gpu)

    def add_norm(self, residual: Tensor, x: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        (rows, width), out = residual.shape, torch.empty_like(residual, dtype=self._element)
        self._library.get(self._rowwise, "add_norm", REDUCE_BYTES)(
            rows, _row_threads(width), out=out, residual=residual, x=x, weight=weight, width=width, eps=eps
        )
        return out

    def scale(self, x: Tensor, factor: float) -> None:
        (rows, width), is_float = x.shape, x.dtype is torch.float32
        self._library.get(self._rowwise, "scale")(
            (rows, ceil_div(width, _NORM_THREADS)),
            _NORM_THREADS,
            elements=None if is_float else x,
            floats=x if is_float else None,
            width=width,
            factor=factor,
        )

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(Product(matrix, bias), x)

    def gated_linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(Product(matrix, bias, gated=True), x)

    def logits(self, x: Tensor, matrix: Tensor | Composite, batch: CudaBatch) -> Tensor:
        out, width = batch.logits, matrix.rows if isinstance(matrix, Composite) else len(matrix)
        if out.shape[1] != width:  # These are one tensor-parallel rank's.
            out = out.new_empty((len(out), width))
        if isinstance(matrix, Composite):
            return self.multiply(x.index_select(0, batch.sampled_rows), matrix, None, None, out)
        product = Product(matrix, to_logits=True)
        return self.linears.run(self.linears.choose(product, len(out)), product, x, out, batch.sampled_rows)

    def sum_squares(self, qkv: Tensor, norm: WideNorm) -> Tensor:
        out, sizes = qkv.new_empty((len(qkv), 2), dtype=torch.float32), {"queries": norm.queries, "keys": norm.keys}
        self._library.get(self._rowwise, "sum_squares", REDUCE_BYTES)(
            (len(qkv), 2),
            _NORM_THREADS,
            out=out,
            qkv=qkv,
            width=qkv.shape[1],
            first_counted=norm.first_counted,
            **sizes,
        )
        return out

    def normalize(self, qkv: Tensor, squares: Tensor, norm: WideNorm) -> None:
        grid, values = (len(qkv), ceil_div(norm.queries + norm.keys, _NORM_THREADS)), norm._asdict()
        del values["first_counted"]
        self._library.get(self._rowwise, "normalize")(
            grid, _NORM_THREADS, qkv=qkv, squares=squares, width=qkv.shape[1], **values
        )

    def sum_parts(self, parts: Tensor, out: Tensor) -> None:
        if parts.dtype is torch.float32:  # A norm's sums of squares, which are few.
            return add_in_order(parts, out)
        if len(out) % 4:
            raise KernelError("the kernel needs a hidden size that is a multiple of 4")
        self._library.get(self._rowwise, "sum_parts")(
            ceil_div(len(out), 4 * _SUM_THREADS), _SUM_THREADS, out=out, parts=parts, count=len(parts), size=len(out)
        )

    def rotate_and_store(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> None:
        self._library.get(self._rowwise, "rotate_and_store")(
            (len(qkv), ceil_div(attention.heads + attention.kv_heads, _HEADS_PER_BLOCK)),
            32 * _HEADS_PER_BLOCK,
            qkv=qkv,
            **_cache(cache, batch),
            rotary_table=attention.rotary_table,
            q_norm=attention.q_norm,
            k_norm=attention.k_norm,
            heads=attention.heads,
            kv_heads=attention.kv_heads,
            head_size=attention.head_size,
            rotary_size=attention.rotary_size,
            eps=attention.norm_eps,
            **_tokens(batch),
        )

    def attend(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> Tensor:
        heads, size, starts = attention.heads, attention.head_size, attention.head_starts
        if size not in HEAD_SIZES:
            raise KernelError(f"the head size is {size}, and the kernel takes {' or '.join(map(str, HEAD_SIZES))}")
        if starts not in self._head_starts:
            self._head_starts[starts] = torch.tensor(starts, dtype=torch.int32, device=qkv.device)
        out = qkv.new_empty((len(qkv), heads * size))
        parts = qkv.new_empty((batch.parts, heads, size + 2), dtype=torch.float32)
        group = max(map(int.__sub__, starts[1:], starts))
        for shape, work, items in ((WIDE, batch.wide, batch.wide_items), (NARROW, batch.narrow, batch.narrow_items)):
            shared_bytes, passes = shape.shared_bytes(size), ceil_div(shape.tokens * group, 16 * shape.warps)
            blocks = items * attention.kv_heads * passes
            if shape is NARROW:  # No more than run at once: in a graph, the rest would mostly find nothing to do.
                blocks = min(blocks, self._gpu.multiprocessors * (self._gpu.shared_bytes // (shared_bytes + 1024)))
            self._library.get(shape.program(self._dtype, size), "attend", shared_bytes)(
                blocks,
                32 * shape.warps,
                out=out,
                parts=parts,
                qkv=qkv,
                **_cache(cache, batch),
                table=batch,
                work=work,
                head_starts=self._head_starts[starts],
                heads=heads,
                kv_heads=attention.kv_heads,
                passes=passes,
                window=attention.window,
                scale=attention.scale or size**-0.5,
            )
        if batch.parts:
            self._library.get(NARROW.program(self._dtype, size), "merge_parts")(
                (len(qkv), heads),
                size,
                out=out,
                parts=parts,
                first_parts=batch.first_parts,
                positions=batch.positions,
                window=attention.window,
            )
        return out

    def sample(self, logits: Tensor, batch: CudaBatch) -> Tensor:
        rows, width = logits.shape
        results = logits.new_zeros((rows, batch.layout.result_width), dtype=torch.int32)
        common = {"results": results, "sampled_rows": batch.sampled_rows, **_tokens(batch)}
        self._library.get(self._sampling, "sample", REDUCE_BYTES + 4 * MAX_LOGIT_BIASES)(
            rows, _threads(width, 16), scratch=torch.empty_like(logits), logits=logits, width=width, **common
        )
        self._library.get(self._sampling, "append_tokens")(ceil_div(rows, 32), 32, rows=rows, **common)
        return results

    def _multiply(self, product: Product, x: Tensor) -> Tensor:
        linears = self.linears
        return linears.run(linears.choose(product, len(x)), product, x, linears.new_output(product, len(x)))


def _tokens(batch: CudaBatch) -> dict[str, object]:
    return {"table": batch, "slots": batch.slots, "positions": batch.positions}


def _cache(cache: TorchCache, batch: CudaBatch) -> dict[str, object]:
    offset = batch.layout.blocks_of(cache.group) - batch.layout.blocks
    return {"cache": cache.pages[0], "block_stride": cache.pages.stride(0), "blocks_offset": offset}


def _threads(width: int, values_each: int) -> int:
    """It sets the order of a row's sums, so nothing but the row's width may decide it."""
    return min(1024, round_up(ceil_div(width, values_each), 32))


def _row_threads(width: int) -> int:
    if width % 4:
        raise KernelError(f"the hidden size is {width}, and the kernel needs a multiple of 4")
    return _threads(width, 8)
