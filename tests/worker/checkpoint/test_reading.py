"""Reading ahead gives the bytes that were asked for, in order, in few reads and bounded memory."""

import os
import random
import tracemalloc

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.loader import LoaderOptions
from tokenyard.common.sources import FolderSource, LocalFile, Pace
from tokenyard.worker.checkpoint.headers import read_header
from tokenyard.worker.checkpoint.read_ahead import Span, read_ahead
from tokenyard.worker.checkpoint.reading import TensorRows, read_in_order

CONTENTS = [random.Random(seed).randbytes(2000) for seed in range(2)]


class CountedFile(LocalFile):
    def __init__(self, path):
        super().__init__(path)
        self.reads = []

    def read_into(self, offset, target):
        self.reads.append(len(target))
        super().read_into(offset, target)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    paths = [tmp_path_factory.mktemp("bytes") / "file" for _ in CONTENTS]
    for path, content in zip(paths, CONTENTS, strict=True):
        path.write_bytes(content)
    return [LocalFile(path) for path in paths]


def write(folder, tensors):
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return read_header(CountedFile(folder / "model.safetensors"))


def whole(tensor):
    return TensorRows(tensor, range(tensor.shape[0] if tensor.shape else 1))


@given(
    st.lists(st.tuples(st.integers(0, 1), st.integers(0, 1700), st.integers(0, 300)), min_size=20, max_size=60),
    st.builds(Pace, st.integers(1, 4), st.integers(50, 500), st.integers(0, 200)),
    st.builds(LoaderOptions, st.none(), st.none() | st.integers(0, 4000)),
)
def test_any_spans_come_back_in_order_whatever_the_buffer(files, asked, pace, options):
    spans = [Span(files[number], offset, size) for number, offset, size in asked]
    expected = [CONTENTS[number][offset : offset + size] for number, offset, size in asked]
    assert [raw.tobytes() for raw in read_ahead(spans, pace, options)] == expected


def test_thousands_of_small_tensors_in_the_loaders_order_share_a_few_reads(tmp_path):
    kinds = {"qweight": np.int32, "scales": np.float16}
    tensors = {f"{n}.{name}": np.full((8, 4), n, kind) for n in range(2000) for name, kind in kinds.items()}
    stored = write(tmp_path, tensors)
    parts = read_in_order([whole(stored[name]) for name in tensors], FolderSource.pace, LoaderOptions())
    for expected, chunks in zip(tensors.values(), parts, strict=True):
        assert [chunk.tobytes() for chunk in chunks] == [expected.tobytes()]
    assert len(stored["0.scales"].path.reads) <= 3


def test_the_buffer_keeps_to_its_limit_and_only_the_rows_asked_for_are_read(tmp_path):
    (tensor,) = write(tmp_path, {"large": np.arange(6 << 20, dtype=np.int32).reshape(-1, 1024)}).values()
    tensor.path.reads.clear()
    tracemalloc.start()
    parts = read_in_order(
        [TensorRows(tensor, range(1000, 6000))], FolderSource.pace, LoaderOptions(memory_limit=4 << 20)
    )
    firsts = [int(chunk[0, 0]) for chunks in parts for chunk in chunks]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert firsts == [row * 1024 for row in range(1000, 6000, 256)]
    assert peak < 5 << 20 and sum(tensor.path.reads) == 5000 * 4096


def test_scalars_empty_parts_and_parts_left_unread_keep_the_order(tmp_path):
    stored = write(tmp_path, {"a": np.array(7, np.int64), "b": np.ones((600, 1024), np.int32), "c": np.arange(5)})
    asked = [
        whole(stored["a"]),
        TensorRows(stored["c"], range(0)),
        whole(stored["b"]),
        TensorRows(stored["c"], range(3, 5)),
    ]
    parts = read_in_order(asked, FolderSource.pace, LoaderOptions())
    assert next(next(parts)).tolist() == [7] and not list(next(parts))
    assert len(next(next(parts))) < 600
    assert next(next(parts)).tolist() == [3, 4]


@pytest.mark.parametrize("change", [lambda path: os.truncate(path, 200), lambda path: os.utime(path, (1, 1))])
def test_a_file_that_changes_after_its_header_was_read_is_noticed(tmp_path, change):
    (tensor,) = write(tmp_path, {"a": np.arange(100)}).values()
    change(tensor.path)
    with pytest.raises(Diagnosis) as caught:
        next(next(read_in_order([whole(tensor)], FolderSource.pace, LoaderOptions())))
    assert "changed while it was being read" in str(caught.value)
