"""A checkpoint's tensors, gathered from the one file or the many that hold them."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath

from ...common.errors import Diagnosis, Problems, quoted
from ...common.packages import need
from ...common.sources import ModelSource, StoredFile
from .config import Config
from .headers import StoredTensor, checkpoint_fault, likewise, read_header

INDEX_SUFFIX = ".index.json"


def read_checkpoint(source: ModelSource, single: str) -> dict[str, StoredTensor] | None:
    """The tensors in `single`, or else in the shards that its index lists. None if there is neither."""
    index_name = single + INDEX_SUFFIX
    has_index, has_single = source.open(index_name), source.open(single)
    file_of = {}
    if has_single and has_index:
        # As in transformers, the file wins over an index left from an earlier save, unless it is one of the shards.
        with contextlib.suppress(Diagnosis):
            file_of = _read_index(source, index_name)
        if single not in file_of.values() or None in source.open_all(set(file_of.values())):
            file_of = {}
    elif has_index:
        file_of = _read_index(source, index_name)
    if not (file_of or has_single):
        return None
    return read_shards(source, sorted(set(file_of.values())) or [single], file_of, f"{index_name} lists it")


def read_shards(
    source: ModelSource, filenames: Sequence[str], file_of: Mapping[str, str], why_expected: str
) -> dict[str, StoredTensor]:
    """Every tensor in those files. If two hold one, `file_of` must say which counts."""

    def read(filename: str, file: StoredFile | None) -> dict[str, StoredTensor] | Diagnosis:
        try:
            return readers[filename](file) if file else checkpoint_fault(f"{filename} is missing", why_expected)
        except Diagnosis as fault:
            return fault

    readers = {filename: _reader_of(filename) for filename in filenames}
    with ThreadPoolExecutor(source.pace.concurrency) as pool:
        results = dict(zip(filenames, pool.map(read, filenames, source.open_all(filenames)), strict=True))
    _raise_by_kind({filename: each for filename, each in results.items() if isinstance(each, Diagnosis)})
    headers = {filename: each for filename, each in results.items() if isinstance(each, dict)}
    tensors: dict[str, StoredTensor] = {}
    for filename, header in headers.items():
        for name, tensor in header.items():
            if name not in tensors or file_of.get(name) == filename:
                tensors[name] = tensor
            elif name not in file_of:
                because = f"both {tensors[name].path.name} and {filename} have it, and no index says which counts"
                raise checkpoint_fault(f"the checkpoint holds {quoted(name)} twice", because, "remove the stale file")
    return tensors


def is_inside(filename: str) -> bool:
    """Whether a name that one of the model's files gives stays in the model's folder."""
    return not PurePosixPath(filename).is_absolute() and ".." not in PurePosixPath(filename).parts


def is_pickle(filename: str) -> bool:
    return filename.endswith((".bin", ".pt"))


def _read_index(source: ModelSource, index_name: str) -> dict[str, str]:
    index = Config(source.read_json(index_name) or {}, index_name)
    file_of = index.get("weight_map", dict[str, str]) if index else {}
    for filename in sorted(set(file_of.values())):
        if not is_inside(filename):
            raise index.wrong("weight_map", f"it names {quoted(filename)}, which is outside the model's folder")
    return file_of


def _reader_of(filename: str) -> Callable[[StoredFile], dict[str, StoredTensor]]:
    if not is_pickle(filename):
        return read_header
    need("torch", f"reading {filename}, which is not in safetensors format,")
    from .torch_files import read_torch_header  # The cpu back end does without torch otherwise.

    return read_torch_header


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
