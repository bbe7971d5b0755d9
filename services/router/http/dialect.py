"""What a dialect gives the server, and what it gets from it.

A dialect, such as OpenAI's, translates its bodies to the GenerateRequest that gRPC clients send, and translates the
deltas of the answers back. It gets admission, failover, limits, keys and telemetry from the code below it. To add one,
subclass `Dialect` in a folder of its own, and list it in `server.DIALECTS`.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

from aiohttp import web
from pydantic import BaseModel

from ...common.errors import RequestError
from ...common.settings.router import RouterSettings
from ...protocol.inference_pb2 import GenerateRequest
from ..records.request import RequestRecord
from ..requests.inference import Inference
from .reading.ignored import IgnoredFields
from .reading.json_types import Json
from .reading.reader import BodyReader
from .request_ids import request_id
from .route import Route

T = TypeVar("T")

DEFAULT_SETTINGS = RouterSettings()
API_KEY = web.RequestKey("api_key", str)  # The key that the request passed with, if the server has keys.
LOGS_ITSELF = web.RequestKey("logs_itself", bool)  # Set once a request's own telemetry will log how it ends.


class Dialect(ABC):
    error_schema: ClassVar[type[BaseModel]]  # Describes `error_body` in /openapi.json.

    def __init__(self, inference: Inference, reader: BodyReader, settings: RouterSettings = DEFAULT_SETTINGS) -> None:
        self.inference, self.reader, self.settings = inference, reader, settings

    @abstractmethod
    def routes(self) -> list[Route]:
        """A handler refuses a request by raising RequestError."""

    @abstractmethod
    def error_body(self, error: RequestError, status: int) -> Json:
        """The JSON of any error on one of its routes, such as a wrong key or a full queue."""

    def authorization(self, http: web.Request) -> str:
        """An API key that came outside the Authorization header, in the form `Bearer KEY`. Either one may pass.

        Anthropic's clients use this header on every route, also to list the models.
        """
        return f"Bearer {http.headers['X-Api-Key']}" if "X-Api-Key" in http.headers else ""

    async def read(self, http: web.Request, parse: Callable[[Any, IgnoredFields], T], max_bytes: int) -> T:
        """`BodyReader.read`, for a body that may have a `request_id`."""

        def note_id_and_parse(body: Any, ignored: IgnoredFields) -> T:
            # The id is taken before validation, so that a refusal is logged and returned under it too.
            match body:
                case {"request_id": str(given)}:
                    request_id(http, given)
            return parse(body, ignored)

        return await self.reader.read(http, note_id_and_parse, max_bytes)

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
