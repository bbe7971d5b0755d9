"""Programs that stand for all that the CUDA back end may compile, since group and head sizes have no end."""

from tokenyard.worker.backends.composite import Code
from tokenyard.worker.backends.cuda import programs
from tokenyard.worker.backends.cuda.programs import HeadShape, WeightFormat

SHARED_BYTES = {"sm_80": 163 << 10, "sm_90": 227 << 10}
HEADS = [HeadShape(size, size, size) for size in (64, 128, 256)] + [
    HeadShape(576, 512, 576),
    HeadShape(128, 128, 128, True),
    HeadShape(256, 256, 256, sees_whole_images=True),
    HeadShape(128, 128, 128, True, has_mrope=True),
]


def sample_programs(dtype, architecture):
    """Small groups take the most registers."""
    formats = [WeightFormat(), *(WeightFormat(code, 16 if code is Code.FLOAT4 else 32) for code in Code)]
    shapes = [shape for head in HEADS for shape in programs.attention_shapes(head, SHARED_BYTES[architecture])]
    return [
        *(shape.program(dtype) for shape in shapes),
        *(tile.program(dtype) for each in formats for tile in each.tiles),
        *(programs.program(name, dtype) for name in ("rowwise.cu", "sampling.cu", "experts.cu")),
        *(programs.program(name, dtype) for name in ("encoders.cu", "adapters.cu")),
        *(programs.encoder_attention_program(dtype, size) for size in (32, 64, 128)),
        *(programs.expand_program(dtype, code) for code in Code),
        *(programs.store_program(dtype, is_fp8) for is_fp8 in (False, True)),
        programs.store_program(dtype, False, has_mrope=True),
        programs.recurrence_program(dtype, 128),
        programs.peer_sum_program(dtype),
    ]
