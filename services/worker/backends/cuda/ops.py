"""Each op as launches of our kernels. They take what the reference's ops take, so one can stand in for the other."""

import torch
from torch import Tensor

from ....common.requests.limits import MAX_LOGIT_BIASES
from ....common.units import ceil_div
from ..composite import Composite, WideNorm
from ..dtypes import DType
from ..gating import SILU, Gating
from ..ops import add_in_order
from .adapters import AdapterOps
from .attention import AttentionOps
from .batch import CudaBatch
from .encoders import EncoderOps
from .gpu import Gpu
from .launch import Library, block_threads, row_threads
from .linears import Linears, Operands, Product
from .mixed import MixedOps
from .programs import REDUCE_BYTES, KernelError, program
from .recurrence import RecurrentOps

OPS = (
    *("embed", "add_norm", "linear", "gated_linear", "mixed_linear", "sum_squares", "normalize", "rotate_and_store"),
    *("attend", "route", "combine", "sum_parts", "scale", "logits", "sample"),
    *("rms_norm", "narrow", "add", "soft_cap", "gate", "per_head_linear", "store_latents"),
    *("feature_columns", "add_columns"),
    *("square_relu", "multiply_by_sigmoid", "convolve", "recur", "gated_norm", "previous_rows", "keep_rows"),
    *("activate", "add_positions", "add_layer_norm", "rotate", "attend_within", "pool"),
    *("gate_halves", "adapt", "adapt_embedding"),
)
_SUM_THREADS = 128
_NORM_THREADS = 256


class KernelOps(MixedOps, AttentionOps, RecurrentOps, EncoderOps, AdapterOps):
    def __init__(self, gpu: Gpu, dtype: DType) -> None:
        library = Library(gpu)
        self.linears = Linears(gpu, library, dtype)
        MixedOps.__init__(self, library, self.linears, dtype)
        AttentionOps.__init__(self, gpu, library, dtype)
        RecurrentOps.__init__(self, library, dtype)
        EncoderOps.__init__(self, library, dtype)
        AdapterOps.__init__(self, library, dtype)
        self._element = getattr(torch, dtype.name)
        self._rowwise, self._sampling = program("rowwise.cu", dtype), program("sampling.cu", dtype)

    def embed(
        self, table: Tensor | Composite, batch: CudaBatch, first_token: int = 0, scale: float = 1.0, stand_in: int = -1
    ) -> Tensor:
        if isinstance(table, Composite):
            ((form, own),) = table.submatrices
            tokens, width, held = (
                form.rows,
                form.inputs,
                {"codes": own.weights, "scales": own.scales, "group": own.group},
            )
        else:
            tokens, width, held = len(table), table.shape[1], {"embedding": table}
        return self._embed(batch, width, **held, first_token=first_token, tokens=tokens, scale=scale, stand_in=stand_in)

    def feature_columns(self, batch: CudaBatch, first_column: int, width: int) -> Tensor:
        return self._embed(batch, width, first_token=0, tokens=0, scale=1.0, stand_in=-1, first_column=first_column)

    def add_columns(self, residual: Tensor, wide: Tensor, first_column: int) -> None:
        columns = {"wide": wide, "wide_width": wide.shape[1], "first_column": first_column}
        self._for_each_number("add_columns", residual, total=residual, **columns)

    def add_norm(self, residual: Tensor, x: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return self._norm(torch.empty_like(residual, dtype=self._element), residual, x, weight, eps)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self._norm(torch.empty_like(x), None, x, weight, eps)

    def narrow(self, residual: Tensor) -> Tensor:
        out = torch.empty_like(residual, dtype=self._element)
        self._for_each_number("narrow_rows", out, elements=out, x=residual)
        return out

    def add(self, total: Tensor, x: Tensor, factor: Tensor | None = None) -> None:
        self._change("add", total, x=x, factor=factor)

    def scale(self, x: Tensor, factor: float) -> None:
        self._change("scale", x, factor=factor)

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        self._change("soft_cap", logits, cap=cap)

    def gate(self, gates: Tensor, gated: Tensor, first_column: int, gating: Gating) -> None:
        self._change(
            "gate", gates, gated=gated, gated_width=gated.shape[1], first_column=first_column, **gating._asdict()
        )

    def square_relu(self, x: Tensor) -> None:
        self._change("square_relu", x)

    def multiply_by_sigmoid(self, x: Tensor, gates: Tensor) -> None:
        self._change("multiply_by_sigmoid", x, gates=gates, gates_width=gates.shape[1])

    def previous_rows(self, x: Tensor, ring: Tensor, batch: CudaBatch) -> Tensor:
        out, rows = torch.empty_like(x), {"slots": batch.slots, "positions": batch.positions}
        self._for_each_number("previous_rows", x, out=out, x=x, ring=ring, length=ring.shape[1], **rows)
        return out

    def keep_rows(self, x: Tensor, ring: Tensor, batch: CudaBatch) -> None:
        rows = {"slots": batch.slots, "positions": batch.positions, "rows": len(x)}
        self._for_each_number("keep_rows", x, x=x, ring=ring, length=ring.shape[1], **rows)

    def linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None) -> Tensor:
        return self._multiply(Product(matrix, bias), x)

    def gated_linear(self, x: Tensor, matrix: Tensor, bias: Tensor | None, gating: Gating = SILU) -> Tensor:
        return self._multiply(Product(matrix, bias, gated=True, gating=gating), x)

    def logits(self, x: Tensor, matrix: Tensor | Composite, batch: CudaBatch) -> Tensor:
        out, width = batch.logits, matrix.rows if isinstance(matrix, Composite) else len(matrix)
        if out.shape[1] != width:  # These are one tensor-parallel rank's.
            out = out.new_empty((len(out), width))
        operands = Operands(x, out, batch.sampled_rows)
        if isinstance(matrix, Composite):
            return self.multiply(matrix, None, operands, None)
        return self.linears.multiply(Product(matrix, to_float=True), operands)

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

    def sample(self, logits: Tensor, batch: CudaBatch) -> Tensor:
        rows, width = logits.shape
        results = logits.new_zeros((rows, batch.layout.result_width), dtype=torch.int32)
        common = {"results": results, "sampled_rows": batch.sampled_rows, **batch.token_places}
        self._library.get(self._sampling, "sample", REDUCE_BYTES + 4 * MAX_LOGIT_BIASES)(
            rows, block_threads(width, 16), scratch=torch.empty_like(logits), logits=logits, width=width, **common
        )
        self._library.get(self._sampling, "append_tokens")(ceil_div(rows, 32), 32, rows=rows, **common)
        return results

    def _embed(self, batch: CudaBatch, width: int, **arguments: object) -> Tensor:
        out = batch.table.new_empty((len(batch.slots), width), dtype=torch.float32)
        self._library.get(self._rowwise, "embed")(
            len(out),
            row_threads(width),
            out=out,
            width=width,
            features=batch.feature_rows,
            **batch.token_places,
            **{"embedding": None, "codes": None, "scales": None, "group": 0, "first_column": 0} | arguments,
        )
        return out

    def _norm(self, out: Tensor, residual: Tensor | None, x: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        rows, width = out.numel() // len(weight), len(weight)
        self._library.get(self._rowwise, "add_norm", REDUCE_BYTES)(
            rows, row_threads(width), out=out, residual=residual, x=x, weight=weight, width=width, eps=eps
        )
        return out

    def _change(self, kernel: str, rows: Tensor, **arguments: object) -> None:
        elements, floats = (None, rows) if rows.dtype is torch.float32 else (rows, None)
        self._for_each_number(kernel, rows, elements=elements, floats=floats, **arguments)

    def _for_each_number(self, kernel: str, rows: Tensor, /, **arguments: object) -> None:
        grid = len(rows), ceil_div(rows.shape[1], _NORM_THREADS)
        self._library.get(self._rowwise, kernel)(grid, _NORM_THREADS, width=rows.shape[1], **arguments)

    def _multiply(self, product: Product, x: Tensor) -> Tensor:
        return self.linears.multiply(product, Operands(x, self.linears.new_output(product, len(x))))
