"""The supervisor behind `serve`, `run-batch` and `LLM`. It runs the workers, the tokenizer and the router as children.

The workers and the tokenizer start together, and the router starts once they have opened their ports. A failure
before all are ready ends the start. After that, a service that ends or hangs is started again on the same ports.
"""

import contextlib
import dataclasses
import math
import queue
import signal
import time
from collections.abc import Callable, Mapping

from ..common.errors import Diagnosis, DiagnosisKind, Problems
from ..common.lifecycle.hang_detector import no_progress
from ..common.lifecycle.heartbeat import STARTING
from ..common.settings.router import PeerSettings, RouterSettings
from ..protocol import report_pb2
from .children.backoff import Backoff
from .children.child import POLL_SECONDS, SECONDS_TO_STOP, Child, Events
from .children.launching import spawn
from .console.display import Console
from .console.log_file import LogFile

_SECONDS_FOR_OTHER_CHECKS = 20  # The checks take a few seconds, unless a download is slow.
_SECONDS_TO_EXIT = 4  # For a service that has no requests left to drain.

# Gives a service's flags, from the ports that it had before. They are 0 at its first start.
Arguments = Callable[[report_pb2.Listening], list[str]]
# Takes the router's ports, its report, and a line about the workers.
OnReady = Callable[[report_pb2.Listening, report_pb2.Ready, str], None]


class _Service:
    """One service, through all its restarts."""

    def __init__(
        self, command: str, replica: int | None, arguments: Arguments, env: Mapping[str, str], events: Events
    ) -> None:
        self.command, self.is_replica = command, replica is not None
        self.name = f"{command} {replica}" if self.is_replica else command
        self._arguments, self._env, self._events = arguments, env, events
        self.ports = report_pb2.Listening()
        self.backoff = Backoff()
        self.start()

    @property
    def address(self) -> str:
        return f"127.0.0.1:{self.ports.grpc_port}"

    def start(self) -> None:
        launch = spawn("tokenyard", [self.command, *self._arguments(self.ports)], self._env)
        self.child = Child(self.name, self._events, launch)
        self.ready_at: float | None = None
        self.diagnosis: Diagnosis | None = None
        self.restart_at = math.inf

    def fail(self, diagnosis: Diagnosis) -> Diagnosis:
        """Record a failure, unless an earlier one explains it. Returns the one that is kept."""
        self.diagnosis = self.diagnosis or diagnosis
        return self.diagnosis


class Supervisor:
    """Use it on one thread, whose end the children do not outlive. Call `close` however `run` ends."""

    def __init__(
        self,
        settings: RouterSettings,
        display: Console,
        router_arguments: Callable[[RouterSettings, PeerSettings], list[str]],
        on_ready: OnReady,
        env: Mapping[str, str] | None = None,
    ) -> None:
        """`env` is added to the children's environment."""
        self._on_ready, self._env = on_ready, env or {}
        self._settings, self._display, self._router_flags = settings, display, router_arguments
        self._events: Events = queue.Queue()
        self._services: dict[str, _Service] = {}
        self._printed_notices: set[str] = set()
        self._log = LogFile()
        self._give_up_at = math.inf  # Set once the start has failed.
        self._serving = False
        self._signals: list[int] = []

    def take_signals(self) -> None:
        """Only the main thread may call this."""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup ignores SIGHUP.
                signal.signal(number, lambda received, _: self._signals.append(received))

    def interrupt(self) -> None:
        """Make `run` return, as Ctrl-C does. Any thread may call this."""
        self._signals.append(signal.SIGINT)

    def start(self, command: str, arguments: Arguments, replica: int | None = None) -> None:
        """Start `tokenyard COMMAND`. The caller starts the workers and the tokenizer, and `run` starts the router."""
        service = _Service(command, replica, arguments, self._env, self._events)
        self._services[service.name] = service

    def run(self) -> None:
        """Return once a signal has asked for a shutdown. Raise a diagnosis if the services cannot be kept running."""
        if not self._running("tokenizer"):
            self._permit_loading()
        while not self._signals:
            self._turn()
        if self._serving and self._is_graceful:
            self._drain_router()

    def close(self) -> None:
        is_graceful = self._serving and self._is_graceful
        if router := self._services.pop("router", None):  # It goes first, or it would log the others as lost.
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

    @property
    def _start_has_failed(self) -> bool:
        return self._give_up_at < math.inf

    def _running(self, command: str) -> list[_Service]:
        return [service for service in self._services.values() if service.command == command]

    def _drain_router(self) -> None:
        """The router's last requests still need the other services, so those are supervised until it has exited."""
        router = self._services["router"].child
        router.terminate()
        deadline = time.monotonic() + self._settings.shutdown_timeout + _SECONDS_TO_EXIT
        while router.status is None and self._is_graceful and time.monotonic() < deadline:
            self._turn()

    def _turn(self) -> None:
        with contextlib.suppress(queue.Empty):
            name, report = self._events.get(timeout=POLL_SECONDS)
            if report is None:
                self._handle_exit(self._services[name])
            else:
                self._handle_report(self._services[name], report)
        for service in self._services.values():
            if why := service.child.poll(self._settings.hang_timeout):
                self._kill_hung(service, why)
            if service.restart_at <= time.monotonic():
                service.start()
                service.child.permit_loading()
        are_listening = all(each.ports.grpc_port and not each.diagnosis for each in self._services.values())
        if "router" not in self._services and are_listening:
            self.start("router", self._router_arguments)
        if not self._serving:
            self._end_a_failed_start()
            self._announce_if_ready()

    def _handle_report(self, service: _Service, report: report_pb2.Report) -> None:
        match report.WhichOneof("event"):
            case "progress" | "notice" | "log" if self._start_has_failed:
                pass
            case "progress":
                self._display.progress(report.progress)
            case "notice" if service.name == "router" and self._serving:
                pass  # These are about lost services, for which the supervisor prints a better diagnosis.
            case "notice" if report.notice not in self._printed_notices:  # Replicas send the same ones.
                self._printed_notices.add(report.notice)
                self._display.report(report, service.name)
            case "log":
                self._display.report(report, service.name)
            case "transcript":
                self._log.add(service.name, report.transcript)
            case "listening":
                service.ports = report.listening
            case "ready":
                service.child.ready, service.ready_at = report.ready, time.monotonic()
                if self._serving:
                    self._display.say(f"The {service.name} is ready again.")
                elif service.command == "tokenizer":
                    self._permit_loading()
            case "hung_peer":
                for peer in self._running("worker") + self._running("tokenizer"):
                    if peer.address == report.hung_peer and peer.ready_at:
                        self._kill_hung(peer, no_progress(self._settings.hang_timeout))
            case "diagnosis":
                if service.is_replica and service.child.phase != STARTING:  # The first checks fail on every replica.
                    report.diagnosis.where += f", in {service.name}"
                service.fail(Diagnosis.from_proto(report.diagnosis))

    def _handle_exit(self, service: _Service) -> None:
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
        service.restart_at = time.monotonic() + delay

    def _permit_loading(self) -> None:
        """Workers wait for this, so that a broken tokenizer is reported before minutes go into loading weights."""
        for worker in self._running("worker"):
            worker.child.permit_loading()

    def _kill_hung(self, service: _Service, why: str) -> None:
        service.fail(service.child.explain_hang(why, "--hang-timeout"))
        service.child.kill()

    def _router_arguments(self, ports: report_pb2.Listening) -> list[str]:
        settings = self._settings
        if ports.grpc_port:
            settings = dataclasses.replace(settings, port=ports.http_port, grpc_port=ports.grpc_port)
        peers = PeerSettings(
            tokenizer_address=tuple(each.address for each in self._running("tokenizer")),
            worker_address=tuple(each.address for each in self._running("worker")),
        )
        return self._router_flags(settings, peers)

    def _announce_if_ready(self) -> None:
        router, workers = self._services.get("router"), [service.child.ready for service in self._running("worker")]
        if router and router.child.ready and workers[0] and all(workers) and not self._start_has_failed:
            self._serving = True
            summary = f"{len(workers)} replicas, each with " * (len(workers) > 1) + workers[0].summary
            self._on_ready(router.ports, router.child.ready, summary)

    def _end_a_failed_start(self) -> None:
        """Raise all the services' problems together. Those that are still checking may finish first."""
        failures = [(each.command, each.diagnosis) for each in self._services.values() if each.diagnosis]
        if not failures:
            return
        self._give_up_at = min(self._give_up_at, time.monotonic() + _SECONDS_FOR_OTHER_CHECKS)
        first_worker = [diagnosis for command, diagnosis in failures if command == "worker"][:1]
        if first_worker and first_worker[0].kind is DiagnosisKind.NO_MODEL:  # The tokenizer would only repeat that.
            raise self._log.attach(first_worker[0])
        with_checks = self._running("worker")[:1] + self._running("tokenizer")
        is_checking = any(each.child.phase == STARTING and not each.diagnosis for each in with_checks)
        if is_checking and time.monotonic() < self._give_up_at:
            return
        problems = Problems()
        for diagnosis in first_worker + [diagnosis for command, diagnosis in failures if command != "worker"]:
            problems.add(diagnosis)
        try:
            problems.raise_any()
        except Diagnosis as diagnosis:
            raise self._log.attach(diagnosis) from None
