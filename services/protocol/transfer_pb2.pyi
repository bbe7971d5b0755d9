from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class MatchRequest(_message.Message):
    __slots__ = ("block_format", "hashes", "is_partial")
    BLOCK_FORMAT_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    IS_PARTIAL_FIELD_NUMBER: _ClassVar[int]
    block_format: str
    hashes: _containers.RepeatedScalarFieldContainer[bytes]
    is_partial: bool
    def __init__(self, block_format: _Optional[str] = ..., hashes: _Optional[_Iterable[bytes]] = ..., is_partial: bool = ...) -> None: ...

class MatchResponse(_message.Message):
    __slots__ = ("blocks",)
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    def __init__(self, blocks: _Optional[int] = ...) -> None: ...

class LendRequest(_message.Message):
    __slots__ = ("block_format", "ticket", "groups", "hashes")
    BLOCK_FORMAT_FIELD_NUMBER: _ClassVar[int]
    TICKET_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    HASHES_FIELD_NUMBER: _ClassVar[int]
    block_format: str
    ticket: bytes
    groups: _containers.RepeatedScalarFieldContainer[int]
    hashes: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, block_format: _Optional[str] = ..., ticket: _Optional[bytes] = ..., groups: _Optional[_Iterable[int]] = ..., hashes: _Optional[_Iterable[bytes]] = ...) -> None: ...

class LendResponse(_message.Message):
    __slots__ = ("entries", "ranks")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    entries: int
    ranks: _containers.RepeatedCompositeFieldContainer[RankPort]
    def __init__(self, entries: _Optional[int] = ..., ranks: _Optional[_Iterable[_Union[RankPort, _Mapping]]] = ...) -> None: ...

class RankPort(_message.Message):
    __slots__ = ("host", "port")
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    host: str
    port: int
    def __init__(self, host: _Optional[str] = ..., port: _Optional[int] = ...) -> None: ...

class ReadRequest(_message.Message):
    __slots__ = ("ticket",)
    TICKET_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    def __init__(self, ticket: _Optional[bytes] = ...) -> None: ...

class ReadResponse(_message.Message):
    __slots__ = ("data", "checksum")
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    checksum: int
    def __init__(self, data: _Optional[bytes] = ..., checksum: _Optional[int] = ...) -> None: ...

class PullRequest(_message.Message):
    __slots__ = ("ticket", "blocks", "address", "name")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ticket: bytes
    blocks: int
    address: str
    name: str
    def __init__(self, ticket: _Optional[bytes] = ..., blocks: _Optional[int] = ..., address: _Optional[str] = ..., name: _Optional[str] = ...) -> None: ...

class PullResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
