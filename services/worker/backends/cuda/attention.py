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
from .programs import AttentionShape, HeadShape, attention_shapes, store_program

_HEADS_PER_BLOCK, _HEAD_LANES = 16, 8  # Of the rotation.
_LATENT_WARPS = 4  # In a block that stores latents.
_WARPS_AT_ONCE = 8  # On a multiprocessor, when each thread has all the registers that it can.
_RESERVED_SHARED_BYTES = 1024  # The driver keeps them beside each block's own.
_NARROW_PASSES = 2  # Up to this many of its units may read the same keys. Beyond that, the wide kernel is quicker.


class AttentionOps:
    def __init__(self, gpu: Gpu, library: Library, dtype: DType) -> None:
        self._gpu, self._library, self._dtype = gpu, library, dtype
        self._head_starts: dict[tuple[int, ...], Tensor] = {}
        self._counters: list[Tensor] = []  # The last is the largest. Graphs may still use the others.
        self.appetites = Appetites()  # Those of the first layer that it has run.
        self.largest_part_bytes = 0  # Of one token, in any layer so far.

    def rotate_and_store(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> None:
        program = store_program(self._dtype, cache.is_fp8, attention.rotary_axes is not None)
        self._library.get(program, "rotate_and_store")(
            (len(qkv), ceil_div(attention.heads + attention.kv_heads * attention.stores, _HEADS_PER_BLOCK)),
            _HEAD_LANES * _HEADS_PER_BLOCK,
            slots=batch.slots,
            positions=batch.positions,
            head_size=attention.head_size,
            **_operands(qkv, attention, cache, batch),
        )

    def store_latents(
        self,
        queries: Tensor,
        unfolded: Tensor,
        latents: Tensor,
        attention: AttentionParams,
        cache: TorchCache,
        batch: CudaBatch,
    ) -> None:
        self._library.get(store_program(self._dtype, cache.is_fp8), "store_latents")(
            (len(queries), ceil_div(attention.heads + 1, _LATENT_WARPS)),
            32 * _LATENT_WARPS,
            queries=queries,
            unfolded=unfolded,
            latents=latents,
            slots=batch.slots,
            positions=batch.positions,
            head_size=attention.head_size,
            unfolded_size=unfolded.shape[1] // attention.heads,
            is_interleaved=attention.is_interleaved,
            **_key_operands(attention, cache, batch),
        )

    def store_and_attend(self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> Tensor:
        """In one launch, if there is only the narrow kernel. Its items then read no new keys but their own."""
        if not (fuses := batch.attention.wide is None):
            self.rotate_and_store(qkv, attention, cache, batch)
        return self.attend(qkv, attention, cache, batch, rotates=fuses)

    def attend(
        self, qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch, rotates: bool = False
    ) -> Tensor:
        for_images = attention.rotary_axes is not None, attention.sees_whole_images
        head = HeadShape(attention.head_size, attention.value_size, attention.head_size, cache.is_fp8, *for_images)
        heads, lists, head_starts = attention.heads, batch.attention, self._on_device(attention.head_starts)
        narrow, wide = attention_shapes(head, self._gpu.shared_bytes)
        group = max(end - start for start, end in itertools.pairwise(attention.head_starts))
        if self.appetites == Appetites():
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
                head_starts=head_starts,
                sinks=attention.sinks,
                rotates=rotates,
                row_width=qkv.shape[1],
                largest_group=group,
                window=attention.kernel_window,
                scale=attention.scale or head.key**-0.5,
                **_operands(qkv, attention, cache, batch),
            )

        if lists.wide is not None:
            launch(wide, lists.wide)
        if lists.merges is not None:
            blocks = _WARPS_AT_ONCE * self._gpu.multiprocessors
            self._library.get(wide.program(self._dtype), "merge_parts")(
                blocks,
                32,
                out=out,
                parts=parts,
                work=lists.merges,
                head_starts=head_starts,
                cache_scales=attention.cache_scales,
                sinks=attention.sinks,
                heads=heads,
                kv_heads=attention.kv_heads,
                window=attention.kernel_window,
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


def _key_operands(attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> dict[str, object]:
    """Those of every kernel that may write keys."""
    return {
        "keys": cache.pages[0, 0, 0, 0],
        "table": batch,
        "block_stride": cache.pages.stride(0),
        "blocks_offset": batch.layout.blocks_of(cache.group) - batch.layout.blocks,
        "heads": attention.heads,
        "rotary_table": attention.rotary_table,
        "rotary_size": attention.rotary_size,
        "k_norm": attention.k_norm,
        "cache_scales": attention.cache_scales,
        "eps": attention.norm_eps,
    }


def _operands(qkv: Tensor, attention: AttentionParams, cache: TorchCache, batch: CudaBatch) -> dict[str, object]:
    """Those that `rotate_and_store` and `attend` both take."""
    return _key_operands(attention, cache, batch) | {
        "qkv": qkv,
        "values": cache.pages[0, -1, 0, 0],
        "kv_heads": attention.kv_heads,
        "q_norm": attention.q_norm,
        "query_scales": attention.query_scales,
        "pair_distance": attention.second_half,
        "norms_values": attention.norms_values,
        "stores": attention.stores,
        "rotary_axes": attention.rotary_axes,
        "image_rows": batch.image_rows,
    }
