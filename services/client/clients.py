"""The two clients. They start their calls alike, and differ only in how they wait for them."""

import os
import ssl
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self, Unpack
from urllib.parse import urlsplit

import grpc

from ..protocol import inference_pb2 as api
from ..protocol.inference_pb2_grpc import InferenceStub
from .errors import blaming, closed, translated
from .requests import (
    Conversation,
    Inputs,
    Json,
    Options,
    PoolingOptions,
    Prompt,
    PromptOptions,
    ScoreOptions,
    Texts,
    make_pooling_request,
    make_request,
)
from .streams import AsyncStream, Stream, outcome

_FOR_EVER = 1e9  # To gRPC, a deadline that overflows has passed.
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_reconnect_backoff_ms", 1000),
    # A server whose machine vanished never closes its stream. Five minutes is as often as proxies allow by default.
    ("grpc.keepalive_time_ms", 300_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class _Caller:
    _grpc: Any  # The module that makes its channel.

    def __init__(
        self,
        address: str = "127.0.0.1:50051",
        *,
        model: str = "",
        api_key: str | None = None,
        ssl_ca_certs: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
    ) -> None:
        """`address` is HOST:PORT, or grpcs://HOST:PORT for TLS. `timeout` is the seconds that a whole call may take."""
        url = urlsplit(address if "://" in address else f"grpc://{address}")
        if url.scheme not in ("grpc", "grpcs") or not url.hostname or url.path.strip("/") or "@" in url.netloc:
            raise ValueError("address: give the server's gRPC port, as HOST:PORT or grpcs://HOST:PORT")
        if ssl_ca_certs is not None and url.scheme != "grpcs":
            raise ValueError("ssl_ca_certs: only a grpcs:// address uses TLS")
        key = os.environ.get("VLLM_API_KEY", "").strip().partition("\n")[0].strip() if api_key is None else api_key
        if not (key.isascii() and key.isprintable()):
            raise ValueError("api_key: it holds a character that is not printable ASCII")
        self._address, self.model, self._timeout = url.netloc, model, timeout
        self._credentials = _trusting(ssl_ca_certs) if url.scheme == "grpcs" else None
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        self._channel: Any = None
        self._lock, self._closed = threading.Lock(), False

    def _call(self, method: str, request: object, timeout: float | None = None) -> Any:
        with self._lock:
            if self._closed:
                raise closed()
            if self._channel is None:  # Made late, since an asyncio channel belongs to the loop that makes it.
                self._channel = (
                    self._grpc.secure_channel(self._address, self._credentials, _CHANNEL_OPTIONS)
                    if self._credentials
                    else self._grpc.insecure_channel(self._address, _CHANNEL_OPTIONS)
                )
                self._stub = InferenceStub(self._channel)
        seconds = self._timeout if timeout is None else timeout
        seconds = None if seconds is None or seconds > _FOR_EVER else seconds
        with translated():
            return getattr(self._stub, method)(request, metadata=self._metadata, timeout=seconds)

    def _generate(self, prompt: Prompt, n: int, timeout: float | None, options: Json) -> Any:
        return self._call("Generate", make_request(api.GenerateRequest, self.model, prompt, options, n), timeout)

    def _embed(self, inputs: Inputs, dimensions: int | None, timeout: float | None, options: Json) -> Any:
        request = make_pooling_request(api.EmbedRequest, self.model, options, inputs=inputs, dimensions=dimensions)
        return self._call("Embed", request, timeout)

    def _score(self, queries: Texts, documents: Texts, timeout: float | None, options: Json) -> Any:
        request = make_pooling_request(api.ScoreRequest, self.model, options, queries=queries, documents=documents)
        return self._call("Score", request, timeout)

    def _classify(self, inputs: Inputs, timeout: float | None, options: Json) -> Any:
        return self._call(
            "Classify", make_pooling_request(api.ClassifyRequest, self.model, options, inputs=inputs), timeout
        )

    def _tokenize(self, prompt: str | Conversation, options: Json) -> Any:
        return self._call("Tokenize", make_request(api.TokenizeRequest, self.model, prompt, options))

    def _detokenize(self, token_ids: Sequence[int], skip: bool) -> Any:
        with blaming("token_ids"):
            request = api.DetokenizeRequest(model=self.model, token_ids=token_ids, skip_special_tokens=skip)
        return self._call("Detokenize", request)

    def _model_info(self) -> Any:
        return self._call("GetModelInfo", api.GetModelInfoRequest(model=self.model))

    def _status(self) -> Any:
        return self._call("GetStatus", api.GetStatusRequest())

    def _close(self) -> Any:
        with self._lock:
            self._closed = True
        return self._channel and self._channel.close()


def _trusting(path: str | os.PathLike[str] | None) -> grpc.ChannelCredentials:
    if path is None:
        return grpc.ssl_channel_credentials()
    authorities = Path(path).read_bytes()
    try:  # gRPC would accept a bad file, and then fail every handshake.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except ssl.SSLError:
        raise ValueError(f"ssl_ca_certs: {path} holds no PEM certificate") from None
    return grpc.ssl_channel_credentials(authorities)


class Client(_Caller):
    """Calls a Tokenyard router over gRPC. Threads may share one."""

    _grpc = grpc

    def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        """Continue a text or token ids, or answer a list of messages."""
        return self.sample(prompt, 1, timeout=timeout, **options)[0]

    def sample(
        self, prompt: Prompt, n: int, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[api.GenerateResponse]:
        """Like `generate`, for `n` answers."""
        with self.stream(prompt, n, timeout=timeout, **options) as stream:
            for _ in stream:
                pass
        return stream.answers()

    def stream(self, prompt: Prompt, n: int = 1, *, timeout: float | None = None, **options: Unpack[Options]) -> Stream:
        """Like `sample`, but yields each delta as it arrives."""
        return Stream(self._generate(prompt, n, timeout, options), n)

    def embed(
        self,
        inputs: Inputs,
        *,
        dimensions: int | None = None,
        timeout: float | None = None,
        **options: Unpack[PoolingOptions],
    ) -> list[list[float]]:
        """A vector for one text, or for each of a list of texts, lists of token ids or conversations."""
        return [list(each.values) for each in self._embed(inputs, dimensions, timeout, options).embeddings]

    def score(
        self, queries: Texts, documents: Texts, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> list[float]:
        """Each document's relevance to the one query, or to its own."""
        return list(self._score(queries, documents, timeout, options).scores)

    def classify(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[PoolingOptions]
    ) -> list[api.Classification]:
        return list(self._classify(inputs, timeout, options).classifications)

    def tokenize(self, prompt: str | Conversation, **options: Unpack[PromptOptions]) -> list[int]:
        return list(self._tokenize(prompt, options).token_ids)

    def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str(self._detokenize(token_ids, skip_special_tokens).text)

    def model_info(self) -> api.GetModelInfoResponse:
        return self._model_info()  # type: ignore[no-any-return]

    def status(self) -> api.GetStatusResponse:
        return self._status()  # type: ignore[no-any-return]

    def close(self) -> None:
        """Close the connection, which cancels any calls that are under way."""
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Caller):
    """`Client`, for asyncio. It belongs to the event loop that makes its first call."""

    _grpc = grpc.aio

    async def generate(
        self, prompt: Prompt, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> api.GenerateResponse:
        return (await self.sample(prompt, 1, timeout=timeout, **options))[0]

    async def sample(
        self, prompt: Prompt, n: int, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> list[api.GenerateResponse]:
        async with self.stream(prompt, n, timeout=timeout, **options) as stream:
            async for _ in stream:
                pass
        return stream.answers()

    def stream(
        self, prompt: Prompt, n: int = 1, *, timeout: float | None = None, **options: Unpack[Options]
    ) -> AsyncStream:
        return AsyncStream(self._generate(prompt, n, timeout, options), n)

    async def embed(
        self,
        inputs: Inputs,
        *,
        dimensions: int | None = None,
        timeout: float | None = None,
        **options: Unpack[PoolingOptions],
    ) -> list[list[float]]:
        return [
            list(each.values) for each in (await outcome(self._embed(inputs, dimensions, timeout, options))).embeddings
        ]

    async def score(
        self, queries: Texts, documents: Texts, *, timeout: float | None = None, **options: Unpack[ScoreOptions]
    ) -> list[float]:
        return list((await outcome(self._score(queries, documents, timeout, options))).scores)

    async def classify(
        self, inputs: Inputs, *, timeout: float | None = None, **options: Unpack[PoolingOptions]
    ) -> list[api.Classification]:
        return list((await outcome(self._classify(inputs, timeout, options))).classifications)

    async def tokenize(self, prompt: str | Conversation, **options: Unpack[PromptOptions]) -> list[int]:
        return list((await outcome(self._tokenize(prompt, options))).token_ids)

    async def detokenize(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return str((await outcome(self._detokenize(token_ids, skip_special_tokens))).text)

    async def model_info(self) -> api.GetModelInfoResponse:
        return await outcome(self._model_info())  # type: ignore[no-any-return]

    async def status(self) -> api.GetStatusResponse:
        return await outcome(self._status())  # type: ignore[no-any-return]

    async def close(self) -> None:
        if closing := self._close():
            await closing

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
