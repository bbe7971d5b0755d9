"""`tokenyard check`: runs the checks of `serve` without loading, and prints every problem and the memory plan."""

import contextlib
import queue
import sys
from collections.abc import Iterator

from ...common.errors import Diagnosis, Problems
from ...common.lifecycle.reporter import Reporter
from ...common.net.ports import check_port, rendezvous_address
from ...common.net.tracing import Tracer
from ...common.settings.parallel import ParallelSettings, refusal
from ...common.settings.router import RouterSettings
from ...common.settings.tokenizer import TokenizerSettings
from ...common.settings.worker import WorkerSettings
from ...protocol import report_pb2
from ...supervision.children.child import POLL_SECONDS, Child, Events
from ...supervision.children.launching import spawn
from ...worker.startup.hardware import Hardware, imagine_hardware
from ...worker.startup.preflight import preflight
from ..arguments.flags import to_arguments
from .check_report import print_report
from .check_settings import CheckSettings, gpu_sizes
from .serve_checks import check_router, check_tokenizer_flags


def check(
    model: str,
    router: RouterSettings,
    worker: WorkerSettings,
    parallel: ParallelSettings,
    tokenizer: TokenizerSettings,
    own: CheckSettings,
    notices: list[str],
) -> None:
    problems = Problems()
    parallel = problems.attempt(parallel.resolved) or ParallelSettings(nnodes=1, node_rank=0)
    layout_is_known = not problems.errors
    elsewhere = _imagined(own.plan_for, parallel, worker, problems) if own.plan_for else None
    has_tokenizer = not (router.skip_tokenizer_init or parallel.node_rank)
    with contextlib.ExitStack() as stack:
        if has_tokenizer:
            verdict = stack.enter_context(_tokenizer(model, tokenizer, router.hang_timeout))
        found = preflight(model, worker, parallel, Reporter(lambda _: None), elsewhere, plans=layout_is_known)
        problems.errors += found.problems.errors
        problems.warnings += found.problems.warnings
        # If the model cannot be opened, its tokenizer would only repeat that.
        if has_tokenizer and (found.source or tokenizer.tokenizer):
            with problems.noting():
                notices.extend(verdict)
    notices += check_tokenizer_flags(router, tokenizer, problems)
    if not own.plan_for:
        problems.attempt(Tracer, "check", router.otlp_traces_endpoint)
    if not own.plan_for and not parallel.node_rank:
        check_router(router, problems)
        if parallel.ranks > 1:
            problems.attempt(check_port, *rendezvous_address(parallel), "--master-port")
    print_report(model, found, parallel, problems, notices, own.json)
    sys.exit(1 if problems.errors else 0)


def _imagined(text: str, parallel: ParallelSettings, worker: WorkerSettings, problems: Problems) -> Hardware:
    sizes, machines = gpu_sizes(text), parallel.nnodes or 1
    if len(sizes) % machines:
        because = f"{machines} machines cannot share {len(sizes)} GPUs equally"
        problems.add(refusal(f"cannot use --plan-for {text}", because, "name the GPUs of all the machines"))
    if "cpu" in (worker.device, worker.backend) or worker.cpu_threads:
        because = "it plans for GPUs, and another flag asks for the CPU"
        problems.add(refusal(f"cannot use --plan-for {text}", because, "leave one of them out"))
    return imagine_hardware(sizes, text, machines)


@contextlib.contextmanager
def _tokenizer(model: str, settings: TokenizerSettings, hang_timeout: float) -> Iterator[Iterator[str]]:
    """Start a real tokenizer while the rest is checked. The result yields its notices, or raises."""
    events: Events = queue.Queue()
    child = Child("tokenizer", events, spawn("tokenyard", ["tokenizer", f"--model={model}", *to_arguments(settings)]))

    def next_report() -> report_pb2.Report | None:
        while not (why := child.poll(hang_timeout)):
            with contextlib.suppress(queue.Empty):
                return events.get(timeout=POLL_SECONDS)[1]
        hang = child.explain_hang(why, "--hang-timeout")
        child.kill()
        raise hang

    def verdict() -> Iterator[str]:
        while (report := next_report()) is not None:
            match report.WhichOneof("event"):
                case "notice":
                    yield report.notice
                case "diagnosis":
                    raise Diagnosis.from_proto(report.diagnosis)
                case "ready":
                    return
        raise child.explain_death()

    try:
        yield verdict()
    finally:
        child.dismiss()
        child.await_end()
