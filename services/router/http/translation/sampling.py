"""The fields that say how an answer is sampled. Every dialect takes them, under vLLM's names."""

from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import Field

from ....common.errors import RequestError
from ....common.requests.limits import MAX_REQUEST_ID_LENGTH
from ....protocol import common_pb2
from ....protocol.inference_pb2 import GenerateRequest
from ..reading.declaration import Declaration, Ignored, Unsupported, doc
from ..reading.json_types import Array, Boolean, Integer, Json, Map, Number, TokenIds
from .names import Aliases
from .protobuf import as_text, set_field

_LONGEST_TIMEOUT = 86400
# Each dialect has its own meaning for `logprobs`.
_COPIED_TO_SAMPLING = frozenset(common_pb2.Sampling.DESCRIPTOR.fields_by_name) - {"logprobs"}

Label = Annotated[Any, doc("A label for the caller's own use. It does not affect the answer, and is not stored.")]
Model = Annotated[str | None, doc("A served name. It may be left out where only one model is served.")]
TemplateVariables = Annotated[Json | None, doc("More variables for the chat template.")]


class StructuredOutputs(Declaration):
    """Give exactly one of these fields."""

    unsupported: ClassVar[Unsupported] = {
        **dict.fromkeys(("disable_any_whitespace", "disable_additional_properties"), (False,)),
        **dict.fromkeys(("whitespace_pattern", "structural_tag", "json_schema"), ()),
    }
    ignored: ClassVar[Ignored] = ("disable_fallback",)

    json_: Annotated[Json | str | None, Field(alias="json"), doc("A JSON schema.")] = None
    regex: str | None = None
    choice: Array[str] | None = None
    grammar: Annotated[str | None, doc("In Lark's notation, or in GBNF.")] = None
    json_object: Boolean | None = None


class Constraint(NamedTuple):
    """One way to ask for structured output. Its value is None if the client did not use it."""

    alias: str  # The client's name for it.
    kind: str  # Its field of StructuredOutput.
    value: Any


class QueueingFields(Declaration):
    """Those of every request that goes to a worker."""

    priority: Annotated[Integer | None, doc("Lower goes first.")] = None
    timeout: Annotated[Number | None, doc("Seconds for the whole answer.")] = None
    cache_salt: Annotated[str | None, doc("Only requests with the same one share the prefix cache.")] = None
    request_id: Annotated[str | None, doc("The response's id ends in it.")] = None


class SamplingFields(QueueingFields):
    """A field that is named like one of Sampling has its meaning, here and in a subclass."""

    model: Model = None
    min_tokens: Annotated[Integer | None, doc("Until then, no stop token is chosen and no stop string counts.")] = None
    temperature: Number | None = None
    top_k: Annotated[Integer | None, doc("0 and -1 keep all.")] = None
    top_p: Number | None = None
    min_p: Number | None = None
    seed: Annotated[Integer | None, doc("The same request and seed get the same tokens. -1 draws a seed.")] = None
    presence_penalty: Number | None = None
    frequency_penalty: Number | None = None
    repetition_penalty: Number | None = None
    logit_bias: Annotated[Map[int, Number] | None, doc("From -100 to 100, by token id.")] = None
    allowed_token_ids: TokenIds | None = None
    bad_words: Annotated[Array[str] | None, doc("The token that would complete one is never chosen.")] = None
    stop: str | Array[str] | None = None
    stop_token_ids: TokenIds | None = None
    include_stop_str_in_output: Boolean | None = None
    ignore_eos: Boolean | None = None
    skip_special_tokens: Boolean | None = None
    thinking_token_budget: Annotated[
        Integer | None, doc("End the reasoning after this many tokens. -1 sets no limit. It needs --reasoning-parser.")
    ] = None
    structured_outputs: StructuredOutputs | None = None
    stream: Annotated[Boolean | None, doc("Answer with server-sent events.")] = None

    def vllms_constraints(self) -> list[Constraint]:
        if not (outputs := self.structured_outputs):
            return []
        return [
            Constraint("structured_outputs.json_object", "json_object", outputs.json_object or None),
            Constraint("structured_outputs.json", "json_schema", outputs.json_),
            Constraint("structured_outputs.regex", "regex", outputs.regex),
            Constraint("structured_outputs.choice", "choice", outputs.choice),
            Constraint("structured_outputs.grammar", "grammar", outputs.grammar),
        ]


def start_request(fields: SamplingFields, aliases: Aliases, constraints: list[Constraint]) -> GenerateRequest:
    """A request with everything but its prompt. `constraints` are the dialect's own forms of structured output."""
    _check(fields)
    if isinstance(fields.stop, str):
        fields.stop = [fields.stop]
    request = GenerateRequest()
    for name in ("model", "priority", "cache_salt"):
        set_field(request, name, getattr(fields, name))
    for name in sorted(fields.model_fields_set & _COPIED_TO_SAMPLING):
        set_field(request.sampling, name, getattr(fields, name))
    if given := [each for each in (*constraints, *fields.vllms_constraints()) if each.value is not None]:
        (alias, kind, value), *others = given
        if others:
            raise RequestError(others[0].alias, f"give either this or {alias}")
        aliases["structured_output"] = alias
        if kind == "choice":
            request.sampling.structured_output.choice.CopyFrom(common_pb2.Choices(texts=value))
        else:
            set_field(request.sampling.structured_output, kind, as_text(value))
    return request


def _check(fields: SamplingFields) -> None:
    if fields.allowed_token_ids == []:
        raise RequestError("allowed_token_ids", "it is empty, which allows no answer")
    check_queueing(fields)


def check_queueing(fields: QueueingFields) -> None:
    if fields.cache_salt == "":
        raise RequestError("cache_salt", "it is empty, which would keep nothing apart")
    if fields.timeout is not None and not 0 < fields.timeout <= _LONGEST_TIMEOUT:
        reason = f"it must be above 0 and at most {_LONGEST_TIMEOUT} seconds, not {fields.timeout:g}"
        raise RequestError("timeout", reason)
    if len(fields.request_id or "") > MAX_REQUEST_ID_LENGTH:
        raise RequestError("request_id", f"it has more than {MAX_REQUEST_ID_LENGTH} characters")
