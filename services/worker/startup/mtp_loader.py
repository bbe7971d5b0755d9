"""What an MTP layer needs beside the model's own weights and cache: a runner for its draft steps."""

from collections.abc import Sequence
from dataclasses import replace

from ..backends.interface import Backend, Forward, StepLimits
from ..backends.ops import Activations, Batch, LayerCache
from ..backends.step_arrays import no_results
from ..engine.step import Runner
from ..parallel.group import Group
from ..speculation.mtp import RunnerWithMtp


def draft_limits(limits: StepLimits, sequences: int) -> StepLimits:
    """A draft step has one token for each sequence."""
    return StepLimits(sequences, sequences, replace(limits.layout, state_blocks=0))


def runner_bytes(limits: StepLimits) -> int:
    """On a GPU: its slot table, its logits and the sampler's scratch."""
    return 4 * limits.sequences * (limits.layout.width + 2 * limits.layout.vocab_size)


def in_one_pass(forward: Forward, draft: Forward | None) -> Forward:
    """For a GPU's warm-up, which tests and tunes every kernel that it sees."""

    def both(batch: Batch, caches: Sequence[LayerCache]) -> Activations:
        if draft:
            draft(batch, caches)
        return forward(batch, caches)

    return both


def with_mtp(
    runner: Runner,
    draft: Forward | None,
    caches: Sequence[LayerCache],
    limits: StepLimits,
    backend: Backend,
    group: Group,
) -> Runner:
    """Draft steps follow each other without the host, so even a pipeline's last stage shares their tokens."""
    role, backend.role = backend.role, backend.role._replace(share_tokens=group.share_tokens)
    mtp = backend.new_runner(draft, caches, limits) if draft else None
    backend.role = role
    return RunnerWithMtp(runner, mtp, no_results(limits.layout.result_width))
