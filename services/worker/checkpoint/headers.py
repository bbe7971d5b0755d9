"""Where each tensor of a safetensors checkpoint lies. No tensor is read."""

import json
import math
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ...common.errors import Diagnosis, brief, quoted
from ...common.sources import FolderSource
from ..dtypes import DTYPES
from ..models.config import Config, convert

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
DTYPE_OF_CODE = {dtype.code: dtype for dtype in DTYPES.values()}
ELEMENT_BYTES = {code: dtype.size for code, dtype in DTYPE_OF_CODE.items()} | {"F8_E4M3": 1, "I32": 4, "I64": 8}


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    code: str  # The format's name for its type, such as BF16.
    shape: tuple[int, ...]
    offset: int  # From the start of the file.


class _Entry(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, ...]


def _read_entry(name: str, values: Any) -> _Entry:
    values = convert(values, dict[str, Any])
    shape, offsets = (tuple(convert(values.get(key), list[int])) for key in ("shape", "data_offsets"))
    if len(offsets) != 2 or len(shape) > 64 or not all(0 <= count < 2**63 for count in shape + offsets):
        raise ValueError(f"{quoted(name)} has an impossible shape or offsets")
    return _Entry(convert(values.get("dtype"), str), shape, offsets)


def checkpoint_fault(error: str, because: str, fix: str = "download that file again") -> Diagnosis:
    return Diagnosis(error, where="checking the checkpoint", because=because, fix=fix)


def read_headers(source: FolderSource) -> dict[str, StoredTensor]:
    index = Config(source.read_json(_INDEX) or {}, _INDEX)
    file_of = index.get("weight_map", dict[str, str]) if index else {}
    filenames = sorted(set(file_of.values())) or [_SINGLE]
    for filename in filenames:
        if PurePosixPath(filename).is_absolute() or ".." in PurePosixPath(filename).parts:
            raise index.wrong("weight_map", f"it names {quoted(filename)}, which is outside the model's folder")
    tensors: dict[str, StoredTensor] = {}
    for filename, path in zip(filenames, source.fetch_all(filenames), strict=True):
        if path is None and file_of:
            raise checkpoint_fault(f"{filename} is missing", f"{_INDEX} lists it")
        if path is None:
            raise checkpoint_fault(
                f"found no weights for {source.name}",
                f"there is neither {_SINGLE} nor {_INDEX} in {source.folder}",
                "download them, or convert the checkpoint to safetensors; .bin and .gguf files are not read",
            )
        # If two files hold a tensor, the index says which counts.
        tensors |= {name: each for name, each in read_header(path).items() if file_of.get(name, filename) == filename}
    return tensors


def read_header(path: Path) -> dict[str, StoredTensor]:
    def damaged(because: str) -> Diagnosis:
        return checkpoint_fault(f"{path.name} is not a valid safetensors file", because)

    def check_size(needed: int) -> None:
        if size < needed:
            because = f"its header describes {needed:,} bytes, and the file has {size:,}"
            raise checkpoint_fault(f"{path.name} is cut short", because)

    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            if file.peek(32).startswith(b"version https://git-lfs"):
                because = "the repository was cloned without Git LFS"
                raise checkpoint_fault(f"{path.name} is only a pointer", because, f"run git lfs pull in {path.parent}")
            length = int.from_bytes(file.read(8), "little")
            if length > _MAX_HEADER_BYTES:
                raise damaged(f"it claims a header of {length:,} bytes")
            check_size(8 + length)
            raw = convert(json.loads(file.read(length).decode()), dict[str, Any])
        raw.pop("__metadata__", None)
        entries = {name: _read_entry(name, entry) for name, entry in raw.items()}
    except OSError as error:
        raise checkpoint_fault(f"cannot read {path.name}", brief(error), "let this user read it") from None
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
