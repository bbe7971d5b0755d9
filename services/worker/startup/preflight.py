"""Every check that needs no device and no weight. `check` prints what it finds, and a worker runs it first."""

import contextlib
from dataclasses import dataclass, field

from ...common.errors import Diagnosis, Problems
from ...common.lifecycle.reporter import Reporter
from ...common.packages import need
from ...common.settings.parallel import ParallelSettings, refusal
from ...common.settings.worker import WorkerSettings
from ...common.sources import ModelSource, open_source
from ..backends import check_cpu_backend
from ..models.interface import LoadPlan
from . import host_checks, memory_plan
from .adapter_loader import plan_adapters
from .description import Description, describe
from .draft_checks import describe_draft, limits_of, with_draft
from .hardware import Hardware, find_hardware
from .memory_estimate import MemoryEstimate, MemoryEstimator


@dataclass
class Findings:
    """As far as the problems let it get."""

    problems: Problems = field(default_factory=Problems)
    hardware: Hardware | None = None
    source: ModelSource | None = None
    described: Description | None = None
    load_plan: LoadPlan | None = None
    estimate: MemoryEstimate | None = None


def preflight(
    model: str,
    settings: WorkerSettings,
    parallel: ParallelSettings,
    reporter: Reporter,
    elsewhere: Hardware | None = None,
    is_starting: bool = False,
    plans: bool = True,
) -> Findings:
    """`parallel` is resolved. A worker that `is_starting` will measure, so it is refused only what is sure."""
    found = Findings()
    problems = found.problems
    hardware = found.hardware = elsewhere or problems.attempt(find_hardware, settings)
    source = found.source = problems.attempt(open_source, model, reporter, settings)
    described = problems.attempt(describe, source, settings, problems) if source else None
    draft = None if parallel.node_rank else problems.attempt(describe_draft, settings, reporter)
    reads_pickles = False
    if described:
        notices: list[str] = []
        described.on_gpu = bool(hardware and hardware.on_gpu)
        with problems.noting():
            described = with_draft(described, draft)
            notices += limits_of(described, parallel)
        with problems.noting():
            found.load_plan, reads_pickles = described.load_plan, described.reads_pickles
            notices += described.checkpoint_notices()
            notices += plan_adapters(described, reporter)
        described.notice = " ".join(filter(None, [described.notice, *notices]))
        found.described = described
        if not found.load_plan:  # The config alone still shows whether it would fit.
            with contextlib.suppress(Diagnosis):
                found.load_plan = described.plan_with(None)
    flags = Problems()  # Apart, since one that has been noted already must still prevent a plan.
    flags.attempt(memory_plan.check_settings, settings, described.model.max_length if described else None)
    if described:
        flags.attempt(described.model.check_layout, parallel, hardware.gpus if hardware else None)
    if hardware and hardware.is_here:
        _check_host(settings, parallel, hardware, flags)
    problems.warnings += flags.warnings
    problems.attempt(flags.raise_any)
    # Other machines' memory is known only once they have joined.
    can_plan = plans and not flags.errors and not (is_starting and parallel.nnodes != 1)
    if can_plan and described and found.load_plan and hardware and hardware.memories:
        estimator = MemoryEstimator(
            described.model, found.load_plan, settings, hardware, not is_starting, described.draft, reads_pickles
        )
        found.estimate = problems.attempt(estimator.estimate, parallel)
    if source and not elsewhere:
        problems.attempt(source.check_room)
    return found


def _check_host(settings: WorkerSettings, parallel: ParallelSettings, hardware: Hardware, problems: Problems) -> None:
    if not hardware.on_gpu:
        problems.attempt(check_cpu_backend, settings)
        if parallel.collectives == "nccl":
            because = "it is for GPUs, and this worker would run on the CPU"
            problems.add(refusal("cannot use --collectives nccl", because, "leave it out"))
    if parallel.ranks > 1:
        problems.attempt(need, "torch", "a model on several ranks")
    for warning in host_checks.warnings(parallel, hardware):
        problems.warn(warning)
