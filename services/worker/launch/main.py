"""The entry point of `tokenyard worker`, which is also what `tokenyard serve` starts for each replica.

cli/main.py parses the flags, and supervision/service_process.py calls `run_worker` on a thread. From here:

- With one rank, this process runs the checks, loads the model (startup/) and serves it (serving/service.py).
- With several, it runs the checks and becomes their parent (machine.py). Each rank loads its share of the model in a
  process of its own (rank.py), and rank 0 serves.
"""

from ...common.errors import as_notice
from ...common.lifecycle.reporter import Reporter
from ...common.settings.parallel import ParallelSettings, refusal
from ...common.settings.worker import WorkerServiceSettings, WorkerSettings
from ..parallel.group import Group, LocalRank
from ..serving.service import serve_model
from ..startup.build_engine import LoadedModel, build_engine
from ..startup.description import Description
from ..startup.preflight import preflight
from .machine import Machine


def run_worker(
    model: str, where: WorkerServiceSettings, settings: WorkerSettings, parallel: ParallelSettings, reporter: Reporter
) -> None:
    parallel = parallel.resolved()
    if parallel.data_parallel_size > 1 and parallel.data_parallel_rank is None:
        fix = "use tokenyard serve, or start a worker for each replica, with --data-parallel-rank"
        raise refusal(f"cannot use -dp {parallel.data_parallel_size} here", "a worker is one replica", fix)

    def check(reporter: Reporter) -> Description:
        found = preflight(model, settings, parallel, reporter, is_starting=True)
        for warning in found.problems.warnings:
            reporter.notice(as_notice(warning), "warning")
        found.problems.raise_any()
        assert found.described
        if found.described.notice:
            reporter.notice(found.described.notice)
        return found.described

    def load_alone() -> LoadedModel:
        local_rank = LocalRank(parallel.data_parallel_rank or 0, parallel.data_parallel_size)
        return build_engine(check(reporter), reporter, Group(local_rank))

    if parallel.ranks == 1 and parallel.nnodes == 1:
        serve_model(load_alone, where, reporter, model)
    else:
        Machine(check, where, settings, parallel, reporter).run()
