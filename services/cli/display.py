"""What people see while a service starts: progress bars on a terminal, and plain lines in a log."""

import json
import shlex
import shutil
import sys
import sysconfig
from pathlib import Path
from typing import TYPE_CHECKING

from ..common.errors import printable
from ..common.ports import join_address
from ..common.units import format_bytes
from ..protocol import report_pb2

if TYPE_CHECKING:
    from rich.progress import Progress, TaskID


class Display:
    def __init__(self) -> None:
        self._bars: Progress | None = None
        self._tasks: dict[str, TaskID] = {}
        self._done: dict[str, int] = {}

    def say(self, *lines: str) -> None:
        self.close()
        print("\n".join(map(printable, lines)), flush=True)

    def progress(self, progress: report_pb2.Progress) -> None:
        task, done, total = printable(progress.task), progress.done_bytes, progress.total_bytes
        before = self._done.get(task, -1)
        if done <= before:
            return
        self._done[task] = done
        if sys.stdout.isatty():
            self._draw(task, done, total)
        elif before < 0 or done * 4 // total > before * 4 // total:
            print(f"{task}: {done * 100 // total}% of {format_bytes(total)}", flush=True)

    def close(self) -> None:
        """Leave the bars as they stand, and give the terminal back."""
        if self._bars:
            self._bars.stop()
            self._bars, self._tasks = None, {}

    def _draw(self, task: str, done: int, total: int) -> None:
        from rich import progress

        if self._bars is None:
            self._bars = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.DownloadColumn(binary_units=True),
                progress.TimeRemainingColumn(elapsed_when_finished=True),
            )
            self._bars.start()
        if task not in self._tasks:
            self._tasks[task] = self._bars.add_task(task, total=total)
        self._bars.update(self._tasks[task], completed=done)


def ready_message(host: str, ports: report_pb2.Listening, router: report_pb2.Ready, summary: str) -> list[str]:
    reachable = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    url = f"http://{join_address(reachable, ports.http_port)}/v1"
    local = host.startswith("127.") or host in ("localhost", "::1")
    return [
        "",
        f"Tokenyard is ready, serving {router.model}",
        f"  {summary}",
        "",
        f"  HTTP  {url}",
        f"  gRPC  {join_address(reachable, ports.grpc_port)}",
        "  Only this machine can connect. Add --host 0.0.0.0 for others." if local else f"  Listening on {host}.",
        "",
        "Try it:",
        *_examples(url, router),
        "",
    ]


def _examples(url: str, router: report_pb2.Ready) -> list[str]:
    body: dict[str, object]
    if router.ids_below:
        route, body = "/completions", {"prompt": [1, 2, 3], "return_token_ids": True}
        command = f"bench --vocab-size {router.ids_below} --random-input-len 16 --random-output-len 16"
    else:
        route, body = "/chat/completions", {"messages": [{"role": "user", "content": "Hello!"}], "max_tokens": 50}
        command = "chat"
    return [
        f"  curl {shlex.quote(url + route)} -H 'Content-Type: application/json' \\",
        f"    -d {shlex.quote(json.dumps({'model': router.model} | body))}",
        f"  {_own_command()} {command} --url {shlex.quote(url)}",
    ]


def _own_command() -> str:
    """How the user's shell can start this installation, whose environment may not be activated."""
    script, found = Path(sysconfig.get_path("scripts"), "tokenyard"), shutil.which("tokenyard")
    if found and (not script.exists() or script.samefile(found)):
        return "tokenyard"
    if script.exists():
        return f"{shlex.quote(str(script.parent))}/tokenyard"
    return f"{shlex.quote(sys.executable)} -m tokenyard"
