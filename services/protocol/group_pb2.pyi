from . import common_pb2 as _common_pb2
from . import image_pb2 as _image_pb2
from . import report_pb2 as _report_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Probe(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PROBE_UNSPECIFIED: _ClassVar[Probe]
    PROBE_RUNNING: _ClassVar[Probe]
    PROBE_PASSED: _ClassVar[Probe]
PROBE_UNSPECIFIED: Probe
PROBE_RUNNING: Probe
PROBE_PASSED: Probe

class Entry(_message.Message):
    __slots__ = ("key", "value")
    KEY_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    key: str
    value: bytes
    def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...

class MemberMessage(_message.Message):
    __slots__ = ("join", "heartbeat", "failure", "exchange_failure", "stop", "crash", "probing", "passed", "warning", "attempt")
    JOIN_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    EXCHANGE_FAILURE_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    CRASH_FIELD_NUMBER: _ClassVar[int]
    PROBING_FIELD_NUMBER: _ClassVar[int]
    PASSED_FIELD_NUMBER: _ClassVar[int]
    WARNING_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    join: Join
    heartbeat: _report_pb2.Heartbeat
    failure: _report_pb2.Diagnosis
    exchange_failure: _report_pb2.Diagnosis
    stop: bool
    crash: _report_pb2.Diagnosis
    probing: str
    passed: bool
    warning: str
    attempt: int
    def __init__(self, join: _Optional[_Union[Join, _Mapping]] = ..., heartbeat: _Optional[_Union[_report_pb2.Heartbeat, _Mapping]] = ..., failure: _Optional[_Union[_report_pb2.Diagnosis, _Mapping]] = ..., exchange_failure: _Optional[_Union[_report_pb2.Diagnosis, _Mapping]] = ..., stop: bool = ..., crash: _Optional[_Union[_report_pb2.Diagnosis, _Mapping]] = ..., probing: _Optional[str] = ..., passed: bool = ..., warning: _Optional[str] = ..., attempt: _Optional[int] = ...) -> None: ...

class Join(_message.Message):
    __slots__ = ("machine", "rank", "shared_settings", "variables", "attempt", "failure")
    class SharedSettingsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    SHARED_SETTINGS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    machine: int
    rank: int
    shared_settings: _containers.ScalarMap[str, str]
    variables: _containers.RepeatedScalarFieldContainer[str]
    attempt: int
    failure: _report_pb2.Diagnosis
    def __init__(self, machine: _Optional[int] = ..., rank: _Optional[int] = ..., shared_settings: _Optional[_Mapping[str, str]] = ..., variables: _Optional[_Iterable[str]] = ..., attempt: _Optional[int] = ..., failure: _Optional[_Union[_report_pb2.Diagnosis, _Mapping]] = ...) -> None: ...

class GroupState(_message.Message):
    __slots__ = ("missing_machines", "stopping", "ended", "diagnosis", "progress", "failing", "halted", "attempt", "switches", "probe", "notices", "culprit")
    class SwitchesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MISSING_MACHINES_FIELD_NUMBER: _ClassVar[int]
    STOPPING_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSIS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    FAILING_FIELD_NUMBER: _ClassVar[int]
    HALTED_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    SWITCHES_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    NOTICES_FIELD_NUMBER: _ClassVar[int]
    CULPRIT_FIELD_NUMBER: _ClassVar[int]
    missing_machines: _containers.RepeatedScalarFieldContainer[int]
    stopping: bool
    ended: bool
    diagnosis: _report_pb2.Diagnosis
    progress: int
    failing: bool
    halted: bool
    attempt: int
    switches: _containers.ScalarMap[str, str]
    probe: Probe
    notices: _containers.RepeatedScalarFieldContainer[str]
    culprit: int
    def __init__(self, missing_machines: _Optional[_Iterable[int]] = ..., stopping: bool = ..., ended: bool = ..., diagnosis: _Optional[_Union[_report_pb2.Diagnosis, _Mapping]] = ..., progress: _Optional[int] = ..., failing: bool = ..., halted: bool = ..., attempt: _Optional[int] = ..., switches: _Optional[_Mapping[str, str]] = ..., probe: _Optional[_Union[Probe, str]] = ..., notices: _Optional[_Iterable[str]] = ..., culprit: _Optional[int] = ...) -> None: ...

class RankStep(_message.Message):
    __slots__ = ("admissions", "new_tokens", "new_blocks", "slots", "starts", "counts", "samples", "features", "masked", "is_draft", "has_adapters", "adapter_writes", "copies")
    class Admission(_message.Message):
        __slots__ = ("slot", "prompt_length", "vocab_size", "sampling", "images", "second_segment", "adapter_slot")
        SLOT_FIELD_NUMBER: _ClassVar[int]
        PROMPT_LENGTH_FIELD_NUMBER: _ClassVar[int]
        VOCAB_SIZE_FIELD_NUMBER: _ClassVar[int]
        SAMPLING_FIELD_NUMBER: _ClassVar[int]
        IMAGES_FIELD_NUMBER: _ClassVar[int]
        SECOND_SEGMENT_FIELD_NUMBER: _ClassVar[int]
        ADAPTER_SLOT_FIELD_NUMBER: _ClassVar[int]
        slot: int
        prompt_length: int
        vocab_size: int
        sampling: _common_pb2.Sampling
        images: _containers.RepeatedCompositeFieldContainer[_image_pb2.ImageSpan]
        second_segment: int
        adapter_slot: int
        def __init__(self, slot: _Optional[int] = ..., prompt_length: _Optional[int] = ..., vocab_size: _Optional[int] = ..., sampling: _Optional[_Union[_common_pb2.Sampling, _Mapping]] = ..., images: _Optional[_Iterable[_Union[_image_pb2.ImageSpan, _Mapping]]] = ..., second_segment: _Optional[int] = ..., adapter_slot: _Optional[int] = ...) -> None: ...
    class AdapterWrite(_message.Message):
        __slots__ = ("slot", "kind", "module", "first_row", "width", "values")
        SLOT_FIELD_NUMBER: _ClassVar[int]
        KIND_FIELD_NUMBER: _ClassVar[int]
        MODULE_FIELD_NUMBER: _ClassVar[int]
        FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
        WIDTH_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        slot: int
        kind: int
        module: str
        first_row: int
        width: int
        values: bytes
        def __init__(self, slot: _Optional[int] = ..., kind: _Optional[int] = ..., module: _Optional[str] = ..., first_row: _Optional[int] = ..., width: _Optional[int] = ..., values: _Optional[bytes] = ...) -> None: ...
    class Run(_message.Message):
        __slots__ = ("slot", "start", "values", "group")
        SLOT_FIELD_NUMBER: _ClassVar[int]
        START_FIELD_NUMBER: _ClassVar[int]
        VALUES_FIELD_NUMBER: _ClassVar[int]
        GROUP_FIELD_NUMBER: _ClassVar[int]
        slot: int
        start: int
        values: _containers.RepeatedScalarFieldContainer[int]
        group: int
        def __init__(self, slot: _Optional[int] = ..., start: _Optional[int] = ..., values: _Optional[_Iterable[int]] = ..., group: _Optional[int] = ...) -> None: ...
    class Features(_message.Message):
        __slots__ = ("row", "count", "width")
        ROW_FIELD_NUMBER: _ClassVar[int]
        COUNT_FIELD_NUMBER: _ClassVar[int]
        WIDTH_FIELD_NUMBER: _ClassVar[int]
        row: int
        count: int
        width: int
        def __init__(self, row: _Optional[int] = ..., count: _Optional[int] = ..., width: _Optional[int] = ...) -> None: ...
    class Parcel(_message.Message):
        __slots__ = ("ticket", "blocks")
        TICKET_FIELD_NUMBER: _ClassVar[int]
        BLOCKS_FIELD_NUMBER: _ClassVar[int]
        ticket: bytes
        blocks: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, ticket: _Optional[bytes] = ..., blocks: _Optional[_Iterable[int]] = ...) -> None: ...
    class Copies(_message.Message):
        __slots__ = ("lent", "saves", "loads", "received")
        class SavesEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: int
            value: int
            def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
        class LoadsEntry(_message.Message):
            __slots__ = ("key", "value")
            KEY_FIELD_NUMBER: _ClassVar[int]
            VALUE_FIELD_NUMBER: _ClassVar[int]
            key: int
            value: int
            def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
        LENT_FIELD_NUMBER: _ClassVar[int]
        SAVES_FIELD_NUMBER: _ClassVar[int]
        LOADS_FIELD_NUMBER: _ClassVar[int]
        RECEIVED_FIELD_NUMBER: _ClassVar[int]
        lent: _containers.RepeatedCompositeFieldContainer[RankStep.Parcel]
        saves: _containers.ScalarMap[int, int]
        loads: _containers.ScalarMap[int, int]
        received: _containers.RepeatedCompositeFieldContainer[RankStep.Parcel]
        def __init__(self, lent: _Optional[_Iterable[_Union[RankStep.Parcel, _Mapping]]] = ..., saves: _Optional[_Mapping[int, int]] = ..., loads: _Optional[_Mapping[int, int]] = ..., received: _Optional[_Iterable[_Union[RankStep.Parcel, _Mapping]]] = ...) -> None: ...
    ADMISSIONS_FIELD_NUMBER: _ClassVar[int]
    NEW_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NEW_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    FEATURES_FIELD_NUMBER: _ClassVar[int]
    MASKED_FIELD_NUMBER: _ClassVar[int]
    IS_DRAFT_FIELD_NUMBER: _ClassVar[int]
    HAS_ADAPTERS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_WRITES_FIELD_NUMBER: _ClassVar[int]
    COPIES_FIELD_NUMBER: _ClassVar[int]
    admissions: _containers.RepeatedCompositeFieldContainer[RankStep.Admission]
    new_tokens: _containers.RepeatedCompositeFieldContainer[RankStep.Run]
    new_blocks: _containers.RepeatedCompositeFieldContainer[RankStep.Run]
    slots: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    counts: _containers.RepeatedScalarFieldContainer[int]
    samples: _containers.RepeatedScalarFieldContainer[int]
    features: _containers.RepeatedCompositeFieldContainer[RankStep.Features]
    masked: bool
    is_draft: bool
    has_adapters: bool
    adapter_writes: _containers.RepeatedCompositeFieldContainer[RankStep.AdapterWrite]
    copies: RankStep.Copies
    def __init__(self, admissions: _Optional[_Iterable[_Union[RankStep.Admission, _Mapping]]] = ..., new_tokens: _Optional[_Iterable[_Union[RankStep.Run, _Mapping]]] = ..., new_blocks: _Optional[_Iterable[_Union[RankStep.Run, _Mapping]]] = ..., slots: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[int]] = ..., counts: _Optional[_Iterable[int]] = ..., samples: _Optional[_Iterable[int]] = ..., features: _Optional[_Iterable[_Union[RankStep.Features, _Mapping]]] = ..., masked: bool = ..., is_draft: bool = ..., has_adapters: bool = ..., adapter_writes: _Optional[_Iterable[_Union[RankStep.AdapterWrite, _Mapping]]] = ..., copies: _Optional[_Union[RankStep.Copies, _Mapping]] = ...) -> None: ...
