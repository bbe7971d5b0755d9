"""`truncation: "auto"`, which leaves out a conversation's oldest turns until there is room for an answer."""

import itertools

from ....common.errors import RequestError
from ....protocol.inference_pb2 import GenerateRequest, TokenizeRequest
from ...requests.inference import Inference

_ANSWERS_SHARE = 4  # Room is made for max_output_tokens, but for no more than a quarter of the context.


async def drop_oldest_turns(request: GenerateRequest, inference: Inference) -> None:
    """The system messages at the start stay, and so does the last turn. A call and its results go together."""
    messages, context = request.messages, inference.model_info(request.model).max_model_len
    room = max(1, min(request.sampling.max_tokens or context, context // _ANSWERS_SHARE))
    first = len(list(itertools.takewhile(lambda message: message.role in ("system", "developer"), messages)))
    starts = [index for index in range(first, len(messages)) if index == first or messages[index].role != "tool"]

    async def fits_from(start: int) -> bool:
        kept = TokenizeRequest(model=request.model, messages=[*messages[:first], *messages[start:]], chat=request.chat)
        try:
            return len(await inference.tokenize(kept)) + room <= context
        except RequestError as error:
            if not error.overflow:
                raise
            return False

    if len(starts) < 2 or await fits_from(first):
        return
    low, high = 1, len(starts) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (low, middle) if await fits_from(starts[middle]) else (middle + 1, high)
    del messages[first : starts[low]]
