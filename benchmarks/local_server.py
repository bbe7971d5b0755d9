"""A `tokenyard serve` on free loopback ports, for the length of a benchmark."""

import contextlib
import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass

import psutil


@dataclass(frozen=True)
class LocalServer:
    url: str
    summary: str
    process: psutil.Process

    def resident_bytes(self) -> dict[str, int]:
        """For each service, and for the supervisor."""
        return {name: each.memory_info().rss for name, each in {**self._services(), "serve": self.process}.items()}

    def ranks(self) -> list[psutil.Process]:
        worker = self._services()["worker"]
        several = [each for each in worker.children(recursive=True) if each.name().startswith("rank ")]
        return sorted(several, key=psutil.Process.name) or [worker]

    def _services(self) -> dict[str, psutil.Process]:
        return {child.cmdline()[4]: child for child in self.process.children()}


@contextlib.contextmanager
def local_server(model: str, *flags: str) -> Iterator[LocalServer]:
    command = [sys.executable, "-m", "tokenyard", "serve", model, "--port=0", "--grpc-port=0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            seen = ""
            for line in process.stdout or ():
                seen += line
                if ready := re.search(r"is ready.*\n +(.*)\n\n +HTTP +(\S+)", seen):
                    yield LocalServer(ready[2], ready[1], psutil.Process(process.pid))
                    return
            raise SystemExit("the server did not start")
        finally:
            process.terminate()
