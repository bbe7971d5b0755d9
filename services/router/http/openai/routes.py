"""The dialect's routes. Each reads a body, calls `Inference`, and formats what comes back."""

import time
from typing import Any

from aiohttp import web

from ....common.errors import RequestError
from ....common.requests.limits import MAX_REQUEST_BYTES, MAX_TEXT_BYTES
from ....common.settings.router import RouterSettings
from ....protocol.inference_pb2 import DetokenizeRequest, GenerateRequest, GetModelInfoResponse
from ...records.request import RequestRecord
from ...records.unstreamed import gather_answers
from ...requests.inference import Inference
from ..dialect import DEFAULT_SETTINGS, Dialect
from ..reading.json_types import Json
from ..reading.reader import BodyReader
from ..route import Route
from ..translation.names import client_names
from ..writing.responses import json_response, send_events, send_lazy_json
from . import declarations as declared
from .chat_responder import ChatResponder
from .completion_responder import CompletionResponder, distinct_name
from .errors import ErrorResponse, describe_error, with_client_names
from .events import EventWriter
from .requests import ParsedRequest, parse_chat, parse_completion, parse_detokenize, parse_tokenize
from .responder import Responder

_COMPLETION_MAX_TOKENS = 16  # OpenAI's default on that route.


class OpenAI(Dialect):
    error_schema = ErrorResponse

    def __init__(self, inference: Inference, reader: BodyReader, settings: RouterSettings = DEFAULT_SETTINGS) -> None:
        super().__init__(inference, reader, settings)
        self._started = int(time.time())

    def routes(self) -> list[Route]:
        return [
            Route("POST", "/v1/chat/completions", self.chat, "The next turn of a conversation.", declared.ChatRequest),
            Route("POST", "/v1/completions", self.completions, "Continuations of prompts.", declared.CompletionRequest),
            Route("GET", "/v1/models", self.models, "The served names."),
            Route("GET", "/v1/models/{name:.+}", self.model, "One served name."),
            Route("POST", "/tokenize", self.tokenize, "The token ids of a prompt or a chat.", declared.TokenizeRequest),
            Route("POST", "/detokenize", self.detokenize, "The text of token ids.", declared.DetokenizeRequest),
        ]

    def error_body(self, error: RequestError, status: int) -> Json:
        return describe_error(error, status)

    async def chat(self, http: web.Request) -> web.StreamResponse:
        return await self.answer_chat(http, await self.read(http, parse_chat, MAX_REQUEST_BYTES))

    async def completions(self, http: web.Request) -> web.StreamResponse:
        return await self.answer_completion(http, await self.read(http, parse_completion, MAX_TEXT_BYTES))

    async def models(self, _: web.Request) -> web.Response:
        cards = [self._card(name, model) for model in self.inference.models() for name in model.names]
        return json_response({"object": "list", "data": cards})

    async def model(self, http: web.Request) -> web.Response:
        name = http.match_info["name"]
        return json_response(self._card(name, self.inference.model_info(name)))

    async def tokenize(self, http: web.Request) -> web.Response:
        request, with_texts = await self.read(http, parse_tokenize, MAX_REQUEST_BYTES)
        with client_names({}, with_client_names):
            ids = await self.inference.tokenize(request)
        token_bytes = await self.inference.token_bytes(request.model) if with_texts else None
        return json_response(
            {
                "count": len(ids),
                "max_model_len": self.inference.model_info(request.model).max_model_len,
                "tokens": ids,
                "token_strs": None if token_bytes is None else [distinct_name(token_bytes[token]) for token in ids],
            }
        )

    async def detokenize(self, http: web.Request) -> web.Response:
        request = await self.read(http, parse_detokenize, MAX_TEXT_BYTES)
        with client_names({"token_ids": "tokens"}, with_client_names):
            return json_response({"prompt": await self.inference.detokenize(request)})

    async def answer_chat(self, http: web.Request, request: ParsedRequest[declared.ChatRequest]) -> web.StreamResponse:
        fields = request.fields
        with client_names(request.aliases, with_client_names):
            async with self.generate(http, request.prompts, "chatcmpl-", seconds=fields.timeout) as record:
                return await _respond(http, request, record, ChatResponder(fields, record))

    async def answer_completion(
        self, http: web.Request, request: ParsedRequest[declared.CompletionRequest]
    ) -> web.StreamResponse:
        fields, prompts = request.fields, request.prompts
        if fields.echo:
            self.inference.require_tokenizer(prompts[0].model, "echo")
        with client_names(request.aliases, with_client_names):
            async with self.generate(http, prompts, "cmpl-", _COMPLETION_MAX_TOKENS, fields.timeout) as record:
                echoes = await self._echoes(prompts, record) if fields.echo else []
                return await _respond(http, request, record, CompletionResponder(fields, record, echoes))

    async def _echoes(self, prompts: list[GenerateRequest], record: RequestRecord) -> list[str]:
        """The text of each prompt, after any truncation."""
        texts = []
        for given, answer in zip(prompts, record.answers[:: record.n], strict=True):
            if given.prompt and not answer.prompt.is_truncated:
                texts.append(given.prompt)
            else:
                kept = DetokenizeRequest(model=answer.prompt.model, token_ids=answer.prompt.work.prompt_ids)
                texts.append(await self.inference.detokenize(kept))
        return texts

    def _card(self, name: str, model: GetModelInfoResponse) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "tokenyard",
            "max_model_len": model.max_model_len,
            "parent": model.parent or None,
            "tasks": list(model.tasks),
        }


async def _respond(
    http: web.Request, request: ParsedRequest[Any], record: RequestRecord, responder: Responder[Any]
) -> web.StreamResponse:
    if request.fields.stream:
        return await send_events(http, EventWriter(record, responder, request.aliases).write)
    return await send_lazy_json(http, responder.whole(await gather_answers(record)))
