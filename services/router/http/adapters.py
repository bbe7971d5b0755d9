"""vLLM's routes for loading and unloading LoRA adapters. Like vLLM's, they answer in plain text."""

import functools
from typing import Annotated, ClassVar

from aiohttp import web

from ...common.errors import RequestError
from .dialect import Dialect
from .openai.errors import ErrorResponse, describe_error
from .reading.declaration import Declaration, Ignored, doc, read
from .reading.json_types import Boolean, Json
from .route import Route

_MAX_BYTES = 64 * 1024


class UnloadRequest(Declaration):
    ignored: ClassVar[Ignored] = ("lora_int_id",)

    lora_name: Annotated[str, doc("What requests give as their `model`.")]


class LoadRequest(UnloadRequest):
    lora_path: Annotated[str, doc("A folder, a hub name or an S3 prefix, within --allowed-lora-sources.")]
    load_inplace: Annotated[Boolean | None, doc("Replace an adapter that has this name.")] = None
    model: Annotated[str | None, doc("The base model, if several take adapters.")] = None


class Adapters(Dialect):
    error_schema = ErrorResponse

    def routes(self) -> list[Route]:
        route = functools.partial(Route, "POST", media_type="text/plain")
        return [
            route("/v1/load_lora_adapter", self.load, "Load an adapter on every worker.", LoadRequest),
            route("/v1/unload_lora_adapter", self.unload, "Unload an adapter from every worker.", UnloadRequest),
        ]

    def error_body(self, error: RequestError, status: int) -> Json:
        return describe_error(error, status)

    async def load(self, http: web.Request) -> web.Response:
        fields = await self.read(http, functools.partial(read, LoadRequest), _MAX_BYTES)
        name, in_place = fields.lora_name, bool(fields.load_inplace)
        return _success(
            name, "added", await self.inference.load_adapter(name, fields.lora_path, fields.model or "", in_place)
        )

    async def unload(self, http: web.Request) -> web.Response:
        name = (await self.read(http, functools.partial(read, UnloadRequest), _MAX_BYTES)).lora_name
        return _success(name, "removed", await self.inference.unload_adapter(name))


def _success(name: str, done: str, remarks: list[str]) -> web.Response:
    text = " ".join([f"Success: LoRA adapter '{name}' {done} successfully.", *remarks])
    return web.Response(text=text, headers={"X-Content-Type-Options": "nosniff"})
