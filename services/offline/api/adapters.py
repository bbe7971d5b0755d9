"""vLLM's offline calls name an adapter by its path. Each is loaded when it is first used."""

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
    lora_int_id: int = 0  # vLLM tells adapters apart by it. Here their names do that.
    lora_path: str | os.PathLike[str] = ""  # It may be left out for one of `lora_modules`.


LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None


class Adapters:
    def __init__(self, server: PrivateServer) -> None:
        self._server = server
        self._paths = dict(server.services.worker.lora_modules)

    def models_for(self, given: LoRARequests, count: int) -> list[str | None]:
        """Each prompt's `model`."""
        requests = for_each("lora_request", given, count)
        for request in filter(None, requests):
            if (path := os.fspath(request.lora_path)) and self._paths.get(request.lora_name) != path:
                if not self._server.services.worker.allowed_lora_sources:
                    raise ValueError("lora_request: it needs LLM(enable_lora=True)")
                run_all(self._server, _load, [(request.lora_name, path)])
                self._paths[request.lora_name] = path
        return [request and request.lora_name for request in requests]


async def _load(connection: Connection, adapter: tuple[str, str]) -> None:
    body = {"lora_name": adapter[0], "lora_path": adapter[1], "load_inplace": True}
    if (reply := await connection.post("/v1/load_lora_adapter", msgspec.json.encode(body))).status != 200:
        raise (ValueError if reply.status < 500 else RuntimeError)(f"lora_request: {reply.error()[1]}")
