"""Where each tensor of a safetensors checkpoint lies. No tensor is read."""

import contextlib
import json
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...common.errors import Diagnosis, brief, quoted
from ...common.sources import StoredFile
from ..backends.dtypes import DTYPES

_FIRST_READ_BYTES = 64 << 10  # Most headers need no second.
_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_MOST_NAMED = 3
DTYPE_OF_CODE = {dtype.code: dtype for dtype in DTYPES.values()}
ELEMENT_BYTES = {code: dtype.size for code, dtype in DTYPE_OF_CODE.items()} | {"I32": 4, "I64": 8}
ELEMENT_BYTES |= dict.fromkeys(("F8_E4M3", "F8_E8M0", "U8", "I8"), 1)


@dataclass(slots=True)
class StoredTensor:
    path: StoredFile
    code: str  # safetensors' name for its type, such as BF16.
    shape: tuple[int, ...]
    offset: int  # From the start of the file.
    interleaved_head: int = 0  # A head's rows, if its rotary pairs are stored as neighbours and not as two halves.
    strides: tuple[int, ...] = ()  # In elements, if it is not contiguous.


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


def refuse_pointer(file: StoredFile, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs"):
        because = "the repository was cloned without Git LFS"
        raise checkpoint_fault(f"{file.name} is only a pointer", because, "run git lfs pull in the clone")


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
    refuse_pointer(path, head)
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
