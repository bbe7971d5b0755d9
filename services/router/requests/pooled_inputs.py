"""Validates a request to a pooling model, and turns its inputs into prompts that can run."""

import asyncio
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...common.errors import RequestError, quoted
from ...common.requests import limits
from ...common.requests.block_hashes import hash_salt
from ...protocol import tokenizer_pb2, worker_pb2
from ...protocol.inference_pb2 import ClassifyRequest, EmbedRequest, Input, ScoreRequest
from ..records.memory import Reservation
from ..records.prompt import Prompt
from .served_model import ServedModel
from .validation import check_salt_and_truncation

PoolingRequest = EmbedRequest | ScoreRequest | ClassifyRequest

_BYTES_PER_INPUT, _BYTES_PER_NUMBER = 2048, 4
_INPUTS_PER_CALL = 128
_NO_OPENING = tokenizer_pb2.OpenAnswer()
_FOREIGN_IDS = "; LangChain sends OpenAI's own ids, unless it is given check_embedding_ctx_length=False"


class _Texts(NamedTuple):
    """One of a request's lists, and how it is tokenized."""

    field: str
    inputs: Sequence[Input]
    most_tokens: int = 0  # Each is cut to this, if it is not 0.
    queries: Sequence[str] = ()


def count_inputs(request: PoolingRequest, model: ServedModel) -> int:
    """Check all that needs no tokenizer."""
    options = request.options
    check_salt_and_truncation(options)
    if options.truncation_side not in ("", "left", "right"):
        raise RequestError("truncation_side", f"it must be left or right, not {quoted(options.truncation_side)}")
    field = "documents" if isinstance(request, ScoreRequest) else "inputs"
    if not (given := getattr(request, field)):
        raise RequestError(field, "it is empty")
    limits.check_count(field, given, limits.MAX_INPUTS)
    if request.ByteSize() > limits.MAX_TEXT_BYTES:
        raise RequestError(field, f"a request may have {limits.MAX_TEXT_BYTES >> 20} MiB")
    if isinstance(request, ScoreRequest):
        _check_pairs(request, model)
        return len(given) + len(request.queries) * _scores_by_cosine(model)
    most = model.worker.model.dimensions
    if isinstance(request, EmbedRequest) and request.HasField("dimensions") and not 0 < request.dimensions <= most:
        raise RequestError("dimensions", f"it must be from 1 to this model's {most}, not {request.dimensions}")
    for index, each in enumerate(request.inputs):
        if len(each.ListFields()) > 1:
            raise RequestError(f"inputs[{index}]", "give only one of text, token_ids and messages")
        limits.check_count("messages", each.messages, limits.MAX_MESSAGES)
    return len(given)


class PooledInputs:
    """All are tokenized before any runs, so that a request with one that is too long costs the workers nothing."""

    def __init__(self, request: PoolingRequest, model: ServedModel, reservation: Reservation, traceparent: str) -> None:
        self._request, self._model, self._reservation, options = request, model, reservation, request.options
        asked = options.truncate_prompt_tokens
        self._settings = tokenizer_pb2.EncodeInputsRequest(
            format=model.worker.input_format,
            max_tokens=min(asked, model.max_model_len) if asked > 0 else model.max_model_len,
            truncates=bool(asked),
            cuts_left=options.truncation_side == "left",
        )
        if options.HasField("add_special_tokens"):
            self._settings.add_special_tokens = options.add_special_tokens
        salt, adapter = hash_salt(options.cache_salt, model.adapter), model.adapter
        self._work = worker_pb2.WorkRequest(
            priority=options.priority, cache_salt=salt, adapter=adapter, traceparent=traceparent
        )
        self._work.pooling.dimensions = request.dimensions if isinstance(request, EmbedRequest) else 0
        if isinstance(request, ScoreRequest) and _scores_by_cosine(model):
            self._work.pooling.use_activation = True
        elif options.HasField("use_activation"):
            self._work.pooling.use_activation = options.use_activation

    async def prompts(self) -> list[Prompt]:
        """For a score by cosine, the queries' come before the documents'."""
        about, prompts = self._model.worker.model, list[Prompt]()
        each_result = _BYTES_PER_INPUT + _BYTES_PER_NUMBER * (about.dimensions or len(about.labels))
        self._reservation.grow(2 * self._request.ByteSize())
        for texts in self._lists():
            for rows in _in_calls(texts):
                encoded = await self._encode(texts, rows)
                self._reservation.grow(sum(each_result + _BYTES_PER_NUMBER * len(own.token_ids) for own in encoded))
                prompts += (self._prompt(f"{texts.field}[{row}]", own) for row, own in zip(rows, encoded, strict=True))
                await asyncio.sleep(0)  # Inputs of token ids wait for nothing, and must not hold up every stream.
        return prompts

    def _lists(self) -> list[_Texts]:
        if not isinstance(request := self._request, ScoreRequest):
            return [_Texts("inputs", request.inputs)]
        documents = _Texts("documents", [Input(text=each) for each in request.documents], request.max_tokens_per_doc)
        if _scores_by_cosine(self._model):
            return [
                _Texts("queries", [Input(text=each) for each in request.queries], request.max_tokens_per_query),
                documents,
            ]
        self._settings.instruction, self._settings.max_tokens_per_query = (
            request.instruction,
            request.max_tokens_per_query,
        )
        return [documents._replace(queries=request.queries)]

    async def _encode(self, texts: _Texts, rows: range) -> list[tokenizer_pb2.EncodedInput]:
        inputs, call = texts.inputs[rows.start : rows.stop], tokenizer_pb2.EncodeInputsRequest()
        written = [row for row, each in zip(rows, inputs, strict=True) if not each.token_ids]
        call.CopyFrom(self._settings)
        call.inputs.extend(each for each in inputs if not each.token_ids)
        call.queries.extend(texts.queries if len(texts.queries) == 1 else texts.queries[rows.start : rows.stop])
        call.max_tokens_per_doc, reply = texts.most_tokens, tokenizer_pb2.EncodeInputsResponse()
        if written:
            reply = await self._model.require_tokenizers(texts.field, "a text").call("EncodeInputs", call)
        if reply.HasField("refusal"):
            error = RequestError.from_proto(reply.refusal)
            raise RequestError(error.field or f"{texts.field}[{written[len(reply.inputs)]}]", error.reason)
        encoded = iter(reply.inputs)
        return [self._from_ids(each.token_ids) if each.token_ids else next(encoded) for each in inputs]

    def _from_ids(self, ids: Sequence[int]) -> tokenizer_pb2.EncodedInput:
        most = self._settings.max_tokens if self._settings.truncates else len(ids)
        return tokenizer_pb2.EncodedInput(token_ids=ids[-most:] if self._settings.cuts_left else ids[:most])

    def _prompt(self, field: str, encoded: tokenizer_pb2.EncodedInput) -> Prompt:
        model, ids, most = self._model, encoded.token_ids, self._settings.max_tokens
        if not ids:
            raise RequestError(field, "it has no tokens")
        try:
            limits.check_token_ids(field, ids[:], model.vocab_size)
        except RequestError as error:
            raise RequestError(field, error.reason + _FOREIGN_IDS) from None
        if len(ids) > most:
            raise RequestError(field, limits.input_too_long(str(len(ids)), most))
        work = worker_pb2.WorkRequest(prompt_ids=ids, pooling={"second_segment": encoded.second_segment})
        work.MergeFrom(self._work)
        return Prompt(work, _NO_OPENING, model.dispatcher.name, adapter_name=model.adapter_name, is_pooled=True)


def _scores_by_cosine(model: ServedModel) -> bool:
    return "embed" in model.dispatcher.tasks


def _check_pairs(request: ScoreRequest, model: ServedModel) -> None:
    if len(request.queries) not in (1, len(request.documents)):
        reason = f"give one, or one for each of the {len(request.documents)} documents, not {len(request.queries)}"
        raise RequestError("queries", reason)
    for field in ("max_tokens_per_query", "max_tokens_per_doc"):
        if getattr(request, field) < 0:
            raise RequestError(field, "it must be at least 0")
    if request.instruction and _scores_by_cosine(model):
        raise RequestError("instruction", "an embedding model has no place for it; put it in the query")


def _in_calls(texts: _Texts) -> Iterator[range]:
    """Runs of inputs that are small enough for a tokenizer to count them as one short prompt."""
    first, size = 0, 0
    for row, each in enumerate(texts.inputs):
        own = each.ByteSize() + (len(texts.queries[row]) if len(texts.queries) > 1 else 0)
        if row > first and (size + own > limits.SHORT_PROMPT_BYTES // 2 or row - first == _INPUTS_PER_CALL):
            yield range(first, row)
            first, size = row, 0
        size += own
    yield range(first, len(texts.inputs))
