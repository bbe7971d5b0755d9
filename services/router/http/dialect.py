"""What a dialect gives the server, and what it gets from it.

A dialect, such as OpenAI's, translates its bodies to the GenerateRequest that gRPC clients send, and translates the
deltas of the answers back. It gets admission, failover, limits, keys and telemetry from the code below it. To add one,
subclass `Dialect` in a folder of its own, and list it in `server.DIALECTS`.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from aiohttp import web
from pydantic import BaseModel

from ...common.errors import RequestError
from ...protocol.inference_pb2 import GenerateRequest
from ..records.request import RequestRecord
from ..requests.inference import Inference
from .reading.json_types import Json
from .reading.reader import BodyReader
from .request_ids import request_id
from .route import Route

LOGS_ITSELF = web.RequestKey("logs_itself", bool)  # Set once a request's own telemetry will log how it ends.


class Dialect(ABC):
    error_schema: ClassVar[type[BaseModel]]  # Describes `error_body` in /openapi.json.

    def __init__(self, inference: Inference, reader: BodyReader) -> None:
        self.inference, self.reader = inference, reader

    @abstractmethod
    def routes(self) -> list[Route]:
        """A handler refuses a request by raising RequestError."""

    @abstractmethod
    def error_body(self, error: RequestError, status: int) -> Json:
        """The JSON of any error on one of its routes, such as a wrong key or a full queue."""

    def authorization(self, http: web.Request) -> str:
        """The client's API key, in the form `Bearer KEY`."""
        return http.headers.get("Authorization", "")

    def generate(
        self,
        http: web.Request,
        prompts: Sequence[GenerateRequest],
        id_prefix: str,
        default_max_tokens: int | None = None,
        seconds: float | None = None,
    ) -> contextlib.AbstractAsyncContextManager[RequestRecord]:
        """`Inference.generate`, with the id and the trace context of this HTTP request."""
        http[LOGS_ITSELF] = True
        return self.inference.generate(prompts, id_prefix + request_id(http), http.headers, default_max_tokens, seconds)
