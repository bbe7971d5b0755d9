"""How long a context, and how large a KV cache, the settings and the machine allow."""

from ..common.errors import Diagnosis
from ..common.reporter import Reporter
from ..common.settings import WorkerSettings
from ..common.units import ceil_div, format_bytes
from .backends.interface import Memory
from .engine.block_pool import BLOCK_SIZE

_USUAL_CPU_CACHE = 4 << 30
_USUAL_GPU_SHARE = 0.9
_LARGE_GPU = 70 << 30
_LIMITS = {"max_num_seqs": 1 << 14, "max_num_batched_tokens": 1 << 18}


def check_settings(settings: WorkerSettings, model_limit: int) -> None:
    """Refuse what no amount of memory would make possible."""
    if settings.max_model_len is not None and not 2 <= settings.max_model_len <= model_limit:
        raise _refusal(
            f"--max-model-len {settings.max_model_len} is out of range",
            f"config.json gives this model positions for {model_limit} tokens, and a prompt and an answer take 2",
            f"give a value from 2 to {model_limit}, or leave it out",
        )
    for name, limit in _LIMITS.items():
        if (value := getattr(settings, name) or 0) > limit:
            raise _refusal(f"--{name.replace('_', '-')} {value} is too large", f"the limit is {limit}", "lower it")
    if settings.kv_cache_memory_bytes and settings.num_gpu_blocks_override:
        error = "--kv-cache-memory-bytes and --num-gpu-blocks-override were both given"
        raise _refusal(error, "each sets the size of the KV cache", "leave one out")


def step_tokens(settings: WorkerSettings, memory: Memory, on_gpu: bool) -> int:
    return settings.max_num_batched_tokens or (512 if not on_gpu else 8192 if memory.total >= _LARGE_GPU else 2048)


def memory_budget(settings: WorkerSettings, memory: Memory, on_gpu: bool) -> int:
    """How much the worker may take, all told."""
    if (share := settings.gpu_memory_utilization) is None:
        sized = settings.kv_cache_memory_bytes or settings.num_gpu_blocks_override
        return int(memory.available * _USUAL_GPU_SHARE) if on_gpu and not sized else memory.available
    asked = int(memory.total * share)
    if on_gpu and asked > memory.available:
        raise _refusal(
            f"--gpu-memory-utilization {share} asks for more than is free",
            f"that is {format_bytes(asked)}, and {format_bytes(memory.available)} of the GPU's "
            f"{format_bytes(memory.total)} is free",
            "end the other programs that use it (nvidia-smi lists them), lower the flag, or leave it out",
        )
    return min(asked, memory.available)


def memory_after(what: str, taken: int, budget: int, memory: Memory) -> int:
    """What is left of the budget after `what`, which is a plural."""
    if taken >= budget:
        limited = budget < memory.available
        allowed = f", of which --gpu-memory-utilization allows {format_bytes(budget)}" if limited else ""
        raise _refusal(
            f"{what} do not fit in memory",
            f"they take {format_bytes(taken)}, and {format_bytes(memory.available)} is available{allowed}",
            "raise --gpu-memory-utilization, or lower --max-num-batched-tokens and --max-num-seqs"
            if taken < memory.available
            else "free some memory, use more GPUs or machines with -tp or -pp, or use a 16-bit --dtype",
        )
    return budget - taken


def default_cache(settings: WorkerSettings, model_limit: int, block_bytes: int, free: int, on_gpu: bool) -> int:
    one_sequence = ceil_div(settings.max_model_len or model_limit, BLOCK_SIZE) * block_bytes
    useful = one_sequence * settings.max_num_seqs * 16
    if on_gpu:
        return min(free, useful)
    # A length that the user asked for may take more than the usual half.
    room = max(free // 2, min(free, one_sequence)) if settings.max_model_len else free // 2
    return min(max(_USUAL_CPU_CACHE, one_sequence), room, useful)


def count_blocks(settings: WorkerSettings, block_bytes: int, default_bytes: int, free: int) -> int:
    blocks = settings.num_gpu_blocks_override or (settings.kv_cache_memory_bytes or default_bytes) // block_bytes
    if blocks * block_bytes > free:
        because = f"it would take {format_bytes(blocks * block_bytes)}, and the model leaves {format_bytes(free)}"
        raise _refusal("the KV cache does not fit in memory", because, "ask for a smaller one")
    return blocks


def fit_context(settings: WorkerSettings, model_limit: int, blocks: int, block_bytes: int, reporter: Reporter) -> int:
    """The cache always holds one sequence of the greatest length: the scheduler relies on that."""
    length, tokens = settings.max_model_len or model_limit, blocks * BLOCK_SIZE
    size = format_bytes(blocks * block_bytes)
    if tokens < length and (settings.max_model_len or not blocks):
        needed = format_bytes(ceil_div(length, BLOCK_SIZE) * block_bytes)
        raise _refusal(
            f"the KV cache cannot hold one sequence of {length} tokens",
            f"that takes {needed}, and the cache has {size}, for {tokens} tokens",
            "lower --max-model-len, or give the cache more, by --gpu-memory-utilization or --kv-cache-memory-bytes",
        )
    if tokens < length:
        reporter.notice(
            f"The context is {tokens} tokens, not the model's {length}: a KV cache of {size} holds no more."
        )
    return min(length, tokens)


def _refusal(error: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(error, where="planning memory and lengths", because=because, fix=fix)
