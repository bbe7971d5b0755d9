"""The compiled libraries: which one this processor can run, and its C interface (kernels/ops.h and program.cpp)."""

import ctypes
import importlib.util
import platform
from ctypes import POINTER, c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

from ..composite import Code
from ..dtypes import BFLOAT16, FLOAT16, FLOAT32

PANEL = 32
APPLIED_GATES, SEPARATE_GATES = 1, 2
TYPE_CODES = {FLOAT32: 0, FLOAT16: 1, BFLOAT16: 2, Code.INT4: 3, Code.INT8: 4, Code.FLOAT8: 5, Code.FLOAT4: 6}
SHORT_INT4 = 7
DIGEST_WORDS = 64

_AVX2 = {"avx2", "fma", "f16c"}
_FLAGS_NEEDED = {"avx512": _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}, "avx2": _AVX2}


def supported_instruction_sets() -> list[str]:
    """What this processor runs, best first."""
    if platform.machine() in ("aarch64", "arm64"):
        return ["neon"]
    flags = processor_flags()
    return [name for name, needed in _FLAGS_NEEDED.items() if needed <= flags]


def processor_flags() -> set[str]:
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return set(next((line for line in lines if line.startswith("flags")), "").split())
    except OSError:
        return set()


def find_library(instruction_set: str) -> Path | None:
    """None if it was not compiled at install."""
    spec = importlib.util.find_spec(f"{__package__}._{instruction_set}")
    return Path(spec.origin) if spec and spec.origin else None


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Rows(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "data count"), *_fields(c_int32, "width stride times"))


class Matrix(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int32, "outputs inputs type gated group experts"),
        ("place_bytes", c_int64),
        *_fields(c_void_p, "places orders compact"),
        ("rounds_inputs", c_int32),
    )


class FileRows(ctypes.Structure):
    _fields_ = (
        *_fields(c_int64, "offset row_bytes"),
        ("sums", c_void_p),
        *_fields(c_int32, "descriptor first_row count first_column type"),
    )


class Recipe(ctypes.Structure):
    _fields_ = (*_fields(c_int32, "code group scale_bits"), ("least_scale", c_float), ("factors", c_float * 8))


class Gating(ctypes.Structure):
    _fields_ = tuple(_fields(c_float, "slope cubic limit shift"))


class Routes(ctypes.Structure):
    _fields_ = (
        *_fields(c_int32, "experts chosen sigmoid renormalizes first_held end_held"),
        *_fields(c_void_p, "rows weights tokens starts"),
        *_fields(c_int32, "groups chosen_groups"),
        ("scale", c_float),
    )


class WideNorm(ctypes.Structure):
    _fields_ = (
        ("weight", c_void_p),
        *_fields(c_int32, "queries keys first_counted all_queries all_keys"),
        ("eps", c_float),
    )


class Batch(ctypes.Structure):
    _fields_ = (
        *_fields(c_int32, "tokens sequences sampled"),
        *_fields(c_void_p, "slots positions sequence_starts sampled_rows table"),
        *_fields(c_int32, "table_width blocks_column tokens_column result_width"),
        *_fields(c_void_p, "features image_rows"),
    )


class Attention(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "head_starts rotary_table q_norm k_norm cache"),
        ("block_stride", c_int64),
        *_fields(c_int32, "cache_type kv_heads head_size rotary_size window"),
        *_fields(c_float, "norm_eps scale"),
        *_fields(c_int32, "blocks_offset pair_distance norms_values stores latent_size is_interleaved"),
        *_fields(c_void_p, "sinks query_scales cache_scales rotary_axes"),
        ("sees_whole_images", c_int32),
    )


class States(ctypes.Structure):
    _fields_ = (("memory", c_void_p), ("block_stride", c_int64), *_fields(c_int32, "blocks block_units column"))


class Convolution(ctypes.Structure):
    _fields_ = (*_fields(c_void_p, "weight bias"), *_fields(c_int32, "channels taps is_gated"))


class Recurrence(ctypes.Structure):
    _fields_ = (*_fields(c_int32, "key_heads heads key_size value_size"), *_fields(c_void_p, "log_rate step_bias skip"))


class GatedNorm(ctypes.Structure):
    _fields_ = (("weight", c_void_p), *_fields(c_int32, "weights size gates_first"), ("eps", c_float))


class EncoderAttention(ctypes.Structure):
    _fields_ = (*_fields(c_int32, "heads head_size reach"), *_fields(c_void_p, "biases buckets"))


class AdapterStack(ctypes.Structure):
    _fields_ = (
        *_fields(c_void_p, "parts contents factors shifts down up whole"),
        *_fields(c_int32, "type part_count modules rank inputs outputs"),
    )


Callback = ctypes.CFUNCTYPE(None)


class Peers(ctypes.Structure):
    _fields_ = (*_fields(c_int32, "rank ranks capacity"), ("regions", POINTER(c_void_p)), ("wait", Callback))


def open_library(path: Path) -> ctypes.CDLL:
    """Calls release the GIL."""
    rows, matrix, batch, attention = POINTER(Rows), POINTER(Matrix), POINTER(Batch), POINTER(Attention)
    routes, norm, gating = POINTER(Routes), POINTER(WideNorm), POINTER(Gating)
    signatures: dict[str, list[Any]] = {
        "new_pool": [c_int32],
        "delete_pool": [c_void_p],
        "pool_progress": [c_void_p],
        "new_program": [],
        "delete_program": [c_void_p],
        "run_program": [c_void_p, c_void_p],
        "write_matrix_rows": [c_void_p, matrix, c_int32, c_int32, c_void_p, c_int32],
        "write_packed_matrix_rows": [c_void_p, matrix, c_int32, c_int32, c_void_p, c_void_p],
        "read_matrix_panels": [matrix, *[c_int32] * 3, POINTER(FileRows), c_int32, POINTER(c_int32)],
        "hash_matrix_rows": [c_void_p, c_void_p, c_int32, c_int32, c_int64],
        "quantize_matrix_rows": [c_void_p, POINTER(Recipe), c_void_p, *[c_int32] * 3, *[c_void_p] * 3],
        "record_embed": [c_void_p, rows, matrix, batch, c_int32, c_float, c_int32],
        "record_feature_columns": [c_void_p, rows, batch, c_int32],
        "record_add_norm": [c_void_p, rows, rows, rows, c_void_p, c_float],
        "record_norm": [c_void_p, rows, rows, c_void_p, c_void_p, c_float],
        "record_norm_runs": [c_void_p, rows, rows, c_void_p, c_int32, c_float],
        "record_add": [c_void_p, rows, rows, c_void_p],
        "record_soft_cap": [c_void_p, rows, c_float],
        "record_scale": [c_void_p, rows, c_float],
        "record_activate": [c_void_p, rows, rows, c_int32],
        "record_square_relu": [c_void_p, rows],
        "record_multiply_by_sigmoid": [c_void_p, rows, rows],
        "record_convolve": [c_void_p, rows, rows, POINTER(Convolution), POINTER(States), batch],
        "record_recur": [c_void_p, rows, rows, rows, POINTER(Recurrence), POINTER(States), batch],
        "record_gated_norm": [c_void_p, rows, rows, POINTER(GatedNorm)],
        "record_previous_rows": [c_void_p, rows, rows, c_void_p, c_int32, batch],
        "record_keep_rows": [c_void_p, rows, c_void_p, c_int32, batch],
        "record_pick_sampled": [c_void_p, rows, rows, batch],
        "record_linear": [c_void_p, rows, rows, matrix, c_void_p, routes, gating, c_int32],
        "record_per_head_linear": [c_void_p, rows, rows, matrix],
        "record_arrange": [c_void_p, rows, rows, matrix, routes, c_int32],
        "record_gate": [c_void_p, rows, rows, rows, gating],
        "record_route": [c_void_p, routes, rows, c_void_p, c_void_p],
        "record_combine": [c_void_p, rows, rows, routes, rows],
        "record_sum_squares": [c_void_p, rows, rows, norm],
        "record_normalize": [c_void_p, rows, rows, norm],
        "record_rotate_and_store": [c_void_p, rows, attention, batch],
        "record_store_latents": [c_void_p, rows, rows, rows, attention, batch],
        "record_attend": [c_void_p, rows, rows, attention, batch],
        "record_attend_all": [c_void_p, rows, rows, rows, rows, c_int32],
        "record_attend_within": [c_void_p, rows, rows, POINTER(EncoderAttention), batch],
        "record_add_positions": [c_void_p, rows, c_void_p, c_void_p, c_int32, batch],
        "record_add_layer_norm": [c_void_p, rows, rows, rows, c_void_p, c_void_p, c_float],
        "record_rotate": [c_void_p, rows, POINTER(EncoderAttention), c_void_p, batch],
        "record_pool": [c_void_p, rows, rows, c_int32, batch],
        "record_adapt": [c_void_p, rows, rows, POINTER(AdapterStack), c_int32, batch],
        "record_adapt_embedding": [c_void_p, rows, POINTER(AdapterStack), batch, c_int32, c_float],
        **{name: [POINTER(Peers)] for name in ("next_peer_buffer", "meet_peers", "peers_have_arrived")},
        "record_sum_over_peers": [c_void_p, rows, POINTER(Peers)],
        "record_sample": [c_void_p, c_void_p, rows, batch],
    }
    library = ctypes.CDLL(str(path))
    for name, arguments in signatures.items():
        function = getattr(library, name)
        function.argtypes, function.restype = arguments, c_void_p if name.startswith("new_") else None
    library.pool_progress.restype, library.peers_have_arrived.restype = c_int64, ctypes.c_bool
    library.next_peer_buffer.restype = library.read_matrix_panels.restype = c_int32
    return library
