from . import common_pb2 as _common_pb2
from . import grammar_pb2 as _grammar_pb2
from . import image_pb2 as _image_pb2
from . import inference_pb2 as _inference_pb2
from . import pooling_pb2 as _pooling_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EncodeRequest(_message.Message):
    __slots__ = ("input", "max_tokens", "is_context", "traceparent", "truncate_to", "structured_output", "bad_words", "only_ids", "thinking_token_budget", "prompt_tail")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    IS_CONTEXT_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    TRUNCATE_TO_FIELD_NUMBER: _ClassVar[int]
    STRUCTURED_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    ONLY_IDS_FIELD_NUMBER: _ClassVar[int]
    THINKING_TOKEN_BUDGET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TAIL_FIELD_NUMBER: _ClassVar[int]
    input: _inference_pb2.TokenizeRequest
    max_tokens: int
    is_context: bool
    traceparent: str
    truncate_to: int
    structured_output: _common_pb2.StructuredOutput
    bad_words: _containers.RepeatedScalarFieldContainer[str]
    only_ids: bool
    thinking_token_budget: int
    prompt_tail: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, input: _Optional[_Union[_inference_pb2.TokenizeRequest, _Mapping]] = ..., max_tokens: _Optional[int] = ..., is_context: bool = ..., traceparent: _Optional[str] = ..., truncate_to: _Optional[int] = ..., structured_output: _Optional[_Union[_common_pb2.StructuredOutput, _Mapping]] = ..., bad_words: _Optional[_Iterable[str]] = ..., only_ids: bool = ..., thinking_token_budget: _Optional[int] = ..., prompt_tail: _Optional[_Iterable[int]] = ...) -> None: ...

class EncodeInputsRequest(_message.Message):
    __slots__ = ("inputs", "queries", "format", "max_tokens", "truncates", "cuts_left", "add_special_tokens", "instruction", "max_tokens_per_query", "max_tokens_per_doc")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    FORMAT_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRUNCATES_FIELD_NUMBER: _ClassVar[int]
    CUTS_LEFT_FIELD_NUMBER: _ClassVar[int]
    ADD_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INSTRUCTION_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_PER_QUERY_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_PER_DOC_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.Input]
    queries: _containers.RepeatedScalarFieldContainer[str]
    format: _pooling_pb2.InputFormat
    max_tokens: int
    truncates: bool
    cuts_left: bool
    add_special_tokens: bool
    instruction: str
    max_tokens_per_query: int
    max_tokens_per_doc: int
    def __init__(self, inputs: _Optional[_Iterable[_Union[_inference_pb2.Input, _Mapping]]] = ..., queries: _Optional[_Iterable[str]] = ..., format: _Optional[_Union[_pooling_pb2.InputFormat, _Mapping]] = ..., max_tokens: _Optional[int] = ..., truncates: bool = ..., cuts_left: bool = ..., add_special_tokens: bool = ..., instruction: _Optional[str] = ..., max_tokens_per_query: _Optional[int] = ..., max_tokens_per_doc: _Optional[int] = ...) -> None: ...

class EncodeInputsResponse(_message.Message):
    __slots__ = ("inputs", "refusal")
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    inputs: _containers.RepeatedCompositeFieldContainer[EncodedInput]
    refusal: _common_pb2.Refusal
    def __init__(self, inputs: _Optional[_Iterable[_Union[EncodedInput, _Mapping]]] = ..., refusal: _Optional[_Union[_common_pb2.Refusal, _Mapping]] = ...) -> None: ...

class EncodedInput(_message.Message):
    __slots__ = ("token_ids", "second_segment")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SECOND_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    second_segment: int
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., second_segment: _Optional[int] = ...) -> None: ...

class TokenBytesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class EncodeResponse(_message.Message):
    __slots__ = ("token_ids", "refusal", "constraints", "parsing", "images", "image_places")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    PARSING_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    IMAGE_PLACES_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    refusal: _common_pb2.Refusal
    constraints: _grammar_pb2.Constraints
    parsing: Parsing
    images: _containers.RepeatedCompositeFieldContainer[_image_pb2.Image]
    image_places: _containers.RepeatedCompositeFieldContainer[_image_pb2.ImagePlace]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., refusal: _Optional[_Union[_common_pb2.Refusal, _Mapping]] = ..., constraints: _Optional[_Union[_grammar_pb2.Constraints, _Mapping]] = ..., parsing: _Optional[_Union[Parsing, _Mapping]] = ..., images: _Optional[_Iterable[_Union[_image_pb2.Image, _Mapping]]] = ..., image_places: _Optional[_Iterable[_Union[_image_pb2.ImagePlace, _Mapping]]] = ...) -> None: ...

class Parsing(_message.Message):
    __slots__ = ("tools", "call_format", "one_call", "reasoning_parser", "is_thinking", "earlier_calls")
    TOOLS_FIELD_NUMBER: _ClassVar[int]
    CALL_FORMAT_FIELD_NUMBER: _ClassVar[int]
    ONE_CALL_FIELD_NUMBER: _ClassVar[int]
    REASONING_PARSER_FIELD_NUMBER: _ClassVar[int]
    IS_THINKING_FIELD_NUMBER: _ClassVar[int]
    EARLIER_CALLS_FIELD_NUMBER: _ClassVar[int]
    tools: _containers.RepeatedCompositeFieldContainer[_common_pb2.Tool]
    call_format: str
    one_call: bool
    reasoning_parser: str
    is_thinking: bool
    earlier_calls: int
    def __init__(self, tools: _Optional[_Iterable[_Union[_common_pb2.Tool, _Mapping]]] = ..., call_format: _Optional[str] = ..., one_call: bool = ..., reasoning_parser: _Optional[str] = ..., is_thinking: bool = ..., earlier_calls: _Optional[int] = ...) -> None: ...

class TokenizerInfo(_message.Message):
    __slots__ = ("vocab_size", "eos_token_ids", "fingerprint", "names", "source", "max_images", "refuses_chats", "shares_stops", "parses_reasoning")
    class FingerprintEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    MAX_IMAGES_FIELD_NUMBER: _ClassVar[int]
    REFUSES_CHATS_FIELD_NUMBER: _ClassVar[int]
    SHARES_STOPS_FIELD_NUMBER: _ClassVar[int]
    PARSES_REASONING_FIELD_NUMBER: _ClassVar[int]
    vocab_size: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    fingerprint: _containers.ScalarMap[str, str]
    names: _containers.RepeatedScalarFieldContainer[str]
    source: str
    max_images: int
    refuses_chats: bool
    shares_stops: bool
    parses_reasoning: bool
    def __init__(self, vocab_size: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., fingerprint: _Optional[_Mapping[str, str]] = ..., names: _Optional[_Iterable[str]] = ..., source: _Optional[str] = ..., max_images: _Optional[int] = ..., refuses_chats: bool = ..., shares_stops: bool = ..., parses_reasoning: bool = ...) -> None: ...

class OpenAnswer(_message.Message):
    __slots__ = ("id", "prompt_tail", "stop", "skip_special_tokens", "include_stop_str_in_output", "stop_token_ids", "replayed_ids", "traceparent", "parsing", "call_id_seed", "min_tokens", "starts_text", "repeats_stops")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TAIL_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    SKIP_SPECIAL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_STOP_STR_IN_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    REPLAYED_IDS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    PARSING_FIELD_NUMBER: _ClassVar[int]
    CALL_ID_SEED_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    STARTS_TEXT_FIELD_NUMBER: _ClassVar[int]
    REPEATS_STOPS_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt_tail: _containers.RepeatedScalarFieldContainer[int]
    stop: _containers.RepeatedScalarFieldContainer[str]
    skip_special_tokens: bool
    include_stop_str_in_output: bool
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    replayed_ids: _containers.RepeatedScalarFieldContainer[int]
    traceparent: str
    parsing: Parsing
    call_id_seed: int
    min_tokens: int
    starts_text: bool
    repeats_stops: bool
    def __init__(self, id: _Optional[int] = ..., prompt_tail: _Optional[_Iterable[int]] = ..., stop: _Optional[_Iterable[str]] = ..., skip_special_tokens: bool = ..., include_stop_str_in_output: bool = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., replayed_ids: _Optional[_Iterable[int]] = ..., traceparent: _Optional[str] = ..., parsing: _Optional[_Union[Parsing, _Mapping]] = ..., call_id_seed: _Optional[int] = ..., min_tokens: _Optional[int] = ..., starts_text: bool = ..., repeats_stops: bool = ...) -> None: ...

class TokenFrame(_message.Message):
    __slots__ = ("opened", "ids", "counts", "token_ids", "ended", "dropped", "wanted_bytes", "cut_short")
    OPENED_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    WANTED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    opened: _containers.RepeatedCompositeFieldContainer[OpenAnswer]
    ids: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    ended: _containers.RepeatedScalarFieldContainer[int]
    dropped: _containers.RepeatedScalarFieldContainer[int]
    wanted_bytes: _containers.RepeatedScalarFieldContainer[int]
    cut_short: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, opened: _Optional[_Iterable[_Union[OpenAnswer, _Mapping]]] = ..., ids: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., ended: _Optional[_Iterable[int]] = ..., dropped: _Optional[_Iterable[int]] = ..., wanted_bytes: _Optional[_Iterable[int]] = ..., cut_short: _Optional[_Iterable[int]] = ...) -> None: ...

class TextFrame(_message.Message):
    __slots__ = ("info", "texts", "stopped", "token_bytes", "leaving", "parsed", "stop_strings", "reasoning_tokens")
    class StoppedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    class ParsedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: Parsed
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[Parsed, _Mapping]] = ...) -> None: ...
    class StopStringsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    class ReasoningTokensEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    TEXTS_FIELD_NUMBER: _ClassVar[int]
    STOPPED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    PARSED_FIELD_NUMBER: _ClassVar[int]
    STOP_STRINGS_FIELD_NUMBER: _ClassVar[int]
    REASONING_TOKENS_FIELD_NUMBER: _ClassVar[int]
    info: TokenizerInfo
    texts: _containers.RepeatedScalarFieldContainer[str]
    stopped: _containers.ScalarMap[int, int]
    token_bytes: _containers.RepeatedScalarFieldContainer[bytes]
    leaving: bool
    parsed: _containers.MessageMap[int, Parsed]
    stop_strings: _containers.ScalarMap[int, str]
    reasoning_tokens: _containers.ScalarMap[int, int]
    def __init__(self, info: _Optional[_Union[TokenizerInfo, _Mapping]] = ..., texts: _Optional[_Iterable[str]] = ..., stopped: _Optional[_Mapping[int, int]] = ..., token_bytes: _Optional[_Iterable[bytes]] = ..., leaving: bool = ..., parsed: _Optional[_Mapping[int, Parsed]] = ..., stop_strings: _Optional[_Mapping[int, str]] = ..., reasoning_tokens: _Optional[_Mapping[int, int]] = ...) -> None: ...

class Parsed(_message.Message):
    __slots__ = ("reasoning", "tool_calls", "ends_with_calls")
    REASONING_FIELD_NUMBER: _ClassVar[int]
    TOOL_CALLS_FIELD_NUMBER: _ClassVar[int]
    ENDS_WITH_CALLS_FIELD_NUMBER: _ClassVar[int]
    reasoning: str
    tool_calls: _containers.RepeatedCompositeFieldContainer[_common_pb2.ToolCall]
    ends_with_calls: bool
    def __init__(self, reasoning: _Optional[str] = ..., tool_calls: _Optional[_Iterable[_Union[_common_pb2.ToolCall, _Mapping]]] = ..., ends_with_calls: bool = ...) -> None: ...
