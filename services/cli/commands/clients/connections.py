"""A streaming client for any OpenAI-style server, and one with the same interface for Tokenyard's gRPC API."""

import contextlib
import math
import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any, NamedTuple, Protocol
from urllib.parse import urlsplit

import aiohttp
import grpc
import msgspec
from google.protobuf import json_format

from ....client import AsyncClient, ClientError
from ....common.errors import Diagnosis, brief
from ....common.net.tls import read_authorities
from ....protocol import inference_pb2
from .client_settings import ServerSettings, TargetSettings

Prompt = str | list[int] | list[dict[str, str]]  # A text, token ids, or messages.

_CONNECT_SECONDS = 10
_START_A_SERVER = "check the address, or start a server with `tokenyard serve MODEL`"


class Chunk(NamedTuple):
    text: str
    tokens: int  # 0 for a chunk that only carries a role or the usage, and 1 if the server does not say.
    usage: tuple[int, int] | None = None  # The prompt's tokens, and the answer's.


class Connection(Protocol):
    model: str

    async def first_model(self) -> str: ...

    async def status(self) -> inference_pb2.GetStatusResponse: ...

    def stream(self, prompt: Prompt, sampling: dict[str, Any]) -> AsyncIterator[Chunk]:
        """Any failure is a Diagnosis."""
        ...


@contextlib.asynccontextmanager
async def connect(target: TargetSettings) -> AsyncIterator[Connection]:
    async with open_connection(target) as connection:
        connection.model = target.model_name or await connection.first_model()
        yield connection


@contextlib.asynccontextmanager
async def open_connection(target: ServerSettings) -> AsyncIterator[Connection]:
    if target.api_key and not (target.api_key.isascii() and target.api_key.isprintable()):
        raise Diagnosis(
            "cannot send --api-key",
            where="reading the command line",
            because="it holds a character that is not printable ASCII, such as the end of a line",
            fix="copy the key again, with nothing around it",
        )
    headers = {"authorization": f"Bearer {target.api_key}"} if target.api_key else {}
    url, trusted = urlsplit(target.url), target.ssl_ca_certs
    if trusted:
        read_authorities("--ssl-ca-certs", trusted)
    if trusted and url.scheme not in ("https", "grpcs"):
        because = f"{url.scheme}:// does not use TLS"
        raise Diagnosis(
            "cannot use --ssl-ca-certs", where="setting up TLS", because=because, fix=f"give {url.scheme}s://"
        )
    async with contextlib.AsyncExitStack() as stack:
        if url.scheme in ("grpc", "grpcs"):
            address, key = f"{url.scheme}://{url.netloc.rpartition('@')[2]}", target.api_key or ""
            client = AsyncClient(address, api_key=key, ssl_ca_certs=trusted or None, timeout=_CONNECT_SECONDS)
            yield _Grpc(target.url, await stack.enter_async_context(client))
        else:
            session = aiohttp.ClientSession(
                headers=headers,
                connector=aiohttp.TCPConnector(
                    limit=0, ssl=ssl.create_default_context(cafile=trusted) if trusted else True
                ),
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS),
                read_bufsize=1 << 23,  # The longest line is twice this, and one may hold a prompt's ids.
            )
            yield _Http(target.url, await stack.enter_async_context(session))


def _failure(url: str, because: str, fix: str = "change the request as the server says") -> Diagnosis:
    return Diagnosis("the request failed", where=f"talking to {url}", because=because, fix=fix)


def _is_chat(prompt: Prompt) -> bool:
    return bool(prompt) and isinstance(prompt[0], dict)


class _Http:
    model = ""

    def __init__(self, url: str, session: aiohttp.ClientSession) -> None:
        self._url = url.rstrip("/") + ("" if urlsplit(url).path.strip("/") else "/v1")
        self._session = session

    async def first_model(self) -> str:
        async with self._request("GET", self._url + "/models") as response:
            return str(msgspec.json.decode(await response.read())["data"][0]["id"])

    async def status(self) -> inference_pb2.GetStatusResponse:
        async with self._request("GET", self._url.removesuffix("/v1") + "/status") as response:
            return json_format.Parse(await response.read(), inference_pb2.GetStatusResponse(), True)

    async def stream(self, prompt: Prompt, sampling: dict[str, Any]) -> AsyncIterator[Chunk]:
        route, field = ("/chat/completions", "messages") if _is_chat(prompt) else ("/completions", "prompt")
        body = {"model": self.model, field: prompt, "stream": True, "stream_options": {"include_usage": True}}
        if field == "prompt" and not isinstance(prompt, str):
            body["return_token_ids"] = True  # The answer to token ids may have no text.
        finished = False
        async with self._request("POST", self._url + route, body | sampling) as response:
            async for line in response.content:
                if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                    continue
                event = msgspec.json.decode(line[5:])
                if event.get("error"):
                    raise _failure(self._url, _message_of(event), "send it again")
                choice, usage = (event.get("choices") or [{}])[0], event.get("usage")
                text = choice.get("text", (choice.get("delta") or {}).get("content"))
                finished |= bool(choice.get("finish_reason"))
                counts = (usage["prompt_tokens"], usage["completion_tokens"]) if usage else None
                ids = choice.get("token_ids")
                yield Chunk(text or "", int(bool(text) or "text" in choice) if ids is None else len(ids), counts)
        if not finished:
            raise _failure(self._url, "the stream ended before the answer did", "send it again")

    @contextlib.asynccontextmanager
    async def _request(self, method: str, url: str, body: Any = None) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.request(method, url, json=body) as response:
                if response.status != 200:
                    text = await response.text(errors="replace")
                    with contextlib.suppress(msgspec.DecodeError):
                        text = _message_of(msgspec.json.decode(text))
                    raise _failure(self._url, f"status {response.status}: {text[:500]}")
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            raise _failure(self._url, brief(error), _START_A_SERVER) from None
        except (ValueError, LookupError, TypeError, AttributeError, msgspec.DecodeError, json_format.Error) as error:
            raise _failure(
                self._url, f"its answer is not in OpenAI's format: {brief(error)}", _START_A_SERVER
            ) from None


def _message_of(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    return str(error.get("message", error) if isinstance(error, dict) else error)


class _Grpc:
    model = ""

    def __init__(self, url: str, client: AsyncClient) -> None:
        self._url, self._client = url, client

    async def first_model(self) -> str:
        if not (models := sorted((await self.status()).models, key=_least_fit_for_chat)):
            raise _failure(self._url, "the server has no worker yet", "wait until it is ready")
        return models[0].names[0]

    async def status(self) -> inference_pb2.GetStatusResponse:
        with self._errors():
            return await self._client.status()

    async def stream(self, prompt: Prompt, sampling: dict[str, Any]) -> AsyncIterator[Chunk]:
        self._client.model = self.model
        with self._errors():
            async for reply in self._client.stream(prompt, timeout=math.inf, **sampling):
                usage = (reply.usage.prompt_tokens, reply.usage.completion_tokens) if reply.finish_reason else None
                yield Chunk(reply.text, len(reply.token_ids), usage)

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except ClientError as error:
            if error.code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED):
                raise _failure(self._url, str(error), _START_A_SERVER) from None
            raise _failure(self._url, str(error)) from None


def _least_fit_for_chat(model: inference_pb2.ModelStatus) -> tuple[bool, bool]:
    return bool(model.tasks) and "generate" not in model.tasks, not model.ready
