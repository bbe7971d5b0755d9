"""SageMaker has one route for every kind of request, so the body says which is meant."""

import functools
from collections.abc import Awaitable, Callable
from typing import Any

from aiohttp import web

from ...common.errors import RequestError
from ...common.requests.limits import MAX_REQUEST_BYTES
from ...common.settings.router import RouterSettings
from ..requests.inference import Inference
from .dialect import DEFAULT_SETTINGS, Dialect
from .openai.errors import ErrorResponse, describe_error
from .openai.requests import parse_chat, parse_completion
from .openai.routes import OpenAI
from .pooling.requests import QUERY_NAMES, parse_classification, parse_embedding, parse_rerank, parse_score
from .pooling.routes import Pooling
from .reading.ignored import IgnoredFields
from .reading.json_types import Json
from .reading.reader import BodyReader
from .route import Route

Parse = Callable[[Any, IgnoredFields], Any]
Answer = Callable[[web.Request, Any], Awaitable[web.StreamResponse]]


class SageMaker(Dialect):
    error_schema = ErrorResponse

    def __init__(self, inference: Inference, reader: BodyReader, settings: RouterSettings = DEFAULT_SETTINGS) -> None:
        super().__init__(inference, reader, settings)
        self._openai, self._pooling = OpenAI(inference, reader, settings), Pooling(inference, reader, settings)

    def routes(self) -> list[Route]:
        return [Route("POST", "/invocations", self.invocations, "For SageMaker: whichever request its body is.")]

    def error_body(self, error: RequestError, status: int) -> Json:
        return describe_error(error, status)

    async def invocations(self, http: web.Request) -> web.StreamResponse:
        models = self.inference.status().models
        classifiers, embeds = (
            [each for each in models if "classify" in each.tasks],
            any("embed" in each.tasks for each in models),
        )
        names = {name for each in classifiers for name in (*each.names, *each.adapters, *[""] * (not embeds))}
        answer, parsed = await self.read(http, functools.partial(self._parse, names), MAX_REQUEST_BYTES)
        return await answer(http, parsed)

    def _parse(self, classifiers: set[str], body: Any, ignored: IgnoredFields) -> tuple[Answer, Any]:
        openai, pooling = self._openai, self._pooling
        is_object = isinstance(body, dict)
        classifies = is_object and str(body.get("model") or "") in classifiers
        by_field: dict[str, tuple[Parse, Answer]] = {
            "messages": (parse_chat, openai.answer_chat),
            "prompt": (parse_completion, openai.answer_completion),
            "input": (parse_embedding, pooling.answer_embedding),
            "query": (parse_rerank, pooling.answer_rerank),
            **dict.fromkeys(QUERY_NAMES, (parse_score, pooling.answer_score)),
        }
        if classifies:
            by_field["input"] = parse_classification, pooling.answer_classification
        if not (field := next((name for name in by_field if not is_object or body.get(name) is not None), "")):
            raise RequestError(
                "body", "it must have messages, for a chat, or prompt, for a completion, or input or query"
            )
        parse, answer = by_field[field]
        return answer, parse(body, ignored)
