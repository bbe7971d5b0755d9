"""Builds the HTTP server from the dialects' routes, the monitoring routes, the page and the middlewares."""

import functools
import logging

from aiohttp import web
from aiohttp.http import HttpProcessingError
from prometheus_client import CollectorRegistry

from ...common.lifecycle.reporter import Reporter
from ...common.net.api_keys import ApiKeys
from ...common.settings.router import RouterSettings
from ..requests.inference import Inference
from .access import allow_origins, require_key
from .adapters import Adapters
from .anthropic.routes import Anthropic
from .dialect import Dialect
from .errors import json_errors
from .monitoring import Monitoring
from .openai.routes import OpenAI
from .openapi import openapi_route
from .page.route import page_route
from .pooling.routes import Pooling
from .reading.ignored import IgnoredFields
from .reading.reader import BodyReader
from .request_ids import return_ids
from .responses.routes import Responses
from .routing import RouteTable
from .sagemaker import SageMaker

# The first also formats the errors of the routes that belong to no dialect, and of unknown paths.
DIALECTS: list[type[Dialect]] = [
    OpenAI,
    Responses,
    Anthropic,
    Pooling,
    SageMaker,
    Adapters,
]

SECONDS_FOR_LAST_WRITES = 0.5


def make_runner(
    inference: Inference, metrics: CollectorRegistry, settings: RouterSettings, reporter: Reporter
) -> web.AppRunner:
    app, telemetry = web.Application(), inference.telemetry
    reader = BodyReader(inference.memory, telemetry, IgnoredFields(functools.partial(reporter.log, "warning")))
    dialects = [dialect(inference, reader, settings) for dialect in DIALECTS]
    table = RouteTable(app, default_dialect=dialects[0])
    for dialect in dialects:
        table.add(dialect.routes(), dialect)
    table.add(Monitoring(inference, metrics).routes())
    table.add([page_route(), openapi_route(table, has_key=bool(settings.api_key))])

    app.middlewares.append(json_errors(table, telemetry))
    return_ids(app, always=settings.enable_request_id_headers)
    if settings.allowed_origins:
        allow_origins(app, settings.allowed_origins.split(","))
    if settings.api_key:
        app.middlewares.append(require_key(ApiKeys(settings.api_key), table, telemetry.count_refusal))

    logger = logging.getLogger(__name__)
    logger.addFilter(_is_our_fault)
    return web.AppRunner(
        app,
        handler_cancellation=True,  # Otherwise a handler would keep running after its client has left.
        auto_decompress=False,  # read_body decompresses, so that it can bound the size and name the fault.
        access_log=None,
        logger=logger,
        shutdown_timeout=SECONDS_FOR_LAST_WRITES,
    )


def _is_our_fault(record: logging.LogRecord) -> bool:
    """A client that sends malformed HTTP gets a 400, which is not worth a traceback in the server's log."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(error, HttpProcessingError | web.RequestPayloadError)
