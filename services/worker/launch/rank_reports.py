"""Merges the reports of a machine's ranks, so that its supervisor sees one worker: one port, one progress bar."""

from collections.abc import Collection

from ...common.lifecycle.reporter import Reporter
from ...protocol import report_pb2
from ...supervision.children.child import Child


class RankReports:
    def __init__(self, reporter: Reporter) -> None:
        self.port: int | None = None  # Rank 0's gRPC port, once it listens.
        self._reporter = reporter
        self._progress: dict[str, report_pb2.Progress] = {}  # By the rank's name.
        self._notices: set[str] = set()

    def forward(self, child: Child, report: report_pb2.Report, ranks: Collection[Child]) -> None:
        match report.WhichOneof("event"):
            case "notice":
                self.notice(report.notice, report.level)
            case "transcript":
                self.transcribe(child.name, report.transcript)
            case "listening":
                if self.port is None:  # The rank 0 of a later attempt takes the same port.
                    self.port = report.listening.grpc_port
                    self._reporter.send(report)
            case "progress":
                self._progress[child.name] = report.progress
                if len(shares := self._progress.values()) == len(ranks):
                    done, total = sum(each.done_bytes for each in shares), sum(each.total_bytes for each in shares)
                    self._reporter.progress(report.progress.task, done, total)
            case "ready":
                child.ready = report.ready
                if ranks and all(each.ready for each in ranks):
                    self._reporter.send(report)
            case _:
                self._reporter.send(report)

    def notice(self, text: str, level: str = "info") -> None:
        """Each text is sent once, however many ranks or turns of the loop repeat it."""
        if text not in self._notices:
            self._notices.add(text)
            self._reporter.notice(text, level)

    def transcribe(self, name: str, text: str) -> None:
        self._reporter.transcribe("\n".join(f"{name}: {line}" for line in text.splitlines()))
