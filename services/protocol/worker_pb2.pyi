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

class PutImageResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class AdapterEntry(_message.Message):
    __slots__ = ("name", "source", "digest", "changed_at")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CHANGED_AT_FIELD_NUMBER: _ClassVar[int]
    name: str
    source: str
    digest: str
    changed_at: int
    def __init__(self, name: _Optional[str] = ..., source: _Optional[str] = ..., digest: _Optional[str] = ..., changed_at: _Optional[int] = ...) -> None: ...

class PutAdapterResponse(_message.Message):
    __slots__ = ("entry", "refusal")
    ENTRY_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    entry: AdapterEntry
    refusal: _common_pb2.Refusal
    def __init__(self, entry: _Optional[_Union[AdapterEntry, _Mapping]] = ..., refusal: _Optional[_Union[_common_pb2.Refusal, _Mapping]] = ...) -> None: ...

class AdapterTable(_message.Message):
    __slots__ = ("entries", "held")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[AdapterEntry]
    held: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, entries: _Optional[_Iterable[_Union[AdapterEntry, _Mapping]]] = ..., held: _Optional[_Iterable[str]] = ...) -> None: ...

class ResidentAdapters(_message.Message):
    __slots__ = ("digests",)
    DIGESTS_FIELD_NUMBER: _ClassVar[int]
    digests: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, digests: _Optional[_Iterable[str]] = ...) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("model", "block_size", "eos_token_ids", "default_sampling", "source", "max_logprobs", "max_new_tokens", "weights", "shares_constraints", "needs_snapshots", "input_format", "loads_adapters", "role", "block_format", "bytes_per_token", "bytes_per_prefix")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    EOS_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_SAMPLING_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    MAX_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    MAX_NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SHARES_CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_SNAPSHOTS_FIELD_NUMBER: _ClassVar[int]
    INPUT_FORMAT_FIELD_NUMBER: _ClassVar[int]
    LOADS_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FORMAT_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_TOKEN_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_PREFIX_FIELD_NUMBER: _ClassVar[int]
    model: _inference_pb2.GetModelInfoResponse
    block_size: int
    eos_token_ids: _containers.RepeatedScalarFieldContainer[int]
    default_sampling: _common_pb2.Sampling
    source: str
    max_logprobs: int
    max_new_tokens: int
    weights: str
    shares_constraints: bool
    needs_snapshots: bool
    input_format: _pooling_pb2.InputFormat
    loads_adapters: bool
    role: str
    block_format: str
    bytes_per_token: int
    bytes_per_prefix: int
    def __init__(self, model: _Optional[_Union[_inference_pb2.GetModelInfoResponse, _Mapping]] = ..., block_size: _Optional[int] = ..., eos_token_ids: _Optional[_Iterable[int]] = ..., default_sampling: _Optional[_Union[_common_pb2.Sampling, _Mapping]] = ..., source: _Optional[str] = ..., max_logprobs: _Optional[int] = ..., max_new_tokens: _Optional[int] = ..., weights: _Optional[str] = ..., shares_constraints: bool = ..., needs_snapshots: bool = ..., input_format: _Optional[_Union[_pooling_pb2.InputFormat, _Mapping]] = ..., loads_adapters: bool = ..., role: _Optional[str] = ..., block_format: _Optional[str] = ..., bytes_per_token: _Optional[int] = ..., bytes_per_prefix: _Optional[int] = ...) -> None: ...

class Lender(_message.Message):
    __slots__ = ("address", "name", "borrower_name")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    BORROWER_NAME_FIELD_NUMBER: _ClassVar[int]
    address: str
    name: str
    borrower_name: str
    def __init__(self, address: _Optional[str] = ..., name: _Optional[str] = ..., borrower_name: _Optional[str] = ...) -> None: ...

class WorkRequest(_message.Message):
    __slots__ = ("id", "attempt", "prompt_ids", "generated_ids", "sampling", "vocab_size", "priority", "cache_salt", "quarantine_tokens", "traceparent", "constraints", "image_places", "constraints_id", "quarantine_group", "pooling", "adapter", "lender")
    ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    PROMPT_IDS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_IDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    QUARANTINE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    IMAGE_PLACES_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_ID_FIELD_NUMBER: _ClassVar[int]
    QUARANTINE_GROUP_FIELD_NUMBER: _ClassVar[int]
    POOLING_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    LENDER_FIELD_NUMBER: _ClassVar[int]
    id: int
    attempt: int
    prompt_ids: _containers.RepeatedScalarFieldContainer[int]
    generated_ids: _containers.RepeatedScalarFieldContainer[int]
    sampling: _common_pb2.Sampling
    vocab_size: int
    priority: int
    cache_salt: bytes
    quarantine_tokens: int
    traceparent: str
    constraints: _grammar_pb2.Constraints
    image_places: _containers.RepeatedCompositeFieldContainer[_image_pb2.ImagePlace]
    constraints_id: int
    quarantine_group: int
    pooling: _pooling_pb2.PoolingWork
    adapter: str
    lender: Lender
    def __init__(self, id: _Optional[int] = ..., attempt: _Optional[int] = ..., prompt_ids: _Optional[_Iterable[int]] = ..., generated_ids: _Optional[_Iterable[int]] = ..., sampling: _Optional[_Union[_common_pb2.Sampling, _Mapping]] = ..., vocab_size: _Optional[int] = ..., priority: _Optional[int] = ..., cache_salt: _Optional[bytes] = ..., quarantine_tokens: _Optional[int] = ..., traceparent: _Optional[str] = ..., constraints: _Optional[_Union[_grammar_pb2.Constraints, _Mapping]] = ..., image_places: _Optional[_Iterable[_Union[_image_pb2.ImagePlace, _Mapping]]] = ..., constraints_id: _Optional[int] = ..., quarantine_group: _Optional[int] = ..., pooling: _Optional[_Union[_pooling_pb2.PoolingWork, _Mapping]] = ..., adapter: _Optional[str] = ..., lender: _Optional[_Union[Lender, _Mapping]] = ...) -> None: ...

class RequestBatch(_message.Message):
    __slots__ = ("requests", "cancelled", "token_bytes", "released_constraints", "constraints", "prefetches")
    class ConstraintsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _grammar_pb2.Constraints
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_grammar_pb2.Constraints, _Mapping]] = ...) -> None: ...
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    CANCELLED_FIELD_NUMBER: _ClassVar[int]
    TOKEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    RELEASED_CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    CONSTRAINTS_FIELD_NUMBER: _ClassVar[int]
    PREFETCHES_FIELD_NUMBER: _ClassVar[int]
    requests: _containers.RepeatedCompositeFieldContainer[WorkRequest]
    cancelled: _containers.RepeatedScalarFieldContainer[int]
    token_bytes: _grammar_pb2.TokenBytes
    released_constraints: _containers.RepeatedScalarFieldContainer[int]
    constraints: _containers.MessageMap[int, _grammar_pb2.Constraints]
    prefetches: _containers.RepeatedCompositeFieldContainer[WorkRequest]
    def __init__(self, requests: _Optional[_Iterable[_Union[WorkRequest, _Mapping]]] = ..., cancelled: _Optional[_Iterable[int]] = ..., token_bytes: _Optional[_Union[_grammar_pb2.TokenBytes, _Mapping]] = ..., released_constraints: _Optional[_Iterable[int]] = ..., constraints: _Optional[_Mapping[int, _grammar_pb2.Constraints]] = ..., prefetches: _Optional[_Iterable[_Union[WorkRequest, _Mapping]]] = ...) -> None: ...

class Credit(_message.Message):
    __slots__ = ("sequences", "blocks", "received", "yields_below")
    SEQUENCES_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    YIELDS_BELOW_FIELD_NUMBER: _ClassVar[int]
    sequences: int
    blocks: int
    received: int
    yields_below: int
    def __init__(self, sequences: _Optional[int] = ..., blocks: _Optional[int] = ..., received: _Optional[int] = ..., yields_below: _Optional[int] = ...) -> None: ...

class StepFrame(_message.Message):
    __slots__ = ("info", "credit", "load", "ids", "attempts", "positions", "counts", "token_ids", "steps", "details", "cached", "evicted", "leaving", "wanted_images", "prompt_steps", "adapters", "resident_adapters")
    class DetailsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: StepDetail
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[StepDetail, _Mapping]] = ...) -> None: ...
    class PromptStepsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    INFO_FIELD_NUMBER: _ClassVar[int]
    CREDIT_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    IDS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    WANTED_IMAGES_FIELD_NUMBER: _ClassVar[int]
    PROMPT_STEPS_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    RESIDENT_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    info: WorkerInfo
    credit: Credit
    load: _inference_pb2.WorkerLoad
    ids: _containers.RepeatedScalarFieldContainer[int]
    attempts: _containers.RepeatedScalarFieldContainer[int]
    positions: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    steps: int
    details: _containers.MessageMap[int, StepDetail]
    cached: _containers.RepeatedScalarFieldContainer[int]
    evicted: _containers.RepeatedScalarFieldContainer[int]
    leaving: bool
    wanted_images: _containers.RepeatedScalarFieldContainer[bytes]
    prompt_steps: _containers.ScalarMap[int, int]
    adapters: AdapterTable
    resident_adapters: ResidentAdapters
    def __init__(self, info: _Optional[_Union[WorkerInfo, _Mapping]] = ..., credit: _Optional[_Union[Credit, _Mapping]] = ..., load: _Optional[_Union[_inference_pb2.WorkerLoad, _Mapping]] = ..., ids: _Optional[_Iterable[int]] = ..., attempts: _Optional[_Iterable[int]] = ..., positions: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., steps: _Optional[int] = ..., details: _Optional[_Mapping[int, StepDetail]] = ..., cached: _Optional[_Iterable[int]] = ..., evicted: _Optional[_Iterable[int]] = ..., leaving: bool = ..., wanted_images: _Optional[_Iterable[bytes]] = ..., prompt_steps: _Optional[_Mapping[int, int]] = ..., adapters: _Optional[_Union[AdapterTable, _Mapping]] = ..., resident_adapters: _Optional[_Union[ResidentAdapters, _Mapping]] = ...) -> None: ...

class StepDetail(_message.Message):
    __slots__ = ("logprobs", "cached_tokens", "finish_reason", "refusal", "quarantined", "prompt_logprobs", "pooled")
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    QUARANTINED_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    POOLED_FIELD_NUMBER: _ClassVar[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenLogprobs]
    cached_tokens: int
    finish_reason: str
    refusal: _common_pb2.Refusal
    quarantined: bool
    prompt_logprobs: _containers.RepeatedCompositeFieldContainer[_inference_pb2.TokenLogprobs]
    pooled: bytes
    def __init__(self, logprobs: _Optional[_Iterable[_Union[_inference_pb2.TokenLogprobs, _Mapping]]] = ..., cached_tokens: _Optional[int] = ..., finish_reason: _Optional[str] = ..., refusal: _Optional[_Union[_common_pb2.Refusal, _Mapping]] = ..., quarantined: bool = ..., prompt_logprobs: _Optional[_Iterable[_Union[_inference_pb2.TokenLogprobs, _Mapping]]] = ..., pooled: _Optional[bytes] = ...) -> None: ...
