"""Where each tensor lies in a file that `torch.save` wrote, such as pytorch_model.bin. No tensor is read.

The file holds a pickle that describes the tensors, and then their storages as plain bytes. So once the pickle is read,
they load as safetensors do: by ranges, each rank its own rows. This module imports torch.
"""

import io
import pickle
import re
import struct
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO, NamedTuple

import torch

# What `torch.load(weights_only=True)` runs: it builds tensors and containers, and calls nothing else. `torch.load`
# itself would read every storage of an older file, and does not say which record a tensor came from.
from torch._weights_only_unpickler import Unpickler

from ...common.errors import Diagnosis, brief, quoted
from ...common.sources import StoredFile
from .headers import DTYPE_OF_CODE, StoredTensor, checkpoint_fault, refuse_pointer

_CODES = {getattr(torch, dtype.name): code for code, dtype in DTYPE_OF_CODE.items()}
_CODES |= {torch.float8_e4m3fn: "F8_E4M3", torch.int32: "I32", torch.int64: "I64"}
_BUFFER_BYTES = 64 << 10
_ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")  # Of a zip's record: its magic, and the lengths of two fields after it.
_ALIGNMENT = 64  # Of each storage in a zip that torch wrote.
_MOST_HEADER_BYTES = 1024  # From a record's start to its data, in such a zip.
_SAVE_AGAIN = "if you trust it, load it in Python, and save the model with save_pretrained"


class _Record(NamedTuple):
    offset: int
    size: int


class _Stream(io.RawIOBase):
    def __init__(self, file: StoredFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origin = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._file.size}[whence]
        if origin + offset < 0:
            raise OSError("the file is too short")
        self._position = origin + offset
        return self._position

    def readinto(self, target: Any) -> int:
        data = self._file.read(self._position, len(target))
        target[: len(data)] = data
        self._position += len(data)
        return len(data)


class _StorageUnpickler(Unpickler):
    """Its tensors are on the meta device, so they take no memory."""

    def __init__(self, stream: BinaryIO) -> None:
        super().__init__(stream, encoding="utf-8")
        self.sizes: dict[str, int] = {}  # Of each storage, by its key in the file.
        self.keys: dict[torch.UntypedStorage, str] = {}

    def persistent_load(self, reference: Any) -> torch.TypedStorage:
        _, kind, key, _, count, *view = reference
        if any(view):
            raise ValueError("it has views of storages, which torch has not written since 0.4")
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        self.sizes[key] = count * dtype.itemsize
        storage = torch.UntypedStorage(self.sizes[key], device="meta")
        self.keys[storage] = key
        return torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


class _Contents(NamedTuple):
    state: Any
    records: Mapping[torch.UntypedStorage, _Record]


def read_torch_header(file: StoredFile) -> dict[str, StoredTensor]:
    stream = io.BufferedReader(_Stream(file), _BUFFER_BYTES)
    refuse_pointer(file, head := stream.peek())
    try:
        state, records = _read_zip(stream) if head.startswith(_ZIP_MAGIC) else _read_legacy(stream)
        if (end := max((sum(record) for record in records.values()), default=0)) > file.size:
            because = f"it describes {end:,} bytes, and the file has {file.size:,}"
            raise checkpoint_fault(f"{file.name} is cut short", because)
        tensors = _tensors_in(state, file.name)
        if hollow := [name for name, each in tensors.items() if each.untyped_storage() not in records]:
            raise ValueError(f"{quoted(hollow[0])} has no values: it was on the meta device")
        return {name: _locate(name, each, file, records[each.untyped_storage()]) for name, each in tensors.items()}
    except Diagnosis:
        raise
    except zipfile.BadZipFile as error:
        because = f"the directory that ends a zip archive is absent or damaged: {brief(error)}"
        raise checkpoint_fault(f"{file.name} is cut short", because) from None
    except Exception as error:  # A damaged pickle can raise anything.
        if isinstance(error, pickle.UnpicklingError) and (called := re.search(r"GLOBAL (\S+)", str(error))):
            because = f"its pickle calls {quoted(called[1])}, and it is read with weights_only, so that no code runs"
            raise checkpoint_fault(f"{file.name} holds more than weights", because, _SAVE_AGAIN) from None
        fix = f"download that file again; or, {_SAVE_AGAIN}"
        raise checkpoint_fault(f"{file.name} is not a valid PyTorch checkpoint", brief(error), fix) from None


def _read_zip(stream: BinaryIO) -> _Contents:
    with zipfile.ZipFile(stream) as archive:
        entries = {each.filename.partition("/")[2]: each for each in archive.infolist()}
        if any(each.compress_type != zipfile.ZIP_STORED for each in entries.values()):
            raise ValueError("it is a compressed archive, and torch writes none")
        if "byteorder" in entries and archive.read(entries["byteorder"]) != b"little":
            raise ValueError("it is big-endian")
        if "data.pkl" not in entries:
            raise ValueError("it is a zip archive with no data.pkl")
        unpickler = _StorageUnpickler(io.BytesIO(archive.read(entries["data.pkl"])))
        state = unpickler.load()
        starts = sorted(each.header_offset for each in archive.infolist())
        ends = dict(zip(starts, [*starts[1:], archive.start_dir], strict=True))
    storages = {key: entries[f"data/{key}"] for key in unpickler.sizes}
    offsets = {key: _offset_in_torchs_zip(each, ends[each.header_offset]) for key, each in storages.items()}
    filled = ((offsets[key], each.header_offset) for key, each in storages.items() if each.file_size)
    if not all(
        offset % _ALIGNMENT == 0 and 0 <= header < offset < header + _MOST_HEADER_BYTES for offset, header in filled
    ):
        offsets = {key: _offset_in_any_zip(each, stream) for key, each in storages.items()}
    records = {storage: _Record(offsets[key], storages[key].file_size) for storage, key in unpickler.keys.items()}
    return _Contents(state, records)


def _offset_in_torchs_zip(entry: zipfile.ZipInfo, end: int) -> int:
    """Counted back from the next record, past the data descriptor. On the hub, this saves a request for each tensor."""
    is_zip64 = max(entry.header_offset, entry.file_size) >= 0xFFFFFFFF
    has_descriptor = bool(entry.flag_bits & 8)
    return end - entry.file_size - has_descriptor * (24 if is_zip64 else 16)


def _offset_in_any_zip(entry: zipfile.ZipInfo, stream: BinaryIO) -> int:
    stream.seek(entry.header_offset)
    magic, name_bytes, extra_bytes = _LOCAL_HEADER.unpack(stream.read(_LOCAL_HEADER.size))
    if magic != _ZIP_MAGIC:
        raise ValueError(f"its record {quoted(entry.filename)} is not where its directory says")
    return entry.header_offset + _LOCAL_HEADER.size + int(name_bytes + extra_bytes)


def _read_legacy(stream: BinaryIO) -> _Contents:
    """The format before torch 1.6: five pickles, and then each storage after 8 bytes that hold its length."""
    unpickler: Any = _StorageUnpickler(stream)
    if unpickler.load() != torch.serialization.MAGIC_NUMBER:
        raise ValueError("it does not start as torch's files do")
    _version, _machine, state, keys = (unpickler.load() for _ in range(4))
    records, offset = {}, stream.tell()
    for key in keys:
        records[key] = _Record(offset + 8, unpickler.sizes[key])
        offset = sum(records[key])
    return _Contents(state, {storage: records[key] for storage, key in unpickler.keys.items()})


def _tensors_in(state: Any, filename: str) -> dict[str, torch.Tensor]:
    """A module's extra state may be a plain value, such as None, which is no weight."""
    because = f"it holds a {type(state).__name__}"
    if isinstance(state, dict):
        nested = [key for key, value in state.items() if isinstance(value, dict | list | tuple) and value]
        if not nested:
            return {str(name): value for name, value in state.items() if isinstance(value, torch.Tensor)}
        because = f"it holds a collection under {quoted(nested[0])}, as a training run's checkpoint does"
    fix = "save the model with save_pretrained, or save its state_dict() alone"
    raise checkpoint_fault(f"{filename} is not a model's state dict", because, fix)


def _locate(name: str, tensor: torch.Tensor, file: StoredFile, record: _Record) -> StoredTensor:
    """Several tensors may be views of one storage."""
    first, shape, strides = int(tensor.storage_offset()), tuple(tensor.shape), tensor.stride()
    last = first + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if tensor.numel() and (last + 1) * tensor.itemsize > record.size:
        raise ValueError(f"{quoted(name)} reaches past the end of its storage")
    if tensor.is_neg():
        raise ValueError(f"{quoted(name)} is a negated view")
    code = _CODES.get(tensor.dtype, str(tensor.dtype))
    offset = record.offset + first * tensor.itemsize
    return StoredTensor(file, code, shape, offset, strides=() if tensor.is_contiguous() else strides)
