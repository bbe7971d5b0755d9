"""Where each tensor of a safetensors checkpoint lies. No tensor is read."""

import contextlib
import json
import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from ...common.errors import Diagnosis, Problems, brief, quoted
from ...common.sources import ModelSource, StoredFile
from ..dtypes import DTYPES
from ..models.config import Config

_FIRST_READ_BYTES = 64 << 10  # Most headers need no second.
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_MOST_NAMED = 3
DTYPE_OF_CODE = {dtype.code: dtype for dtype in DTYPES.values()}
ELEMENT_BYTES = {code: dtype.size for code, dtype in DTYPE_OF_CODE.items()} | {"F8_E4M3": 1, "I32": 4, "I64": 8}


@dataclass(slots=True)
class StoredTensor:
    path: StoredFile
    code: str  # The format's name for its type, such as BF16.
    shape: tuple[int, ...]
    offset: int  # From the start of the file.
    interleaved_head: int = 0  # A head's rows, if its rotary pairs are stored as neighbours and not as two halves.


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, ...]


def _read_entry(name: str, values: Any) -> _Entry:
    """A large mixture of experts has 200,000 of these."""
    with contextlib.suppress(KeyError, TypeError):
        dtype, shape, offsets = values["dtype"], values["shape"], values["data_offsets"]
        if type(dtype) is str and type(shape) is type(offsets) is list and len(offsets) == 2 and len(shape) <= 64:
            for count in shape + offsets:
                if type(count) is not int or not 0 <= count < 2**63:
                    break
            else:
                return _Entry(dtype, tuple(shape), tuple(offsets))
    raise ValueError(f"{quoted(name)} has an impossible type, shape or offsets")


def checkpoint_fault(error: str, because: str, fix: str = "download that file again") -> Diagnosis:
    return Diagnosis(error, where="checking the checkpoint", because=because, fix=fix)


def read_headers(source: ModelSource, single: str) -> dict[str, StoredTensor] | None:
    """The tensors in `single`, or else in the shards that its index lists. None if there is neither."""
    index_name = f"{single}.index.json"
    index = Config(source.read_json(index_name) or {}, index_name)
    file_of = index.get("weight_map", dict[str, str]) if index else {}
    if file_of and single not in file_of.values() and source.open(single):
        file_of = {}  # Left from an earlier save. transformers passes it over too.
    filenames = sorted(set(file_of.values())) or [single]
    for filename in filenames:
        if PurePosixPath(filename).is_absolute() or ".." in PurePosixPath(filename).parts:
            raise index.wrong("weight_map", f"it names {quoted(filename)}, which is outside the model's folder")
    files = source.open_all(filenames)
    if None in files and not file_of:
        return None

    def read(filename: str, file: StoredFile | None) -> dict[str, StoredTensor] | Diagnosis:
        try:
            return read_header(file) if file else checkpoint_fault(f"{filename} is missing", f"{index_name} lists it")
        except Diagnosis as fault:
            return fault

    tensors: dict[str, StoredTensor] = {}
    faults: dict[str, Diagnosis] = {}
    with ThreadPoolExecutor(source.pace.concurrency) as pool:
        for filename, header in zip(filenames, pool.map(read, filenames, files), strict=True):
            if isinstance(header, Diagnosis):
                faults[filename] = header
            else:  # If two files hold a tensor, the index says which counts.
                tensors |= {name: each for name, each in header.items() if file_of.get(name, filename) == filename}
    _raise_by_kind(faults)
    return tensors


def _raise_by_kind(faults: dict[str, Diagnosis]) -> None:
    """A clone without Git LFS has a hundred files with one fault."""
    kinds: dict[str, list[str]] = {}
    for filename, fault in faults.items():
        kinds.setdefault(fault.message.error.replace(PurePosixPath(filename).name, ""), []).append(filename)
    problems = Problems()
    for first, *others in kinds.values():
        faults[first].message.because += likewise(others)
        problems.add(faults[first])
    problems.raise_any()


def likewise(names: list[str]) -> str:
    """To end a reason with."""
    rest = f", and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)
    return f"; likewise {', '.join(names[:_MOST_NAMED])}{rest}" * bool(names)


def read_header(path: StoredFile) -> dict[str, StoredTensor]:
    def damaged(because: str) -> Diagnosis:
        return checkpoint_fault(f"{path.name} is not a valid safetensors file", because)

    def check_size(needed: int) -> None:
        if size < needed:
            because = f"its header describes {needed:,} bytes, and the file has {size:,}"
            raise checkpoint_fault(f"{path.name} is cut short", because)

    size, head = path.size, path.read(0, _FIRST_READ_BYTES)
    if head.startswith(b"version https://git-lfs"):
        because = "the repository was cloned without Git LFS"
        raise checkpoint_fault(f"{path.name} is only a pointer", because, "run git lfs pull in the clone")
    if (length := int.from_bytes(head[:8], "little")) > _MAX_HEADER_BYTES:
        raise damaged(f"it claims a header of {length:,} bytes")
    check_size(8 + length)
    head += path.read(len(head), max(0, 8 + length - len(head)))
    try:
        if type(raw := json.loads(head[8 : 8 + length].decode())) is not dict:
            raise ValueError("it is not an object")
        raw.pop("__metadata__", None)
        entries = {name: _read_entry(name, entry) for name, entry in raw.items()}
    except (ValueError, RecursionError) as error:
        raise damaged(f"its header cannot be read: {brief(error)}") from None

    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        (start, stop), width = entry.data_offsets, ELEMENT_BYTES.get(entry.dtype)
        if not end <= start <= stop or (width and stop - start != math.prod(entry.shape) * width):
            raise damaged(f"the bytes given for {quoted(name)} overlap another tensor's, or do not fit its shape")
        end = stop
    check_size(8 + length + end)
    return {name: StoredTensor(path, e.dtype, e.shape, 8 + length + e.data_offsets[0]) for name, e in entries.items()}
