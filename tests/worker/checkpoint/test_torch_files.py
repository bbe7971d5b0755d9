"""Files that `torch.save` wrote: what is refused, and what reading one needs."""

import os
import sys
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.engines import load
from tests.support.saving import PICKLE, pickled_copy, save_pickle, tensors_of, without_weights
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.loader import LoaderOptions
from tokenyard.common.sources import FolderSource, LocalFile
from tokenyard.worker.checkpoint.reading import TensorRows, read_in_order
from tokenyard.worker.checkpoint.torch_files import read_torch_header

EITHER_FORMAT = pytest.mark.parametrize("is_zip", [True, False], ids=["zip", "legacy"])


def refusal(folder):
    with pytest.raises(Diagnosis) as caught:
        load(folder)
    return str(caught.value)


def read_rows(stored, rows):
    chunks = next(read_in_order([TensorRows(stored, rows)], FolderSource.pace, LoaderOptions()))
    return [row for chunk in chunks for row in chunk.tolist()]


class MakesAFolder:
    def __init__(self, path):
        self._path = str(path)

    def __reduce__(self):
        return os.mkdir, (self._path,)


@EITHER_FORMAT
def test_no_code_in_a_pickle_runs(tiny, tmp_path, is_zip):
    tensors = tensors_of(tiny) | {"extra": MakesAFolder(tmp_path / "ran")}
    save_pickle(tensors, without_weights(tiny, tmp_path), _use_new_zipfile_serialization=is_zip)
    said = refusal(tmp_path)
    assert "holds more than weights" in said and "mkdir" in said and not (tmp_path / "ran").exists()


@EITHER_FORMAT
def test_a_file_that_is_cut_short_is_named(tiny, tmp_path, is_zip):
    save_pickle(tensors_of(tiny), without_weights(tiny, tmp_path), _use_new_zipfile_serialization=is_zip)
    os.truncate(tmp_path / PICKLE, (tmp_path / PICKLE).stat().st_size - 1000)
    assert f"{PICKLE} is cut short" in refusal(tmp_path)


def compressed(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("archive/data.pkl", b".")


@pytest.mark.parametrize(
    ("write", "said"),
    [
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lambda path: path.write_text("<!DOCTYPE html>"), "is not a valid PyTorch checkpoint"),
        (lambda path: path.write_text(""), "is not a valid PyTorch checkpoint"),
        (compressed, "compressed"),
        (lambda path: torch.save({"state_dict": {"a": torch.ones(1)}, "epoch": 3}, path), "under 'state_dict'"),
        (lambda path: torch.save(torch.ones(1), path), "is not a model's state dict"),
        (lambda path: torch.save(torch.nn.Linear(1, 1), path), "holds more than weights"),
        (lambda path: torch.save({"model.norm.weight": torch.empty(60, device="meta")}, path), "has no values"),
    ],
)
def test_a_file_that_is_no_state_dict_is_named(tiny, tmp_path, write, said):
    write(without_weights(tiny, tmp_path) / PICKLE)
    assert said in refusal(tmp_path)


@given(st.permutations(range(3)), st.lists(st.integers(1, 3), min_size=3, max_size=3), st.integers(0, 1), st.booleans())
def test_any_view_gives_the_rows_that_torch_gives(tmp_path_factory, order, steps, first, is_zip):
    whole = torch.arange(7 * 8 * 9, dtype=torch.int32).view(7, 8, 9)
    view = whole[1 :: steps[0], 2 :: steps[1], :: steps[2]].permute(order)
    tensors = {"empty": torch.ones(0), "whole": whole, "view": view, "repeated": whole[0, :1].expand(4, 9)}
    torch.save(tensors, path := tmp_path_factory.getbasetemp() / "views.pt", _use_new_zipfile_serialization=is_zip)
    stored = read_torch_header(LocalFile(path))
    for name, tensor in tensors.items():
        assert read_rows(stored[name], range(first, len(tensor))) == tensor[first:].tolist()


@EITHER_FORMAT
@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
@given(at=st.integers(0, 1500), damage=st.binary(min_size=1, max_size=3))
def test_any_damage_is_diagnosed_or_stays_inside_the_file(tmp_path_factory, is_zip, at, damage):
    path = tmp_path_factory.getbasetemp() / "damaged.pt"
    torch.save({"a": torch.ones(3, 4).T, "b": torch.ones(5)}, path, _use_new_zipfile_serialization=is_zip)
    raw = path.read_bytes()
    path.write_bytes(raw[: at % len(raw)] + damage + raw[at % len(raw) + len(damage) :])
    try:
        tensors = read_torch_header(LocalFile(path))
    except Diagnosis as diagnosis:
        assert path.name in diagnosis.message.error
    else:
        assert all(0 <= each.offset <= path.stat().st_size for each in tensors.values() if all(each.shape))


def test_a_worker_without_torch_reads_safetensors_and_says_what_a_pickle_needs(tiny, tmp_path, processes):
    code = "import sys; sys.modules['torch'] = None; from tokenyard.cli.main import main; main()"
    checks = [
        processes.start("check", folder, "--skip-tokenizer-init", "--port=0", program=[sys.executable, "-c", code])
        for folder in (tiny, pickled_copy(tiny, tmp_path))
    ]
    assert [each.wait() for each in checks] == [0, 1], checks[0].output
    assert "reading pytorch_model-00001" in checks[1].output and "pip install torch" in checks[1].output
