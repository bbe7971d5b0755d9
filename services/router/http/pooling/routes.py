"""Each route reads a body, calls `Inference.pool`, and formats what comes back."""

import base64
import time
from typing import Any

from aiohttp import web

from ....common.errors import RequestError
from ....common.requests.limits import MAX_TEXT_BYTES
from ....protocol import inference_pb2 as api
from ...requests.pooled_results import PooledResults, floats_of
from ..dialect import LOGS_ITSELF, Dialect
from ..openai.errors import ErrorResponse, describe_error
from ..reading.json_types import Json
from ..request_ids import request_id
from ..route import Route
from ..translation.names import Aliases, client_names
from ..writing.responses import send_lazy_json
from . import declarations as declared
from .requests import Parsed, parse_classification, parse_embedding, parse_rerank, parse_score

_RERANK = "Documents in the order of their relevance to a query."
_SCORE = "A score for each pair of a query and a document."


class Pooling(Dialect):
    error_schema = ErrorResponse

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/embeddings", self.embeddings, "A vector for each input.", declared.EmbeddingRequest),
            *(Route("POST", f"{at}/rerank", self.rerank, _RERANK, declared.RerankRequest) for at in ("/v1", "/v2", "")),
            *(Route("POST", f"{at}/score", self.score, _SCORE, declared.ScoreRequest) for at in ("/v1", "")),
            Route("POST", "/classify", self.classify, "The classes of each input.", declared.ClassifyRequest),
        ]

    def error_body(self, error: RequestError, status: int) -> Json:
        return describe_error(error, status)

    async def embeddings(self, http: web.Request) -> web.StreamResponse:
        return await self.answer_embedding(http, await self.read(http, parse_embedding, MAX_TEXT_BYTES))

    async def rerank(self, http: web.Request) -> web.StreamResponse:
        return await self.answer_rerank(http, await self.read(http, parse_rerank, MAX_TEXT_BYTES))

    async def score(self, http: web.Request) -> web.StreamResponse:
        return await self.answer_score(http, await self.read(http, parse_score, MAX_TEXT_BYTES))

    async def classify(self, http: web.Request) -> web.StreamResponse:
        return await self.answer_classification(http, await self.read(http, parse_classification, MAX_TEXT_BYTES))

    async def answer_embedding(
        self, http: web.Request, parsed: Parsed[declared.EmbeddingRequest, api.EmbedRequest]
    ) -> web.StreamResponse:
        results = await self._pool(http, parsed, "embd-")
        vectors = map(_as_base64 if parsed.fields.encoding_format == "base64" else floats_of, results.rows)
        data = ({"index": index, "object": "embedding", "embedding": each} for index, each in enumerate(vectors))
        return await send_lazy_json(http, _list_of(results, data))

    async def answer_rerank(
        self, http: web.Request, parsed: Parsed[declared.RerankRequest, api.ScoreRequest]
    ) -> web.StreamResponse:
        (fields, request, _), results = parsed, await self._pool(http, parsed, "rerank-")
        ranked = sorted(enumerate(await results.scores(1)), key=lambda each: -each[1])[: fields.top_n or None]
        entries: list[Json] = [{"index": index, "relevance_score": score} for index, score in ranked]
        for entry in entries if fields.return_documents is not False else ():
            entry["document"] = {"text": request.documents[entry["index"]]}
        head = {"id": results.id, "model": results.name, "usage": _usage(results)}
        return await send_lazy_json(http, head | {"results": iter(entries)})

    async def answer_score(
        self, http: web.Request, parsed: Parsed[declared.ScoreRequest, api.ScoreRequest]
    ) -> web.StreamResponse:
        results = await self._pool(http, parsed, "score-")
        scores = await results.scores(len(parsed.request.queries))
        data = [{"index": index, "object": "score", "score": score} for index, score in enumerate(scores)]
        return await send_lazy_json(http, _list_of(results, data))

    async def answer_classification(
        self, http: web.Request, parsed: Parsed[declared.ClassifyRequest, api.ClassifyRequest]
    ) -> web.StreamResponse:
        results = await self._pool(http, parsed, "classify-")
        classes = enumerate(map(results.classified, results.rows))
        data = (
            {"index": at, "label": label, "probs": probs, "num_classes": len(probs)} for at, (label, probs) in classes
        )
        return await send_lazy_json(http, _list_of(results, data))

    async def _pool(self, http: web.Request, parsed: Parsed[Any, Any], id_prefix: str) -> PooledResults:
        http[LOGS_ITSELF] = True
        with client_names(parsed.aliases, _with_client_names):
            own_id = id_prefix + request_id(http)
            return await self.inference.pool(parsed.request, own_id, http.headers, parsed.fields.timeout)


def _with_client_names(error: RequestError, aliases: Aliases) -> RequestError:
    name, bracket, rest = error.field.partition("[")
    alias = aliases.get(name, name)
    field = alias if name != alias and alias in ("messages", "query") else alias + bracket + rest
    return RequestError(field, error.reason, error.failure, error.retry_after)


def _as_base64(row: bytes) -> str:
    return base64.b64encode(row).decode()


def _usage(results: PooledResults) -> Json:
    return {"prompt_tokens": results.usage.prompt_tokens, "total_tokens": results.usage.total_tokens}


def _list_of(results: PooledResults, data: object) -> Json:
    head = {"id": results.id, "object": "list", "created": int(time.time()), "model": results.name}
    return head | {"data": data, "usage": _usage(results) | {"completion_tokens": 0}}
