"""`tokenyard serve`: runs `tokenyard worker`, `tokenyard tokenizer` and `tokenyard router` under a supervisor.

This file only turns its settings into their command lines. Each child goes through cli/main.py to its own entry point:
worker/launch/main.py, tokenizer/service.py or router/service.py.
"""

import contextlib
import dataclasses
import functools
import os
import sys

from ...common.errors import Problems
from ...common.settings.parallel import ParallelSettings
from ...common.settings.router import RouterSettings
from ...common.settings.tokenizer import TokenizerSettings
from ...common.settings.worker import WorkerSettings
from ...protocol import report_pb2
from ...supervision.children.launching import python_command
from ...supervision.console.display import Console, open_display
from ...supervision.supervisor import Arguments, Supervisor
from ..arguments.flags import to_arguments
from .serve_checks import check_router, check_tokenizer_flags


def serve(
    model: str, router: RouterSettings, worker: WorkerSettings, parallel: ParallelSettings, tokenizer: TokenizerSettings
) -> None:
    services = Services(model, router, worker, parallel.resolved(), tokenizer)
    if services.parallel.node_rank:  # Only machine 0 has a router and a tokenizer, so this process becomes the worker.
        arguments = services.worker_arguments(services.parallel)(report_pb2.Listening())
        os.execv(sys.executable, python_command("tokenyard", "worker", *arguments))
    display = open_display(router.log_format, router.log_level, "serve")
    services.check(display)
    with contextlib.closing(
        Supervisor(router, display, to_flags, functools.partial(display.ready, router))
    ) as supervisor:
        supervisor.take_signals()
        services.run(supervisor)


@dataclasses.dataclass(frozen=True)
class Services:
    """The settings of one machine's three services. `parallel` must have been resolved."""

    model: str
    router: RouterSettings
    worker: WorkerSettings
    parallel: ParallelSettings
    tokenizer: TokenizerSettings

    def check(self, display: Console) -> None:
        problems = Problems()
        for notice in check_tokenizer_flags(self.router, self.tokenizer, problems):
            display.say(notice)
        check_router(self.router, problems)  # The router itself starts only when the weights are already loading.
        problems.raise_any()

    def run(self, supervisor: Supervisor) -> None:
        parallel = self.parallel
        if parallel.data_parallel_size == 1 or parallel.data_parallel_rank is not None:
            supervisor.start("worker", self.worker_arguments(parallel))
        else:
            for replica in range(parallel.data_parallel_size):
                own = dataclasses.replace(parallel, data_parallel_rank=replica)
                supervisor.start("worker", self.worker_arguments(own), replica)
        if not self.router.skip_tokenizer_init:
            supervisor.start("tokenizer", self._arguments(*to_flags(self.tokenizer)))
        supervisor.run()

    def worker_arguments(self, replica: ParallelSettings) -> Arguments:
        # A worker is replaced only once it has exited, so it gets no longer to drain than the router does.
        return self._arguments(*to_flags(self.worker, replica), f"--shutdown-timeout={self.router.shutdown_timeout}")

    def _arguments(self, *own: str) -> Arguments:
        return lambda ports: [f"--model={self.model}", *own, *to_flags(self.router.for_service(ports.grpc_port))]


def to_flags(*settings: object) -> list[str]:
    return [argument for each in settings for argument in to_arguments(each)]
