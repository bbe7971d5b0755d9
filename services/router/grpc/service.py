"""The public gRPC service."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, NoReturn

import grpc

from ...common.errors import Failure, RequestError
from ...common.net.api_keys import ApiKeys
from ...protocol import inference_pb2 as api
from ..records.answer import Answer
from ..records.delta import Delta, join_calls
from ..records.logprobs import with_token_text
from ..requests.inference import Inference
from ..requests.pooled_inputs import PoolingRequest
from ..requests.pooled_results import PooledResults, floats_of
from ..telemetry.request_telemetry import id_in_headers
from .parsing import parse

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
# A slow client's deltas get joined. They are split again, to stay far below the 4 MiB that clients accept by default.
_TOKENS_PER_MESSAGE, _LOGPROBS_PER_MESSAGE = 512, 512 * 21
_ROWS_PER_TURN = 16


class InferenceService:
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    def add_to(self, server: grpc.aio.Server) -> None:
        """The generated handlers are not used: they would parse a request before we could bound its cost."""
        handlers = {method.name: self._handler(method) for method in SERVICE.methods}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)])

    async def Generate(self, request: api.GenerateRequest, context: Context) -> None:
        """It needs no timeout of its own, since gRPC cancels it at the call's deadline."""
        headers = _headers(context)
        request_id = ("chatcmpl-" if request.messages else "cmpl-") + (id_in_headers(headers) or uuid.uuid4().hex)
        async with self._inference.generate([request], request_id, headers) as record:
            async for answer, delta in record.deltas():
                for response in _responses(answer, delta):
                    if response.finish_reason and record.is_read:
                        response.usage.CopyFrom(record.usage)
                    await context.write(response)

    async def Embed(self, request: api.EmbedRequest, context: Context) -> api.EmbedResponse:
        results = await self._pool(request, context)
        response = api.EmbedResponse(usage=results.usage)
        for index, row in enumerate(results.rows):
            response.embeddings.add(values=floats_of(row))
            if index % _ROWS_PER_TURN == 0:
                await asyncio.sleep(0)
        return response

    async def Score(self, request: api.ScoreRequest, context: Context) -> api.ScoreResponse:
        results = await self._pool(request, context)
        return api.ScoreResponse(scores=await results.scores(len(request.queries)), usage=results.usage)

    async def Classify(self, request: api.ClassifyRequest, context: Context) -> api.ClassifyResponse:
        results = await self._pool(request, context)
        classes = [
            api.Classification(label=label, probs=probs) for label, probs in map(results.classified, results.rows)
        ]
        return api.ClassifyResponse(classifications=classes, usage=results.usage)

    async def Tokenize(self, request: api.TokenizeRequest, _: Context) -> api.TokenizeResponse:
        return api.TokenizeResponse(token_ids=await self._inference.tokenize(request))

    async def Detokenize(self, request: api.DetokenizeRequest, _: Context) -> api.DetokenizeResponse:
        return api.DetokenizeResponse(text=await self._inference.detokenize(request))

    async def GetModelInfo(self, request: api.GetModelInfoRequest, _: Context) -> api.GetModelInfoResponse:
        return self._inference.model_info(request.model)

    async def GetStatus(self, request: api.GetStatusRequest, _: Context) -> api.GetStatusResponse:
        return self._inference.status()

    async def _pool(self, request: PoolingRequest, context: Context) -> PooledResults:
        headers = _headers(context)
        return await self._inference.pool(request, "pool-" + (id_in_headers(headers) or uuid.uuid4().hex), headers)

    def _handler(self, method: Any) -> Any:
        serve, kind = getattr(self, method.name), getattr(api, method.input_type.name)

        async def handle(wire: bytes, context: Context) -> Any:
            logs_itself = False
            try:
                request = parse(kind, wire)
                logs_itself = method.server_streaming or isinstance(request, PoolingRequest)
                return await serve(request, context)
            except RequestError as error:
                if not logs_itself:
                    self._inference.telemetry.log_refusal(id_in_headers(_headers(context)) or "-", method.name, error)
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

        return grpc.stream_stream_rpc_method_handler(refuse)  # This kind of handler fits any call, and reads nothing.


def _headers(context: Context) -> dict[str, str]:
    return {key: value for key, value in context.invocation_metadata() or () if isinstance(value, str)}


def _responses(answer: Answer, delta: Delta) -> Iterator[api.GenerateResponse]:
    sampling = answer.prompt.work.sampling
    logprobs_per_token = 1 + max(sampling.logprobs, sampling.prompt_logprobs)
    most = min(_TOKENS_PER_MESSAGE, _LOGPROBS_PER_MESSAGE // logprobs_per_token)
    if scores := answer.prompt_logprobs:
        answer.prompt_logprobs = ()
        for start in range(0, len(scores), most):
            entries = with_token_text(scores[start : start + most], answer.prompt.token_bytes)
            yield api.GenerateResponse(index=answer.index, prompt_logprobs=entries)
    for start in range(0, len(delta.token_ids) or 1, most):
        part = slice(start, start + most)
        response = api.GenerateResponse(token_ids=delta.token_ids[part], logprobs=delta.logprobs[part])
        response.index = answer.index
        if part.stop >= len(delta.token_ids):
            response.text, response.finish_reason = delta.text, delta.finish_reason
            if delta.finish_reason:
                response.fingerprint = answer.fingerprint
                if isinstance(answer.stop_reason, str):
                    response.stop_string = answer.stop_reason
                elif answer.stop_reason is not None:
                    response.stop_token_id = answer.stop_reason
            if delta.reasoning or delta.tool_calls:
                response.reasoning = delta.reasoning
                response.tool_calls.extend(join_calls(delta.tool_calls))
        yield response


async def _abort(context: Context, error: RequestError) -> NoReturn:
    seconds = error.retry_after
    retry = (("retry-after", str(seconds)), ("grpc-retry-pushback-ms", str(1000 * seconds))) if seconds else ()
    await context.abort(_CODES[error.failure], str(error), retry)
