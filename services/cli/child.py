"""A `tokenyard` service as a child process, which reports over a pipe and cannot outlive its parent."""

import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence

from ..common.errors import Diagnosis
from ..common.reporter import read_reports
from ..protocol import report_pb2

# -P keeps the current folder, which may be a model's, off the import path.
PROGRAM = (sys.executable, "-P", "-m", "tokenyard")
SECONDS_TO_STOP = 10  # What a worker or a tokenizer may take after SIGTERM.

# A service's name with its report, or with None once it has ended.
Events = queue.SimpleQueue[tuple[str, report_pb2.Report | None]]


class Child:
    def __init__(self, name: str, arguments: Sequence[str], events: Events) -> None:
        """Secrets are not among `arguments`: the child finds them in the environment that it inherits."""
        self.name, self.command = name, name.split()[0]  # A replica's name ends with its number.
        self.ports: report_pb2.Listening | None = None
        self.ready: report_pb2.Ready | None = None
        reading, writing = os.pipe()
        command = [*PROGRAM, self.command, *arguments, f"--report-fd={writing}"]
        # Its own process group keeps Ctrl-C from it, so that we stop it, in order. It ends if its stdin closes.
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[writing], process_group=0)
        os.close(writing)
        threading.Thread(target=self._listen, args=(reading, events), daemon=True).start()

    def _listen(self, fd: int, events: Events) -> None:
        with os.fdopen(fd, "rb") as pipe:
            for report in read_reports(pipe):
                events.put((self.name, report))
        events.put((self.name, None))

    def dismiss(self) -> None:
        """Tell it to end at once. Unlike SIGINT, this draws no traceback from a Python that is still starting."""
        if self.process.stdin:
            self.process.stdin.close()

    def await_end(self, seconds: float = SECONDS_TO_STOP) -> None:
        """After `dismiss`, or after SIGTERM, which lets it hand over its work. It is killed if it takes longer."""
        try:
            self.process.wait(seconds)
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
