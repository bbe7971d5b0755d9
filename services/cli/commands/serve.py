"""`tokenyard serve`: runs `tokenyard worker`, `tokenyard tokenizer` and `tokenyard router` under a supervisor.

This file only turns its settings into their command lines. Each child goes through cli/main.py to its own entry point:
worker/launch/main.py, tokenizer/service.py or router/service.py.
"""

import contextlib
import dataclasses
import os
import sys

from ...common.errors import Problems
from ...common.settings.parallel import ParallelSettings
from ...common.settings.router import RouterSettings
from ...common.settings.tokenizer import TokenizerSettings
from ...common.settings.worker import WorkerSettings
from ...protocol import report_pb2
from ...supervision.children.launching import python_command
from ...supervision.console.display import open_display
from ...supervision.supervisor import Arguments, Supervisor
from ..arguments.flags import to_arguments
from .serve_checks import check_router, check_tokenizer_flags


def serve(
    model: str, router: RouterSettings, worker: WorkerSettings, parallel: ParallelSettings, tokenizer: TokenizerSettings
) -> None:
    def service_arguments(*own: str) -> Arguments:
        return lambda ports: [f"--model={model}", *own, *_flags(router.for_service(ports.grpc_port))]

    def worker_arguments(replica: ParallelSettings) -> Arguments:
        # A worker is replaced only once it has exited, so it gets no longer to drain than the router does.
        return service_arguments(*_flags(worker, replica), f"--shutdown-timeout={router.shutdown_timeout}")

    parallel = parallel.resolved()
    if parallel.node_rank:  # Only machine 0 has a router and a tokenizer, so this process becomes the worker.
        arguments = worker_arguments(parallel)(report_pb2.Listening())
        os.execv(sys.executable, python_command("tokenyard", "worker", *arguments))
    problems, display = Problems(), open_display(router.log_format, router.log_level, "serve")
    for notice in check_tokenizer_flags(router, tokenizer, problems):
        display.say(notice)
    check_router(router, problems)  # The router itself starts only when the weights are already loading.
    problems.raise_any()
    with contextlib.closing(Supervisor(router, display, _flags)) as supervisor:
        if parallel.data_parallel_size == 1 or parallel.data_parallel_rank is not None:
            supervisor.start("worker", worker_arguments(parallel))
        else:
            for replica in range(parallel.data_parallel_size):
                own = dataclasses.replace(parallel, data_parallel_rank=replica)
                supervisor.start("worker", worker_arguments(own), replica)
        if not router.skip_tokenizer_init:
            supervisor.start("tokenizer", service_arguments(*_flags(tokenizer)))
        supervisor.run()


def _flags(*settings: object) -> list[str]:
    return [argument for each in settings for argument in to_arguments(each)]
