"""The routes that operators and their probes call. They belong to no dialect."""

from aiohttp import web
from google.protobuf.json_format import MessageToDict
from prometheus_client import CollectorRegistry, generate_latest

from ...version import __version__
from ..requests.inference import Inference
from .route import Route
from .writing.responses import json_response

_PROMETHEUS_TEXT = "text/plain; version=0.0.4; charset=utf-8"


class Monitoring:
    def __init__(self, inference: Inference, metrics: CollectorRegistry) -> None:
        self._inference, self._metrics = inference, metrics

    def routes(self) -> list[Route]:
        return [
            Route("GET", "/version", self.version, "Tokenyard's version."),
            Route("GET", "/status", self.status, "The models, workers and tokenizers, and how busy they are."),
            Route("GET", "/health", self.health, "Whether a request can be served.", needs_key=False),
            Route("GET", "/health/live", self.live, "Whether the router is running.", needs_key=False),
            Route("GET", "/ping", self.ping, "SageMaker's name for /health.", needs_key=False),
            Route("POST", "/ping", self.post_ping, "SageMaker's name for /health.", needs_key=False),
            Route("GET", "/metrics", self.metrics, "Prometheus metrics.", needs_key=False, media_type="text/plain"),
        ]

    async def version(self, _: web.Request) -> web.Response:
        return json_response({"version": __version__})

    async def status(self, _: web.Request) -> web.Response:
        return json_response(MessageToDict(self._inference.status(), True, preserving_proto_field_name=True))

    async def health(self, _: web.Request) -> web.Response:
        self._inference.check_ready()
        return json_response({"status": "ok"})

    async def ping(self, http: web.Request) -> web.Response:
        return await self.health(http)

    async def post_ping(self, http: web.Request) -> web.Response:
        """/openapi.json names each operation after its handler, so no two routes share one."""
        return await self.health(http)

    async def live(self, _: web.Request) -> web.Response:
        """Answering is proof enough, since this event loop does all of the router's work."""
        return json_response({"status": "ok"})

    async def metrics(self, _: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics), headers={"Content-Type": _PROMETHEUS_TEXT})
