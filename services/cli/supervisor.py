"""`tokenyard serve`: the same three programs that run alone, as child processes that end together."""

import contextlib
import dataclasses
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

from ..common.errors import Diagnosis
from ..common.parallel_settings import ParallelSettings
from ..common.ports import choose_grpc_port
from ..common.reporter import read_reports
from ..common.settings import PeerSettings, RouterSettings, TokenizerSettings, WorkerSettings
from ..protocol import report_pb2
from .display import Display, ready_message
from .flags import to_arguments

# -P keeps the current folder, which may be a model's, off the import path.
_PROGRAM = (sys.executable, "-P", "-m", "tokenyard")
_SECONDS_TO_STOP = 5
# When a model is unusable, the worker and the tokenizer often both say so. The worker knows more, so it gets a moment.
_SECONDS_FOR_A_BETTER_DIAGNOSIS = 2

# A service's name with its report, or with None once it has ended.
Events = queue.SimpleQueue[tuple[str, report_pb2.Report | None]]


class Child:
    def __init__(self, name: str, arguments: Sequence[str], events: Events) -> None:
        self.name, self.command = name, name.split()[0]  # A replica's name ends with its number.
        self.ports: report_pb2.Listening | None = None
        self.ready: report_pb2.Ready | None = None
        reading, writing = os.pipe()
        command = [*_PROGRAM, self.command, *arguments, f"--report-fd={writing}"]
        # Its own process group keeps Ctrl-C from it, so that we stop it, in order. It ends if its stdin closes.
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], process_group=0)
        os.close(writing)
        threading.Thread(target=self._listen, args=(reading, events), daemon=True).start()

    def _listen(self, fd: int, events: Events) -> None:
        with os.fdopen(fd, "rb") as pipe:
            for report in read_reports(pipe):
                events.put((self.name, report))
        events.put((self.name, None))

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(_SECONDS_TO_STOP)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def explain_death(self) -> Diagnosis:
        status, fix = self.process.wait(), "start again; if it recurs, report a bug with what was printed above"
        because = f"it exited with status {status}"
        if status < 0:
            because = f"it got signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            fix = "if nobody killed it, the kernel did, for want of memory: free some, or lower --kv-cache-memory-bytes"
        phase = "serving" if self.ready else "starting"
        return Diagnosis(f"the {self.name} ended unexpectedly", where=phase, because=because, fix=fix)


class _Stop(Exception):
    """A signal asked for it."""


def serve(
    model: str, router: RouterSettings, worker: WorkerSettings, parallel: ParallelSettings, tokenizer: TokenizerSettings
) -> None:
    parallel = parallel.resolved()
    if parallel.node_rank:  # Machine 0 has the router and the tokenizer.
        command = [*_PROGRAM, "worker", f"--model={model}", *to_arguments(worker), *to_arguments(parallel)]
        os.execv(sys.executable, command)
    router.check_tokenizer_flag("--tokenizer", tokenizer.tokenizer is not None)
    choose_grpc_port(router.host, router.port, router.grpc_port)  # A taken port is found before any loading.
    events: Events = queue.SimpleQueue()
    children: dict[str, Child] = {}
    display = Display()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # Under nohup, stay.
            signal.signal(number, lambda *_: events.put(("", None)))
    try:
        for name, replica in _replicas(parallel).items():
            children[name] = Child(name, [f"--model={model}", *to_arguments(worker), *to_arguments(replica)], events)
        if not router.skip_tokenizer_init:
            children["tokenizer"] = Child("tokenizer", [f"--model={model}", *to_arguments(tokenizer)], events)
        with contextlib.suppress(_Stop):
            _supervise(children, events, router, display)
    finally:
        for child in reversed(children.values()):  # The router first, or it would mourn the others.
            child.stop()
        display.close()


def _replicas(parallel: ParallelSettings) -> dict[str, ParallelSettings]:
    if parallel.data_parallel_size == 1 or parallel.data_parallel_rank is not None:
        return {"worker": parallel}
    indices = range(parallel.data_parallel_size)
    return {f"worker {index}": dataclasses.replace(parallel, data_parallel_rank=index) for index in indices}


def _supervise(children: dict[str, Child], events: Events, router: RouterSettings, display: Display) -> None:
    announced, said = False, set[str]()
    workers = [child for child in children.values() if child.command == "worker"]
    while True:
        name, report = _next_event(events)
        child = children[name]
        if report is None:
            raise child.explain_death()
        match report.WhichOneof("event"):
            case "progress":
                display.progress(report.progress)
            case "notice" if name != "router":  # The router's are of lost services, which we diagnose ourselves.
                if report.notice not in said:  # Replicas say the same things.
                    said.add(report.notice)
                    display.say(report.notice)
            case "listening":
                child.ports = report.listening
            case "ready":
                child.ready = report.ready
            case "diagnosis":
                better = _worker_diagnosis(events) if name == "tokenizer" and not workers[0].ready else None
                raise Diagnosis.from_proto(better or report.diagnosis)

        if "router" not in children and all(each.ports for each in children.values()):
            peers = PeerSettings(_addresses(children, "tokenizer"), _addresses(children, "worker"))
            children["router"] = Child("router", [*to_arguments(router), *to_arguments(peers)], events)
        front, summaries = children.get("router"), [each.ready.summary for each in workers if each.ready]
        if not announced and front and front.ports and front.ready and len(summaries) == len(workers):
            announced = True
            summary = f"{len(workers)} replicas, each with " * (len(workers) > 1) + summaries[0]
            display.say(*ready_message(router.host, front.ports, front.ready, summary))


def _addresses(children: dict[str, Child], command: str) -> tuple[str, ...]:
    listening = [child.ports for child in children.values() if child.ports and child.command == command]
    return tuple(f"127.0.0.1:{ports.grpc_port}" for ports in listening)


def _next_event(events: Events) -> tuple[str, report_pb2.Report | None]:
    while True:
        with contextlib.suppress(queue.Empty):  # The kernel may hand a signal to another thread, so wake to look.
            name, report = events.get(timeout=1)
            if not name:
                raise _Stop
            return name, report


def _worker_diagnosis(events: Events) -> report_pb2.Diagnosis | None:
    with contextlib.suppress(queue.Empty):
        while True:
            name, report = events.get(timeout=_SECONDS_FOR_A_BETTER_DIAGNOSIS)
            event = report.WhichOneof("event") if report else None
            if name.startswith("worker") and report and event == "diagnosis":
                return report.diagnosis
            if not name or (name.startswith("worker") and event in (None, "progress", "ready")):
                break
    return None
