"""A damaged checkpoint is diagnosed before any weight is read."""

import json
import shutil

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.engines import generate, load
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.sources import LocalFile
from tokenyard.worker.checkpoint.headers import read_header

WEIGHTS, INDEX, NORM = "model.safetensors", "model.safetensors.index.json", "model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def rewrite(name, change):
    return lambda folder: (folder / name).write_bytes(change((folder / name).read_bytes()))


def set_tensor(name, value):
    def change(raw):
        tensors = safetensors.torch.load(raw) | {name: value}
        return safetensors.torch.save({key: each for key, each in tensors.items() if each is not None})

    return rewrite(WEIGHTS, change)


def index(filename):
    def shard(folder):
        (folder / WEIGHTS).unlink()
        (folder / INDEX).write_text(json.dumps({"weight_map": {NORM: filename}}))

    return shard


FAULTS = {
    "is cut short": rewrite(WEIGHTS, lambda raw: raw[:-1]),
    "and the file has 20": rewrite(WEIGHTS, lambda raw: raw[:20]),
    "and the file has 0": rewrite(WEIGHTS, lambda raw: b""),
    "git lfs pull": rewrite(WEIGHTS, lambda raw: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n"),
    "claims a header": rewrite(WEIGHTS, lambda raw: b"<!DOCTYPE html>"),
    "header cannot be read": rewrite(WEIGHTS, lambda raw: raw[:8] + b"[" + raw[9:]),
    "do not fit its shape": rewrite(WEIGHTS, lambda raw: raw.replace(b"[60]", b"[61]", 1)),
    "found no weights": lambda folder: (folder / WEIGHTS).unlink(),
    "part-2.safetensors is missing": index("part-2.safetensors"),
    "outside the model's folder": index("../model.safetensors"),
    f"lacks the tensor '{NORM}'": set_tensor(NORM, None),
    "also holds the tensor 'model.norm.bias'": set_tensor("model.norm.bias", torch.ones(60)),
    "implies [60], and model.safetensors holds [61]": set_tensor(NORM, torch.ones(61)),
    "it is 'I8'": set_tensor(NORM, torch.ones(60, dtype=torch.int8)),
    "also holds the tensor 'model.layers.1": lambda folder: edit_json(folder / "config.json", num_hidden_layers=1),
    "there is no config.json": lambda folder: (folder / "config.json").unlink(),
    "at line 1, column 2": rewrite("config.json", lambda raw: b"{oops"),
    "does not hold a JSON object": rewrite("generation_config.json", lambda raw: b"[]"),
}


@pytest.mark.parametrize("said", FAULTS)
def test_the_diagnosis_names_the_cause(folder, said):
    FAULTS[said](folder)
    reports = []
    with pytest.raises(Diagnosis) as caught:
        load(folder, Reporter(reports.append))
    assert said in str(caught.value) and not reports


def test_tensors_that_a_named_rule_skips_change_nothing(tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", tie_word_embeddings=True)
    expected = generate(load(folder), [1, 2])
    set_tensor("model.layers.0.self_attn.rotary_emb.inv_freq", torch.zeros(5))(folder)
    assert generate(load(folder), [1, 2]) == expected


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(tiny, folder, encoding):
    rewrite("config.json", lambda raw: raw.decode().replace("\n", " \r\n").encode(encoding))(folder)
    assert load(folder).info.model.fingerprint == load(tiny).info.model.fingerprint


@given(st.integers(0, 400), st.binary(min_size=1, max_size=3))
def test_any_damage_to_a_header_is_diagnosed_or_stays_inside_the_file(tiny, tmp_path_factory, at, damage):
    raw, path = (tiny / WEIGHTS).read_bytes(), tmp_path_factory.getbasetemp() / "damaged.safetensors"
    path.write_bytes(raw[:at] + damage + raw[at + len(damage) :])
    try:
        tensors = read_header(LocalFile(path))
    except Diagnosis as diagnosis:
        assert path.name in diagnosis.message.error
    else:
        assert all(each.offset + 2 * torch.Size(each.shape).numel() <= len(raw) for each in tensors.values())


def test_a_single_file_wins_over_shards_left_from_an_earlier_save(tiny, tmp_path):
    folder = write_checkpoint(tmp_path / "stale", "Llama", shard_size="60KB", seed=1)
    shutil.copy(tiny / "model.safetensors", folder)
    assert load(folder).info.model.fingerprint == load(tiny).info.model.fingerprint
