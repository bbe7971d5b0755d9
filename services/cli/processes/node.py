"""`tokenyard worker`: one machine's part of a replica. One rank runs in this process, and several as its children."""

from ...common.errors import as_notice
from ...common.parallel_settings import ParallelSettings, refusal
from ...common.reporter import Reporter
from ...common.settings import WorkerServiceSettings, WorkerSettings
from ...worker.assembly import LoadedModel, assemble
from ...worker.description import Description
from ...worker.parallel.group import Group, Seat
from ...worker.preflight import preflight
from ...worker.service import serve_model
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
        seat = Seat(parallel.data_parallel_rank or 0, parallel.data_parallel_size)
        return assemble(check(reporter), reporter, Group(seat))

    if parallel.ranks == 1 and parallel.nnodes == 1:
        serve_model(load_alone, where, reporter, model)
    else:
        Machine(check, where, settings, parallel, reporter).run()
