"""OpenTelemetry spans. Its packages are imported only when tracing is on, and a span then costs one empty call."""

import os
import re
import threading
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ...version import __version__
from ..errors import Diagnosis, brief, quoted
from ..lifecycle import shutdown

if TYPE_CHECKING:
    from opentelemetry import trace

Attributes = Mapping[str, Any]

_SECONDS_TO_FLUSH = 1.5
_TLS_VARIABLE = re.compile(
    r"OTEL_(PYTHON_)?EXPORTER_OTLP_(GRPC_)?(TRACES_)?(INSECURE|CERTIFICATE|CLIENT_\w+|CREDENTIAL_PROVIDER)"
)


class Span:
    """A span that records nothing."""

    recording = False
    traceparent = ""  # The W3C header for child spans in other services. It is empty if this is not recorded.

    def event(self, name: str, attributes: Attributes | None = None) -> None:
        pass

    def end(self, attributes: Attributes | None = None, error: str = "", name: str = "") -> None:
        """`error` is a kind of failure, never a message, which might quote the request."""


NO_SPAN = Span()


class _RecordedSpan(Span):
    recording = True

    def __init__(self, span: "trace.Span") -> None:
        self._span, ids = span, span.get_span_context()
        self.traceparent = f"00-{ids.trace_id:032x}-{ids.span_id:016x}-{ids.trace_flags:02x}"

    def event(self, name: str, attributes: Attributes | None = None) -> None:
        self._span.add_event(name, attributes)

    def end(self, attributes: Attributes | None = None, error: str = "", name: str = "") -> None:
        from opentelemetry.trace import StatusCode

        self._span.set_attributes(attributes or {})
        if name:
            self._span.update_name(name)
        if error:
            self._span.set_attribute("error.type", error)
            self._span.set_status(StatusCode.ERROR)
        self._span.end()


class Tracer:
    def __init__(self, service: str, endpoint: str | None) -> None:
        self._tracer: trace.Tracer | None = None
        wanted = _variable("ENDPOINT") and os.environ.get("OTEL_TRACES_EXPORTER") != "none"
        if endpoint or wanted:
            self._tracer = _start(service, endpoint)

    def request(self, name: str, headers: Mapping[str, str]) -> Span:
        """The span of a client's request, within the trace that its headers name, if they name one."""
        if self._tracer is None:
            return NO_SPAN
        from opentelemetry.trace import SpanKind
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        span = self._tracer.start_span(name, TraceContextTextMapPropagator().extract(headers), SpanKind.SERVER)
        return _RecordedSpan(span) if span.is_recording() else NO_SPAN

    def child(self, name: str, traceparent: str) -> Span:
        return self.request(name, {"traceparent": traceparent}) if traceparent else NO_SPAN


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")


def _start(service: str, endpoint: str | None) -> "trace.Tracer":
    try:
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        ours = Resource.create({"service.name": f"tokenyard-{service}", "service.version": __version__})
        provider = TracerProvider(resource=ours.merge(OTELResourceDetector().detect()), shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
    except (ImportError, ValueError, OSError) as error:
        install = "pip install opentelemetry-sdk opentelemetry-exporter-otlp"
        fix = install if isinstance(error, ImportError) else "correct --otlp-traces-endpoint or the OTEL_ variables"
        raise Diagnosis("cannot send traces", where="starting to trace", because=brief(error), fix=fix) from None

    def flush() -> None:
        flushing = threading.Thread(target=provider.force_flush, daemon=True)  # It retries far past its own timeout.
        flushing.start()
        flushing.join(_SECONDS_TO_FLUSH)

    shutdown.before_exit(flush)
    return provider.get_tracer("tokenyard", __version__)


def _is_plaintext(endpoint: str | None) -> bool:
    """As in vLLM, grpc://HOST:PORT and HOST:PORT mean no TLS. OpenTelemetry would use TLS for all but http://."""
    if not endpoint or any(_TLS_VARIABLE.fullmatch(name) for name, value in os.environ.items() if value):
        return False
    return "://" not in endpoint.removeprefix("grpc://")


def _exporter(endpoint: str | None) -> Any:
    protocol = _variable("PROTOCOL") or "grpc"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, insecure=_is_plaintext(endpoint) or None)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, not {quoted(protocol)}")
