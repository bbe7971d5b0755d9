"""Attention and the rotation before it, as launches of our kernels."""

import itertools

import torch
from torch import Tensor

from ....common.units import ceil_div
from ..dtypes import DType
from ..ops import AttentionParams
from ..reference.cache import TorchCache
from .attention_work import Appetite, Appetites
from .batch import CudaBatch
from .gpu import Gpu
from .launch import Library
from .programs import AttentionShape, HeadShape, attention_shapes, program

_HEADS_PER_BLOCK, _HEAD_LANES = 16, 8  # Of the rotation.
_WARPS_AT_ONCE = 8  # On a multiprocessor, when each thread has all the registers that it can.
_RESERVED_SHARED_BYTES = 1024  # The driver keeps them beside each block's own.
_NARROW_PASSES = 2  # Up to this many of its units may read the same keys. Beyond that, the wide kernel is quicker.


class AttentionOps:
    def __init__(self, gpu: Gpu, library: Library, dtype: DType) -> None:
        self._gpu, self._library, self._dtype = gpu, library, dtype
        self._rowwise = program("rowwise.cu", dtype)
        self._head_starts: dict[tuple[int, ...], Tensor] = {}
        self._counters: list[Tensor] = []  # The last is the largest. Graphs may still use the others.
        self.appetites = Appetites()  # Those of the first layer that it has run.
        self.largest_part_bytes = 0  # Of one token, in any layer so far.

    def rotate_and_store(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> None:
        self._library.get(self._rowwise, "rotate_and_store")(
            (len(qkv), ceil_div(attention.heads + attention.kv_heads, _HEADS_PER_BLOCK)),
            _HEAD_LANES * _HEADS_PER_BLOCK,
            slots=batch.slots,
            positions=batch.positions,
            head_size=attention.head_size,
            **_operands(qkv, attention, cache, cache.pages[:, 0], cache.pages[:, 1], batch),
        )

    def attend(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> Tensor:
        return self.attend_to(qkv, attention, cache, cache.pages[:, 0], cache.pages[:, 1], batch)

    def store_and_attend(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> Tensor:
        """In one launch, if there is only the narrow kernel. Its items then read no new keys but their own."""
        if not (fuses := batch.attention.wide is None):
            self.rotate_and_store(qkv, attention, cache, batch)
        return self.attend_to(qkv, attention, cache, cache.pages[:, 0], cache.pages[:, 1], batch, rotates=fuses)

    def attend_to(
        self,
        qkv: Tensor,
        attention: AttentionParams,
        cache: TorchCache,
        keys: Tensor,
        values: Tensor,
        batch: CudaBatch,
        rotates: bool = False,
    ) -> Tensor:
        """`keys` and `values` are views of the cache, [blocks, KV heads, BLOCK_SIZE, width], of any two widths."""
        head, heads, lists = (
            HeadShape(keys.shape[3], values.shape[3], values.stride(2)),
            attention.heads,
            batch.attention,
        )
        narrow, wide = attention_shapes(head, self._gpu.shared_bytes)
        group = max(end - start for start, end in itertools.pairwise(attention.head_starts))
        if not self._head_starts:
            self.appetites = Appetites(
                self._appetite(narrow, _NARROW_PASSES, group, attention), self._appetite(wide, 1, group, attention)
            )
        self.largest_part_bytes = max(self.largest_part_bytes, 4 * heads * head.bands * head.part_width)
        out = qkv.new_empty((len(qkv), heads * head.value))
        parts = qkv.new_empty((lists.parts * heads * head.bands, head.part_width), dtype=torch.float32)

        def launch(shape: AttentionShape, work: Tensor) -> None:
            self._library.get(shape.program(self._dtype), "attend", shape.shared_bytes)(
                blocks := self._blocks_at_once(shape),
                32 * shape.warps,
                out=out,
                parts=parts,
                carried=parts.new_empty((blocks * shape.rows, head.part_width)),
                counters=self._zeroed_counters(1 + len(qkv) * heads * head.bands),
                work=work,
                head_starts=self._on_device(attention.head_starts),
                rotates=rotates,
                row_width=qkv.shape[1],
                largest_group=group,
                window=attention.window,
                scale=attention.scale or head.key**-0.5,
                **_operands(qkv, attention, cache, keys, values, batch),
            )

        if lists.wide is not None:
            launch(wide, lists.wide)
        if lists.merges is not None:
            blocks = _WARPS_AT_ONCE * self._gpu.multiprocessors
            self._library.get(wide.program(self._dtype), "merge_parts")(
                blocks, 32, out=out, parts=parts, work=lists.merges, heads=heads, window=attention.window
            )
        if lists.narrow is not None:
            launch(narrow, lists.narrow)
        return out

    def _blocks_at_once(self, shape: AttentionShape) -> int:
        fitting = (self._gpu.shared_bytes + _RESERVED_SHARED_BYTES) // (shape.shared_bytes + _RESERVED_SHARED_BYTES)
        return self._gpu.multiprocessors * min(fitting, _WARPS_AT_ONCE // shape.warps)

    def _appetite(self, shape: AttentionShape, passes: int, group: int, attention: AttentionParams) -> Appetite:
        units = attention.kv_heads * shape.head.bands
        return Appetite(max(1, passes * shape.rows // group), ceil_div(self._blocks_at_once(shape), units))

    def _on_device(self, head_starts: tuple[int, ...]) -> Tensor:
        if head_starts not in self._head_starts:
            self._head_starts[head_starts] = torch.tensor(head_starts, dtype=torch.int32, device=self._gpu.place)
        return self._head_starts[head_starts]

    def _zeroed_counters(self, count: int) -> Tensor:
        """Each launch leaves them at 0 again."""
        if not self._counters or len(self._counters[-1]) < count:
            self._counters.append(torch.zeros(2 * count, dtype=torch.int32, device=self._gpu.place))
        return self._counters[-1]


def _operands(
    qkv: Tensor, attention: AttentionParams, cache: TorchCache, keys: Tensor, values: Tensor, batch: CudaBatch
) -> dict[str, object]:
    """Those that both kernels take."""
    return {
        "qkv": qkv,
        "keys": keys[0, 0, 0],
        "values": values[0, 0, 0],
        "table": batch,
        "block_stride": keys.stride(0),
        "blocks_offset": batch.layout.blocks_of(cache.group) - batch.layout.blocks,
        "heads": attention.heads,
        "kv_heads": attention.kv_heads,
        "rotary_table": attention.rotary_table,
        "rotary_size": attention.rotary_size,
        "q_norm": attention.q_norm,
        "k_norm": attention.k_norm,
        "eps": attention.norm_eps,
    }
