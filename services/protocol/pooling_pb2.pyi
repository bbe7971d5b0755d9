from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class InputFormat(_message.Message):
    __slots__ = ("prompt", "lowercases", "has_qwen3_prompt")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    LOWERCASES_FIELD_NUMBER: _ClassVar[int]
    HAS_QWEN3_PROMPT_FIELD_NUMBER: _ClassVar[int]
    prompt: str
    lowercases: bool
    has_qwen3_prompt: bool
    def __init__(self, prompt: _Optional[str] = ..., lowercases: bool = ..., has_qwen3_prompt: bool = ...) -> None: ...

class PoolingWork(_message.Message):
    __slots__ = ("second_segment", "dimensions", "use_activation")
    SECOND_SEGMENT_FIELD_NUMBER: _ClassVar[int]
    DIMENSIONS_FIELD_NUMBER: _ClassVar[int]
    USE_ACTIVATION_FIELD_NUMBER: _ClassVar[int]
    second_segment: int
    dimensions: int
    use_activation: bool
    def __init__(self, second_segment: _Optional[int] = ..., dimensions: _Optional[int] = ..., use_activation: bool = ...) -> None: ...
