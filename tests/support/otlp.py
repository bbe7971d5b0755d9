"""A receiver of traces, built on OpenTelemetry's own protos, over gRPC and HTTP."""

import http.server
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc


class Receiver(trace_service_pb2_grpc.TraceServiceServicer):
    def __enter__(self):
        self.exports = []
        self._grpc = grpc.server(ThreadPoolExecutor(2))
        trace_service_pb2_grpc.add_TraceServiceServicer_to_server(self, self._grpc)
        self.grpc_url = f"http://127.0.0.1:{self._grpc.add_insecure_port('127.0.0.1:0')}"
        self._grpc.start()
        self._http = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.exports, self.http_url = self.exports, f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *_):
        self._grpc.stop(0)
        self._http.shutdown()

    def Export(self, request, _):
        self.exports.append(request)
        return otlp.ExportTraceServiceResponse()

    def spans(self, trace_id=None):
        return [
            SimpleNamespace(service=_values(group.resource)["service.name"], values=_values(span), proto=span)
            for export in self.exports.copy()
            for group in export.resource_spans
            for scope in group.scope_spans
            for span in scope.spans
            if trace_id in (None, span.trace_id.hex())
        ]


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/v1/traces":
            self.server.exports.append(otlp.ExportTraceServiceRequest.FromString(body))
        self.send_response(200 if self.path == "/v1/traces" else 404)
        self.end_headers()


def _values(holder):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        return [plain(each) for each in inner.values] if value.HasField("array_value") else inner

    return {pair.key: plain(pair.value) for pair in holder.attributes}
