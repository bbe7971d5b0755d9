"""What a loaded worker says about itself: its `WorkerInfo` for routers, and a one-line summary for the log."""

from ...common.settings.speculation import NGRAM
from ...common.units import format_bytes
from ...protocol import inference_pb2, worker_pb2
from ..backends.interface import Backend
from ..cache.spec import BLOCK_SIZE
from ..models.image_encoder import ImageEncoder
from ..models.interface import RankAssignment
from ..parallel.group import Group
from . import fingerprint
from .description import Description
from .memory_plan import CacheSize, MemoryPlan


def describe_worker(
    described: Description,
    group: Group,
    backend: Backend,
    memory: MemoryPlan,
    digests: dict[str, str],
    encoder: ImageEncoder | None,
    length: int,
) -> worker_pb2.WorkerInfo:
    """Every rank must call it. `digests` are those of the weights, and `length` is the context's."""
    settings, assignment = described.settings, memory.assignments[group.rank]
    identities, labels = zip(*group.gather([backend.identity, backend.label]), strict=True)
    terms = {
        "arithmetic": fingerprint.ARITHMETIC_REVISION,
        "weights": digests,
        "type": described.load_plan.dtype.name,
        "model": described.load_plan.identity(assignment, length),
        # A pipeline changes no bit, unless its stages run on different kernels.
        "kernels": identities[0] if len(set(identities)) == 1 else [identities, assignment.partition],
        "tower's kernels": encoder and encoder.identity,
        "tensor ranks": assignment.tp_size,
        "sums in any order": assignment.tp_size > 2 and not settings.reproducible,
        "pooling": described.pooling and described.pooling.fingerprint_terms,
    }
    about = inference_pb2.GetModelInfoResponse(
        names=settings.served_model_name or [described.source.name],
        architecture=described.model.name,
        max_model_len=length,
        vocab_size=described.model.vocab_size,
        dtype=described.load_plan.dtype.name,
        backend=" and ".join(dict.fromkeys(labels)),
        fingerprint=fingerprint.digest(terms),
        tasks=described.pooling.tasks if described.pooling else ["generate"],
    )
    if pooling := described.pooling:
        about.labels.extend(pooling.labels)
        about.dimensions = 0 if pooling.labels else memory.footprints[group.rank].pooled_width
    return worker_pb2.WorkerInfo(
        model=about,
        block_size=BLOCK_SIZE,
        eos_token_ids=described.generation.eos_ids,
        default_sampling=described.generation.default_sampling,
        weights=fingerprint.digest(digests),
        shares_constraints=True,
        needs_snapshots=bool(memory.cache_groups.state_blocks),
        max_logprobs=settings.max_logprobs,
        max_new_tokens=described.generation.max_new_tokens,
        input_format=pooling.input_format if pooling else None,
        loads_adapters=bool(settings.allowed_lora_sources),
    )


def describe_blocks(info: worker_pb2.WorkerInfo, memory: MemoryPlan, block_bytes: list[int]) -> None:
    """Add what routers need to plan transfers. Two workers can exchange blocks if their `block_format` is the same."""
    groups, layers = memory.cache_groups, [each.caches for each in memory.footprints]
    terms = {"model": info.model.fingerprint, "layers": layers, "sizes": block_bytes, "windows": groups.windows}
    info.block_format = fingerprint.digest(terms)
    in_windows = sum(groups.windows) // BLOCK_SIZE
    info.bytes_per_token = max(block_bytes) * groups.windows.count(0) // BLOCK_SIZE
    info.bytes_per_prefix = max(block_bytes) * (in_windows + groups.state_blocks)


def summarize(
    described: Description,
    group: Group,
    memory: MemoryPlan,
    cache: CacheSize,
    backends: str,
    host_tier_bytes: int,
    draft_model: str,
) -> str:
    plan, options = described.load_plan, described.settings.speculation
    kind_of_cache = "an FP8" if described.settings.kv_cache_dtype == "fp8" else "a"
    facts = [
        f"{format_bytes(plan.footprint(RankAssignment()).weight_bytes)} of {plan.types} weights on {backends}",
        _describe_ranks(group, memory.assignments[group.rank]),
        f"a context of {cache.length:,} tokens",
        f"{kind_of_cache} KV cache for {cache.tokens:,}" if memory.has_cache else "",
        f"a host tier of {format_bytes(host_tier_bytes)}" if host_tier_bytes else "",
        str(described.adapter_room or ""),
    ]
    source = draft_model or ("its MTP layer" if plan.has_mtp else "")
    if options and (source or options.method == NGRAM):
        facts.append(f"up to {options.draft_tokens} draft tokens a step from {source or 'n-gram lookup'}")
    return "; ".join(filter(None, facts))


def _describe_ranks(group: Group, assignment: RankAssignment) -> str:
    layout = group.layout
    if layout.ranks == 1:
        return ""
    words = [f"{layout.tp_size} tensor-parallel ranks"] * (layout.tp_size > 1)
    words += [f"{layout.stages} stages of {','.join(map(str, assignment.partition))} layers"] * (layout.stages > 1)
    machines = f" on {layout.machines} machines" * (layout.machines > 1)
    return f"{' in each of '.join(words)}{machines}, over {group.transport}"
