"""The public gRPC service."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from ..common.errors import Failure, RequestError
from ..protocol import inference_pb2 as api
from ..protocol import inference_pb2_grpc
from .inference import Inference

Context = grpc.aio.ServicerContext[Any, Any]

_CODES = {
    Failure.INVALID: grpc.StatusCode.INVALID_ARGUMENT,
    Failure.NOT_FOUND: grpc.StatusCode.NOT_FOUND,
    Failure.OVERLOADED: grpc.StatusCode.RESOURCE_EXHAUSTED,
    Failure.UNAVAILABLE: grpc.StatusCode.UNAVAILABLE,
    Failure.INTERNAL: grpc.StatusCode.INTERNAL,
}
# A slow reader's pieces are joined. Cut them again, to stay far below the 4 MiB that clients take by default.
_TOKENS_PER_MESSAGE = 512


@contextlib.asynccontextmanager
async def _as_status(context: Context) -> AsyncIterator[None]:
    try:
        yield
    except RequestError as error:
        await context.abort(_CODES[error.failure], str(error))


class InferenceService(inference_pb2_grpc.InferenceServicer):
    def __init__(self, inference: Inference) -> None:
        self._inference = inference

    async def Generate(self, request: api.GenerateRequest, context: Context) -> None:
        async with _as_status(context), self._inference.generate(request) as answer:
            async for piece in answer.pieces():
                for start in range(0, len(piece.token_ids), _TOKENS_PER_MESSAGE):
                    part = slice(start, start + _TOKENS_PER_MESSAGE)
                    response = api.GenerateResponse(token_ids=piece.token_ids[part], logprobs=piece.logprobs[part])
                    if part.stop >= len(piece.token_ids):
                        response.text = piece.text
                        if piece.finish_reason:
                            response.finish_reason = piece.finish_reason
                            response.usage.CopyFrom(answer.usage)
                    await context.write(response)

    async def Tokenize(self, request: api.TokenizeRequest, context: Context) -> api.TokenizeResponse:
        async with _as_status(context):
            return api.TokenizeResponse(token_ids=await self._inference.tokenize(request))

    async def Detokenize(self, request: api.DetokenizeRequest, context: Context) -> api.DetokenizeResponse:
        async with _as_status(context):
            return api.DetokenizeResponse(text=await self._inference.detokenize(request))

    async def GetModelInfo(self, request: api.GetModelInfoRequest, context: Context) -> api.GetModelInfoResponse:
        async with _as_status(context):
            return self._inference.model_info(request.model)
