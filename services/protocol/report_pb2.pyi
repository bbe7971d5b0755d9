from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Activity(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ACTIVITY_UNSPECIFIED: _ClassVar[Activity]
    ACTIVITY_IDLE: _ClassVar[Activity]
    ACTIVITY_WORKING: _ClassVar[Activity]
    ACTIVITY_WAITING: _ClassVar[Activity]
ACTIVITY_UNSPECIFIED: Activity
ACTIVITY_IDLE: Activity
ACTIVITY_WORKING: Activity
ACTIVITY_WAITING: Activity

class Diagnosis(_message.Message):
    __slots__ = ("error", "where", "because", "fix", "more", "details", "log", "kind")
    class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        KIND_UNSPECIFIED: _ClassVar[Diagnosis.Kind]
        KIND_NO_MODEL: _ClassVar[Diagnosis.Kind]
    KIND_UNSPECIFIED: Diagnosis.Kind
    KIND_NO_MODEL: Diagnosis.Kind
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WHERE_FIELD_NUMBER: _ClassVar[int]
    BECAUSE_FIELD_NUMBER: _ClassVar[int]
    FIX_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    DETAILS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    error: str
    where: str
    because: str
    fix: str
    more: _containers.RepeatedCompositeFieldContainer[Diagnosis]
    details: _containers.RepeatedScalarFieldContainer[str]
    log: str
    kind: Diagnosis.Kind
    def __init__(self, error: _Optional[str] = ..., where: _Optional[str] = ..., because: _Optional[str] = ..., fix: _Optional[str] = ..., more: _Optional[_Iterable[_Union[Diagnosis, _Mapping]]] = ..., details: _Optional[_Iterable[str]] = ..., log: _Optional[str] = ..., kind: _Optional[_Union[Diagnosis.Kind, str]] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("task", "done_bytes", "total_bytes")
    TASK_FIELD_NUMBER: _ClassVar[int]
    DONE_BYTES_FIELD_NUMBER: _ClassVar[int]
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    task: str
    done_bytes: int
    total_bytes: int
    def __init__(self, task: _Optional[str] = ..., done_bytes: _Optional[int] = ..., total_bytes: _Optional[int] = ...) -> None: ...

class Listening(_message.Message):
    __slots__ = ("grpc_port", "http_port")
    GRPC_PORT_FIELD_NUMBER: _ClassVar[int]
    HTTP_PORT_FIELD_NUMBER: _ClassVar[int]
    grpc_port: int
    http_port: int
    def __init__(self, grpc_port: _Optional[int] = ..., http_port: _Optional[int] = ...) -> None: ...

class Ready(_message.Message):
    __slots__ = ("summary", "model", "ids_below", "refuses_chats", "tasks")
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    IDS_BELOW_FIELD_NUMBER: _ClassVar[int]
    REFUSES_CHATS_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    summary: str
    model: str
    ids_below: int
    refuses_chats: bool
    tasks: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, summary: _Optional[str] = ..., model: _Optional[str] = ..., ids_below: _Optional[int] = ..., refuses_chats: bool = ..., tasks: _Optional[_Iterable[str]] = ...) -> None: ...

class LogEntry(_message.Message):
    __slots__ = ("message", "fields")
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    message: str
    fields: str
    def __init__(self, message: _Optional[str] = ..., fields: _Optional[str] = ...) -> None: ...

class Heartbeat(_message.Message):
    __slots__ = ("phase", "activity", "progress", "steps", "thread")
    PHASE_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    THREAD_FIELD_NUMBER: _ClassVar[int]
    phase: str
    activity: Activity
    progress: int
    steps: int
    thread: int
    def __init__(self, phase: _Optional[str] = ..., activity: _Optional[_Union[Activity, str]] = ..., progress: _Optional[int] = ..., steps: _Optional[int] = ..., thread: _Optional[int] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("progress", "notice", "listening", "ready", "diagnosis", "log", "hung_peer", "heartbeat", "transcript", "joined_group", "level")
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    NOTICE_FIELD_NUMBER: _ClassVar[int]
    LISTENING_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    DIAGNOSIS_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    HUNG_PEER_FIELD_NUMBER: _ClassVar[int]
    HEARTBEAT_FIELD_NUMBER: _ClassVar[int]
    TRANSCRIPT_FIELD_NUMBER: _ClassVar[int]
    JOINED_GROUP_FIELD_NUMBER: _ClassVar[int]
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    progress: Progress
    notice: str
    listening: Listening
    ready: Ready
    diagnosis: Diagnosis
    log: LogEntry
    hung_peer: str
    heartbeat: Heartbeat
    transcript: str
    joined_group: bool
    level: str
    def __init__(self, progress: _Optional[_Union[Progress, _Mapping]] = ..., notice: _Optional[str] = ..., listening: _Optional[_Union[Listening, _Mapping]] = ..., ready: _Optional[_Union[Ready, _Mapping]] = ..., diagnosis: _Optional[_Union[Diagnosis, _Mapping]] = ..., log: _Optional[_Union[LogEntry, _Mapping]] = ..., hung_peer: _Optional[str] = ..., heartbeat: _Optional[_Union[Heartbeat, _Mapping]] = ..., transcript: _Optional[str] = ..., joined_group: bool = ..., level: _Optional[str] = ...) -> None: ...

class Instruction(_message.Message):
    __slots__ = ("load_permit", "payload")
    LOAD_PERMIT_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    load_permit: bool
    payload: bytes
    def __init__(self, load_permit: bool = ..., payload: _Optional[bytes] = ...) -> None: ...
