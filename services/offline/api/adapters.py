"""vLLM's offline calls name an adapter by its path. Each is loaded when it is first used."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from ..server.connection import Connection
from ..server.private_server import PrivateServer
from .calls import run_all
from .prompts import for_each

ANYWHERE = ("/", "s3://", "hf://")  # The caller is the operator, and nobody else can reach this server.


@dataclass(frozen=True)
class LoRARequest:
    lora_name: str
    lora_int_id: int = 0  # As in vLLM, a new number makes the path be read again.
    lora_path: str | os.PathLike[str] = ""  # It may be left out for one of `lora_modules`.


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class Adapters:
    def __init__(self, server: PrivateServer) -> None:
        self._server = server
        self._at_start = dict(server.services.worker.lora_modules)
        self._loaded: dict[LoRARequest, str] = {}  # Each one's name on the server.
        self._numbers = itertools.count()

    def models_for(self, given: LoRARequests, count: int) -> list[str | None]:
        """Each prompt's `model`."""
        requests = [given] if isinstance(given, str) else for_each("lora_request", given, count)
        if not all(isinstance(each, LoRARequest | None) for each in requests):
            raise TypeError("lora_request: it must be a LoRARequest, or a list with one or None for each prompt")
        wanted = dict.fromkeys(filter(None, requests))
        names = {each.lora_name for each in wanted}
        for replaced in [each for each in self._loaded if each.lora_name in names and each not in wanted]:
            run_all(self._server, _change, [{"lora_name": self._loaded.pop(replaced)}])
        return [request and self._model_for(request) for request in requests]

    def _model_for(self, request: LoRARequest) -> str:
        if (path := os.fspath(request.lora_path)) in ("", self._at_start.get(request.lora_name)):
            return request.lora_name
        if request not in self._loaded:
            if not self._server.services.worker.allowed_lora_sources:
                raise ValueError("lora_request: it needs LLM(enable_lora=True)")
            name = f"lora_request {next(self._numbers)}"
            run_all(self._server, _change, [{"lora_name": name, "lora_path": path}])
            self._loaded[request] = name
        return self._loaded[request]


async def _change(connection: Connection, body: dict[str, str]) -> None:
    route = "/v1/load_lora_adapter" if "lora_path" in body else "/v1/unload_lora_adapter"
    if (reply := await connection.post(route, msgspec.json.encode(body))).status != 200:
        raise (ValueError if reply.status < 500 else RuntimeError)(f"lora_request: {reply.error()[1]}")
