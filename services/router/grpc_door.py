"""The public gRPC service."""

from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn

import grpc

from ..common.errors import Failure, RequestError
from ..common.net.api_keys import ApiKeys
from ..protocol import inference_pb2 as api
from .answer import Answer, Piece, join_calls
from .grpc_parsing import parse
from .inference import Inference
from .logprobs import spelled
from .observation import id_in_headers

Context = grpc.aio.ServicerContext[Any, Any]

SERVICE = api.DESCRIPTOR.services_by_name["Inference"]

_CODES = {
    Failure.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Failure.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Failure.UNAUTHENTICATED: grpc.StatusCode.UNAUTHENTICATED,
    Failure.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Failure.DEADLINE: grpc.StatusCode.DEADLINE_EXCEEDED,
    Failure.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Failure.INTERNAL: grpc.StatusCode.INTERNAL,
}
# A slow reader's pieces are joined. Cut them again, to stay far below the 4 MiB that clients take by default.
_TOKENS_PER_MESSAGE, _LOGPROBS_PER_MESSAGE = 512, 512 * 21


class InferenceService:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def add_to(self, server: grpc.aio.Server) -> None:
        """The generated code would parse each request before we could bound it, or word its refusal."""
        handlers = {method.name: self._handler(method) for method in SERVICE.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])

    async def Generate(self, request: api.GenerateRequest, context: Context) -> None:
        """gRPC cancels it at the call's deadline."""
        async with self._inference.generate([request], _headers(context)) as generation:
            async for answer, piece in generation.pieces():
                for response in _responses(answer, piece):
                    if response.finish_reason and generation.is_read:
                        response.usage.CopyFrom(generation.usage)
                    await context.write(response)

    async def Tokenize(self, request: api.TokenizeRequest, _: Context) -> api.TokenizeResponse:
        return api.TokenizeResponse(token_ids=await self._inference.tokenize(request))

    async def Detokenize(self, request: api.DetokenizeRequest, _: Context) -> api.DetokenizeResponse:
        return api.DetokenizeResponse(text=await self._inference.detokenize(request))

    async def GetModelInfo(self, request: api.GetModelInfoRequest, _: Context) -> api.GetModelInfoResponse:
        return self._inference.model_info(request.model)

    async def GetStatus(self, request: api.GetStatusRequest, _: Context) -> api.GetStatusResponse:
        return self._inference.status()

    def _handler(self, method: Any) -> Any:
        serve, kind = getattr(self, method.name), getattr(api, method.input_type.name)

        async def handle(wire: bytes, context: Context) -> Any:
            is_observed = False
            try:
                request = parse(kind, wire)
                is_observed = method.server_streaming
                return await serve(request, context)
            except RequestError as error:
                if not is_observed:
                    self._inference.log_refusal(id_in_headers(_headers(context)) or "-", method.name, error)
                await _abort(context, error)

        shape = grpc.unary_stream_rpc_method_handler if method.server_streaming else grpc.unary_unary_rpc_method_handler
        return shape(handle, response_serializer=getattr(api, method.output_type.name).SerializeToString)


class KeyCheck(grpc.aio.ServerInterceptor):
    def __init__(self, keys: ApiKeys, on_refusal: Callable[[RequestError], None]) -> None:
        self._keys, self._on_refusal = keys, on_refusal

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        call = handler_call_details
        if (refusal := self._keys.call_refusal(call.method, call.invocation_metadata)) is None:
            return await continuation(call)
        self._on_refusal(refusal)

        async def refuse(_: Any, context: Context) -> None:
            await _abort(context, refusal)

        return grpc.stream_stream_rpc_method_handler(refuse)  # This shape suits a call of any other, and reads nothing.


def _headers(context: Context) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}


def _responses(answer: Answer, piece: Piece) -> Iterator[api.GenerateResponse]:
    sampling = answer.prompt.work.sampling
    most = min(_TOKENS_PER_MESSAGE, _LOGPROBS_PER_MESSAGE // (1 + max(sampling.logprobs, sampling.prompt_logprobs)))
    if scores := answer.prompt_logprobs:
        answer.prompt_logprobs = ()
        for start in range(0, len(scores), most):
            entries = spelled(scores[start : start + most], answer.prompt.token_bytes)
            yield api.GenerateResponse(index=answer.index, prompt_logprobs=entries)
    for start in range(0, len(piece.token_ids) or 1, most):
        part = slice(start, start + most)
        response = api.GenerateResponse(token_ids=piece.token_ids[part], logprobs=piece.logprobs[part])
        response.index = answer.index
        if part.stop >= len(piece.token_ids):
            response.text, response.finish_reason = piece.text, piece.finish_reason
            if piece.finish_reason:
                response.fingerprint = answer.fingerprint
                if isinstance(answer.stop_reason, str):
                    response.stop_string = answer.stop_reason
                elif answer.stop_reason is not None:
                    response.stop_token_id = answer.stop_reason
            if piece.reasoning or piece.tool_calls:
                response.reasoning = piece.reasoning
                response.tool_calls.extend(join_calls(piece.tool_calls))
        yield response


async def _abort(context: Context, error: RequestError) -> NoReturn:
    seconds = error.retry_after
    retry = (("retry-after", str(seconds)), ("grpc-retry-pushback-ms", str(1000 * seconds))) if seconds else ()
    await context.abort(_CODES[error.failure], str(error), retry)
