"""`tokenyard serve`: the same three programs that run alone, as child processes that restart, and end together."""

import contextlib
import dataclasses
import math
import os
import queue
import signal
import sys
import time
from collections.abc import Callable

from ..cli.arguments.flags import to_arguments
from ..cli.commands.serve_checks import check_router, check_tokenizer_flags
from ..common.errors import Diagnosis, Problems
from ..common.lifecycle.heartbeat import STARTING
from ..common.settings.parallel import ParallelSettings
from ..common.settings.router import PeerSettings, RouterSettings
from ..common.settings.tokenizer import TokenizerSettings
from ..common.settings.worker import WorkerSettings
from ..protocol import report_pb2
from .children.backoff import Backoff
from .children.child import PROGRAM, SECONDS_TO_STOP, Child, Events
from .children.monitor import too_slow
from .console.display import Display, open_display
from .console.log_file import LogFile

_SECONDS_FOR_OTHER_CHECKS = 20  # They take a few, unless a download is slow.
_SECONDS_BETWEEN_LOOKS = 0.1  # The kernel may hand a signal to another thread, which would not wake this one.
_SECONDS_TO_EXIT = 4  # For a service that has no work left to hand over.


def serve(
    model: str, router: RouterSettings, worker: WorkerSettings, parallel: ParallelSettings, tokenizer: TokenizerSettings
) -> None:
    parallel = parallel.resolved()

    def command_line(*settings: object) -> Callable[[report_pb2.Listening], list[str]]:
        own = [f"--model={model}", *(argument for each in settings for argument in to_arguments(each))]
        return lambda ports: [*own, *to_arguments(router.for_service(ports.grpc_port))]

    def worker_line(replica: ParallelSettings) -> Callable[[report_pb2.Listening], list[str]]:
        """Its successor starts only once it has left, so it gets no longer for that than the router does."""
        rest = command_line(worker, replica)
        return lambda ports: [*rest(ports), f"--shutdown-timeout={router.shutdown_timeout}"]

    if parallel.node_rank:  # Machine 0 has the router and the tokenizer.
        os.execv(sys.executable, [*PROGRAM, "worker", *worker_line(parallel)(report_pb2.Listening())])
    problems, display = Problems(), open_display(router.log_format, router.log_level, "serve")
    for notice in check_tokenizer_flags(router, tokenizer, problems):
        display.say(notice)
    check_router(router, problems)  # The router itself starts while the weights are read.
    problems.raise_any()
    with contextlib.closing(_Supervisor(router, display)) as supervisor:
        for name, replica in _replicas(parallel).items():
            supervisor.add(name, worker_line(replica), held=not router.skip_tokenizer_init)
        if not router.skip_tokenizer_init:
            supervisor.add("tokenizer", command_line(tokenizer))
        supervisor.run()


def _replicas(parallel: ParallelSettings) -> dict[str, ParallelSettings]:
    if parallel.data_parallel_size == 1 or parallel.data_parallel_rank is not None:
        return {"worker": parallel}
    indices = range(parallel.data_parallel_size)
    return {f"worker {index}": dataclasses.replace(parallel, data_parallel_rank=index) for index in indices}


class _Service:
    """One process after another, on the ports that the first took."""

    def __init__(
        self, name: str, arguments: Callable[[report_pb2.Listening], list[str]], events: Events, held: bool
    ) -> None:
        self.name, self._arguments, self._events = name, arguments, events
        self.ports = report_pb2.Listening()
        self.backoff = Backoff()
        self.start(held)

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.ports.grpc_port}"

    def start(self, held: bool = False) -> None:
        self.child = Child(self.name, self._arguments(self.ports), self._events, held=held)
        self.ready_at: float | None = None
        self.diagnosis: Diagnosis | None = None
        self.due_at = math.inf  # When to start the next.

    def fail(self, diagnosis: Diagnosis) -> Diagnosis:
        """The first cause stands. What the checks find is the same for every replica, and the rest is not."""
        is_replica = self.name != self.child.command
        if is_replica and self.child.phase != STARTING and self.name not in diagnosis.message.error:
            diagnosis.message.where += f", in {self.name}"
        self.diagnosis = self.diagnosis or diagnosis
        return self.diagnosis


class _Supervisor:
    def __init__(self, settings: RouterSettings, display: Display) -> None:
        self._settings, self._display = settings, display
        self._events: Events = queue.SimpleQueue()
        self._services: dict[str, _Service] = {}
        self._said: set[str] = set()
        self._log = LogFile()
        self._deadline = math.inf  # Of a start that has failed.
        self._serving = False  # Until then, any failure is final.
        self._signals: list[int] = []
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, stay.
                signal.signal(number, lambda received, _: self._signals.append(received))

    def add(self, name: str, arguments: Callable[[report_pb2.Listening], list[str]], held: bool = False) -> None:
        self._services[name] = _Service(name, arguments, self._events, held)

    def run(self) -> None:
        while not self._signals:
            self._turn()
        if self._serving and self._is_graceful:  # Answers under way still need the others, restarted if need be.
            router = self._services["router"].child
            router.terminate()
            deadline = time.monotonic() + self._settings.shutdown_timeout + _SECONDS_TO_EXIT
            while router.status is None and self._is_graceful and time.monotonic() < deadline:
                self._turn()

    def close(self) -> None:
        is_graceful = self._serving and self._is_graceful
        if router := self._services.pop("router", None):  # First, or it would mourn the others.
            router.child.dismiss()
            router.child.await_end(_SECONDS_TO_EXIT)
        children = [service.child for service in self._services.values()]
        for child in children:
            (child.terminate if is_graceful else child.dismiss)()
        for child in children:
            child.await_end(SECONDS_TO_STOP if is_graceful else _SECONDS_TO_EXIT)
        self._display.close()

    @property
    def _is_graceful(self) -> bool:
        return set(self._signals) == {signal.SIGTERM}

    def _turn(self) -> None:
        with contextlib.suppress(queue.Empty):
            name, report = self._events.get(timeout=_SECONDS_BETWEEN_LOOKS)
            if report is None:
                self._ended(self._services[name])
            else:
                self._take(self._services[name], report)
        for service in self._services.values():
            if hang := service.child.look(self._settings.hang_timeout):
                self._kill(service, hang)
            if service.due_at <= time.monotonic():
                service.start()
        are_listening = all(each.ports.grpc_port and not each.diagnosis for each in self._services.values())
        if "router" not in self._services and are_listening:
            self.add("router", self._router_arguments)
        if not self._serving:
            self._end_a_failed_start()
        if not self._serving and (front := self._services.get("router")):
            self._announce(front)

    def _take(self, service: _Service, report: report_pb2.Report) -> None:
        match report.WhichOneof("event"):
            case "progress" | "notice" | "log" if self._deadline < math.inf:
                pass  # The start has failed.
            case "progress":
                self._display.progress(report.progress)
            case "notice" if service.name != "router" or not self._serving:  # We diagnose lost services ourselves.
                if report.notice not in self._said:  # Replicas say the same things.
                    self._said.add(report.notice)
                    self._display.report(report, service.name)
            case "log":
                self._display.report(report, service.name)
            case "transcript":
                self._log.add(service.name, report.transcript)
            case "listening":
                service.ports = report.listening
            case "ready":
                service.child.ready, service.ready_at = report.ready, time.monotonic()
                if service.name == "tokenizer":
                    for worker in self._of("worker"):
                        worker.child.release()
                if self._serving:
                    self._display.say(f"The {service.name} is ready again.")
            case "hung_peer":
                self._kill_hung(report.hung_peer)
            case "diagnosis":
                service.fail(Diagnosis.from_proto(report.diagnosis))

    def _ended(self, service: _Service) -> None:
        if service.name == "router" and self._signals:
            return
        has_failed = service.diagnosis or service.child.status
        diagnosis = service.diagnosis or service.fail(service.child.explain_death())
        if not self._serving:
            return
        delay = service.backoff.next_delay(service.ready_at and time.monotonic() - service.ready_at)
        if delay is None:
            raise self._log.attach(diagnosis)
        if has_failed:
            self._display.diagnosis(self._log.attach(diagnosis))
        self._display.say(f"The {service.name} has ended. Starting it again in {delay:g} s.", level="warning")
        service.due_at = time.monotonic() + delay

    def _kill_hung(self, address: str) -> None:
        for service in self._of("worker") + self._of("tokenizer"):
            if service.address == address and service.ready_at:
                self._kill(service, too_slow(self._settings.hang_timeout))

    def _kill(self, service: _Service, why: str) -> None:
        service.fail(service.child.explain_hang(why, "--hang-timeout"))
        service.child.kill()

    def _of(self, command: str) -> list[_Service]:
        return [service for service in self._services.values() if service.child.command == command]

    def _router_arguments(self, ports: report_pb2.Listening) -> list[str]:
        settings = self._settings
        if ports.grpc_port:
            settings = dataclasses.replace(settings, port=ports.http_port, grpc_port=ports.grpc_port)
        peers = PeerSettings(*(tuple(each.address for each in self._of(kind)) for kind in ("tokenizer", "worker")))
        return [*to_arguments(settings), *to_arguments(peers)]

    def _announce(self, front: _Service) -> None:
        workers = [service.child.ready for service in self._of("worker")]
        if front.child.ready and workers[0] and all(workers) and self._deadline == math.inf:
            self._serving = True
            summary = f"{len(workers)} replicas, each with " * (len(workers) > 1) + workers[0].summary
            self._display.ready(self._settings, front.ports, front.child.ready, summary)

    def _end_a_failed_start(self) -> None:
        """One service's problems must not hide another's, so those that are still at their checks may finish them."""
        services = self._of("worker")[:1] + self._of("tokenizer")
        failed = [each for each in self._services.values() if each.diagnosis]
        if not failed:
            return
        self._deadline = min(self._deadline, time.monotonic() + _SECONDS_FOR_OTHER_CHECKS)
        worker = next((each.diagnosis for each in failed if each.child.command == "worker"), None)
        has_no_model = worker is not None and worker.message.where.startswith("finding the model")
        is_checking = any(each.child.phase == STARTING and not each.diagnosis for each in services)
        if is_checking and not has_no_model and time.monotonic() < self._deadline:
            return
        problems = Problems()
        others = [each.diagnosis for each in failed if each.child.command != "worker" and not has_no_model]
        for diagnosis in filter(None, (worker, *others)):
            problems.add(diagnosis)
        try:
            problems.raise_any()
        except Diagnosis as diagnosis:
            raise self._log.attach(diagnosis) from None
