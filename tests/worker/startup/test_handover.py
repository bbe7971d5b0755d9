"""A rank loads from its parent's plan, and reads no header again."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import SILENT, generate, load
from tests.worker.models.test_families import CASES
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_pinned, open_source
from tokenyard.worker.checkpoint import shards
from tokenyard.worker.models.builtin import BuiltinModel
from tokenyard.worker.parallel.group import Group
from tokenyard.worker.startup import handover
from tokenyard.worker.startup.build_engine import build_engine
from tokenyard.worker.startup.description import describe


@pytest.mark.parametrize(
    ("case", "dtype"), [(case, "float32") for case in CASES] + [(next(iter(CASES)), "bfloat16")], ids=str
)
def test_the_plan_is_made_once_and_gives_the_same_model(tmp_path, monkeypatch, case, dtype):
    family, config = CASES[case]
    expected = load(write_checkpoint(tmp_path, family, **{"shard_size": "50KB"} | config), dtype=dtype)
    described = describe(source := open_source(str(tmp_path), SILENT), WorkerSettings(device="cpu", dtype=dtype))
    assert described.load_plan
    packed = handover.pack(described)
    monkeypatch.delattr(shards, "read_header")
    monkeypatch.delattr(BuiltinModel, "plan")
    unpacked = handover.unpack(packed, open_pinned(source.name, source.pin()))
    assert unpacked.load_plan.dtype is described.load_plan.dtype
    model = build_engine(unpacked, SILENT, Group())
    assert model.info == expected.info and generate(model, [1, 2, 3]) == generate(expected, [1, 2, 3])
