"""Prints the reports of a service that runs alone, and not under `serve`."""

from ...common.errors import Diagnosis
from ...common.net.ports import join_address
from ...common.settings.router import RouterSettings
from ...common.settings.shared import ServiceSettings
from ...protocol import report_pb2
from .display import open_display
from .log_file import LogFile


class ServiceConsole:
    def __init__(self, name: str, where: RouterSettings | ServiceSettings) -> None:
        self._name, self._where = name, where
        self.display = open_display(where.log_format, where.log_level, name)
        self._ports, self._log = report_pb2.Listening(), LogFile()

    def show(self, report: report_pb2.Report) -> None:
        match report.WhichOneof("event"):
            case "progress":
                self.display.progress(report.progress)
            case "notice" | "log":
                self.display.report(report, self._name)
            case "transcript":
                self._log.add(self._name, report.transcript)
            case "listening":
                self._ports, host = report.listening, self._where.host
                http = f" and {join_address(host, self._ports.http_port)} (HTTP)" if self._ports.http_port else ""
                self.display.say(
                    f"The {self._name} listens on {join_address(host, self._ports.grpc_port)} (gRPC){http}"
                )
            case "ready" if isinstance(self._where, RouterSettings):
                self.display.ready(self._where, self._ports, report.ready, report.ready.summary)
            case "ready":
                self.display.say(f"The {self._name} is ready: {report.ready.summary}")
            case "diagnosis":
                self.display.diagnosis(self._log.attach(Diagnosis.from_proto(report.diagnosis)))
