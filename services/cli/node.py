"""`tokenyard worker`: one machine's part of a replica."""

from ..common.parallel_settings import ParallelSettings
from ..common.reporter import Reporter
from ..common.settings import ServiceSettings, WorkerSettings
from ..worker.assembly import load_model
from ..worker.service import serve_model


def run_worker(
    model: str, where: ServiceSettings, settings: WorkerSettings, parallel: ParallelSettings, reporter: Reporter
) -> None:
    serve_model(lambda: load_model(model, settings, reporter), where, reporter, model)
