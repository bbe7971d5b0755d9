"""`tokenyard worker`: one machine's part of a replica. One rank runs in this process, and several as its children."""

from ..common.parallel_settings import ParallelSettings, refusal
from ..common.reporter import Reporter
from ..common.settings import ServiceSettings, WorkerSettings
from ..common.sources import open_source
from ..worker.assembly import LoadedModel, load_model
from ..worker.backends import count_gpus, need_torch
from ..worker.description import Description, describe
from ..worker.parallel.group import Group, Seat
from ..worker.parallel.layout import check_layout
from ..worker.service import serve_model
from .machine import Machine


def run_worker(
    model: str, where: ServiceSettings, settings: WorkerSettings, parallel: ParallelSettings, reporter: Reporter
) -> None:
    parallel = parallel.resolved()
    if parallel.data_parallel_size > 1 and parallel.data_parallel_rank is None:
        fix = "use tokenyard serve, or start a worker for each replica, with --data-parallel-rank"
        raise refusal(f"cannot use -dp {parallel.data_parallel_size} here", "a worker is one replica", fix)

    def check(reporter: Reporter) -> Description:
        described = describe(open_source(model, reporter, settings), settings)
        if described.notice:
            reporter.notice(described.notice)
        check_layout(described.model, parallel, count_gpus(settings))
        return described

    def load_alone() -> LoadedModel:
        seat = Seat(parallel.data_parallel_rank or 0, parallel.data_parallel_size)
        return load_model(model, settings, reporter, Group(seat), check(reporter).source)

    if parallel.ranks == 1 and parallel.nnodes == 1:
        serve_model(load_alone, where, reporter, model)
    else:
        need_torch("several ranks")
        Machine(check, where, settings, parallel, reporter).run()
