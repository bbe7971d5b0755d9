"""Translates these routes' bodies into the messages that a gRPC client would send."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from ....common.errors import RequestError
from ....common.requests.limits import MAX_INPUTS, check_count
from ....protocol import inference_pb2 as api
from ...requests.pooled_inputs import PoolingRequest
from ..openai.requests import parse_message
from ..reading.declaration import read
from ..reading.ignored import IgnoredFields
from ..translation.names import Aliases
from ..translation.protobuf import set_field
from ..translation.sampling import check_queueing
from . import declarations as declared

F = TypeVar("F", bound=declared.PoolingFields, covariant=True)
R = TypeVar("R", bound=PoolingRequest, covariant=True)

QUERY_NAMES, _DOCUMENT_NAMES = ("queries", "text_1", "data_1"), ("documents", "items", "text_2", "data_2")


class Parsed(NamedTuple, Generic[F, R]):
    fields: F
    request: R
    aliases: Aliases


def parse_embedding(body: Any, ignored: IgnoredFields) -> Parsed[declared.EmbeddingRequest, api.EmbedRequest]:
    fields, request = read(declared.EmbeddingRequest, body, ignored), api.EmbedRequest()
    set_field(request, "dimensions", fields.dimensions)
    return Parsed(fields, request, _parse_inputs(fields, request))


def parse_classification(body: Any, ignored: IgnoredFields) -> Parsed[declared.ClassifyRequest, api.ClassifyRequest]:
    fields, request = read(declared.ClassifyRequest, body, ignored), api.ClassifyRequest()
    return Parsed(fields, request, _parse_inputs(fields, request))


def parse_rerank(body: Any, ignored: IgnoredFields) -> Parsed[declared.RerankRequest, api.ScoreRequest]:
    fields = read(declared.RerankRequest, body, ignored)
    if (fields.top_n or 0) < 0:
        raise RequestError("top_n", f"it must be at least 0, not {fields.top_n}")
    documents = [each if isinstance(each, str) else each.text for each in _listed(fields.documents)]
    return Parsed(fields, _parse_pairs(fields, [fields.query], documents), {"queries": "query"})


def parse_score(body: Any, ignored: IgnoredFields) -> Parsed[declared.ScoreRequest, api.ScoreRequest]:
    fields = read(declared.ScoreRequest, body, ignored)
    aliases = {names[0]: _the_one_given(fields, names) for names in (QUERY_NAMES, _DOCUMENT_NAMES)}
    queries, documents = (_listed(getattr(fields, name)) for name in aliases.values())
    return Parsed(fields, _parse_pairs(fields, queries, documents), aliases)


def _listed(given: Any) -> list[Any]:
    return [given] if isinstance(given, str) else list(given)


def _the_one_given(fields: declared.PoolingFields, names: Sequence[str]) -> str:
    if len(given := [name for name in names if getattr(fields, name) is not None]) != 1:
        raise RequestError(given[1] if given else names[0], f"give exactly one of {', '.join(names)}")
    return given[0]


def _parse_inputs(fields: declared.ClassifyRequest, request: api.EmbedRequest | api.ClassifyRequest) -> Aliases:
    _parse_options(fields, request)
    if not (given := getattr(fields, name := _the_one_given(fields, ("input", "messages")))) and given != "":
        raise RequestError(name, "it is empty")
    if fields.messages:
        messages = request.inputs.add().messages
        for index, message in enumerate(fields.messages):
            parse_message(message, messages.add(), f"messages[{index}]")
    else:
        is_one = isinstance(given, str) or isinstance(given[0], int)
        check_count("input", inputs := [given] if is_one else given, MAX_INPUTS)
        for index, each in enumerate(inputs):
            if each == []:
                raise RequestError(f"input[{index}]", "it is empty")
            set_field(request.inputs.add(), "text" if isinstance(each, str) else "token_ids", each, f"input[{index}]")
    fields.input = fields.messages = None  # They would be held outside the memory budget.
    return {"inputs": name}


def _parse_pairs(fields: declared.PairFields, queries: list[str], documents: list[str]) -> api.ScoreRequest:
    request = api.ScoreRequest(queries=queries, documents=documents)
    for name in ("instruction", "max_tokens_per_query", "max_tokens_per_doc"):
        set_field(request, name, getattr(fields, name))
    _parse_options(fields, request)
    return request


def _parse_options(fields: declared.PoolingFields, request: PoolingRequest) -> None:
    check_queueing(fields)
    set_field(request, "model", fields.model)
    for older in (fields.activation, fields.normalize):
        set_field(request.options, "use_activation", older)
    for name in api.PoolingOptions.DESCRIPTOR.fields_by_name:
        set_field(request.options, name, getattr(fields, name))
