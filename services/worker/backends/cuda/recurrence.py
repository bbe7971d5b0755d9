"""The recurrent layers' ops, as launches of recurrence.cu."""

from torch import Tensor

from ....common.units import ceil_div
from ...cache.spec import STATE_UNIT
from ..dtypes import DType
from ..recurrence import Convolution, GatedNorm, Recurrence
from ..reference.cache import TorchCache
from .batch import CudaBatch
from .launch import Kernel, Library
from .programs import KernelError, recurrence_program

_THREADS, _COLUMN_LANES = 256, 8
_USUAL_KEY_SIZE, _MOST_KEY_SIZE = 128, 256


class RecurrentOps:
    def __init__(self, library: Library, dtype: DType) -> None:
        self._library, self._dtype = library, dtype

    def convolve(self, x: Tensor, convolution: Convolution, cache: TorchCache, batch: CudaBatch) -> Tensor:
        channels, stretches = convolution.channels, ceil_div(convolution.channels, _THREADS)
        out, weights = x.new_empty((len(x), channels)), {"weight": convolution.weight, "bias": convolution.bias}
        common = {"x": x, "width": x.shape[1], "channels": channels, "is_gated": convolution.is_gated}
        common |= _states(cache, batch)
        self._recurrent("convolve")((len(x), stretches), _THREADS, out=out, taps=convolution.taps, **weights, **common)
        self._recurrent("keep_history")((len(batch.bounds) - 1, stretches), _THREADS, bounds=batch.bounds, **common)
        return out

    def recur(self, qkv: Tensor, gates: Tensor, own: Recurrence, cache: TorchCache, batch: CudaBatch) -> Tensor:
        if own.key_size % STATE_UNIT or own.key_size > _MOST_KEY_SIZE or qkv.shape[1] % 4:
            needs = f"a multiple of {STATE_UNIT} up to {_MOST_KEY_SIZE}, and of 4 values"
            raise KernelError(f"a state has {own.key_size} keys, and the kernel needs {needs}")
        # The rows that pad a step belong to no sequence, so they hold anything.
        out, factors = qkv.new_empty((len(qkv), own.heads * own.value_size)), gates.new_empty((len(qkv), own.heads, 4))
        common = {"factors": factors, "qkv": qkv, "width": qkv.shape[1], "heads": own.heads, "key_heads": own.key_heads}
        self._recurrent("find_factors", own.key_size)(
            (len(qkv), ceil_div(own.heads * _COLUMN_LANES, _THREADS)),
            _THREADS,
            gates=gates,
            log_rate=own.log_rate,
            step_bias=own.step_bias,
            is_delta=own.skip is None,
            **common,
        )
        self._recurrent("recur", own.key_size)(
            (len(batch.bounds) - 1, own.heads * ceil_div(own.value_size, STATE_UNIT)),
            STATE_UNIT * _COLUMN_LANES,
            out=out,
            skip=own.skip,
            bounds=batch.bounds,
            value_size=own.value_size,
            **common,
            **_states(cache, batch),
        )
        return out

    def gated_norm(self, x: Tensor, gates: Tensor, norm: GatedNorm) -> None:
        grid = len(x), ceil_div(x.shape[1] // norm.size * 32, _THREADS)
        widths = {"width": x.shape[1], "gates_width": gates.shape[1], "weights": len(norm.weight)}
        self._recurrent("gated_norm")(grid, _THREADS, x=x, gates=gates, **widths, **vars(norm))

    def _recurrent(self, kernel: str, key_size: int = _USUAL_KEY_SIZE) -> Kernel:
        return self._library.get(recurrence_program(self._dtype, key_size), kernel)


def _states(cache: TorchCache, batch: CudaBatch) -> dict[str, object]:
    pages, layout = cache.pages, batch.layout
    sizes = {
        "block_stride": pages.stride(0),
        "blocks": layout.state_blocks,
        "block_units": pages.shape[1] // STATE_UNIT,
    }
    rows = {"table": batch, "slots": batch.slots, "positions": batch.positions}
    return {"memory": pages[0], "states_column": layout.states, **sizes, **rows}
