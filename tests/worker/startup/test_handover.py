"""A rank loads from its parent's plan, and reads no header again."""

import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import SILENT, generate, load
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_pinned, open_source
from tokenyard.worker.checkpoint import shards
from tokenyard.worker.models.builtin import BuiltinModel
from tokenyard.worker.parallel.group import Group
from tokenyard.worker.startup import handover
from tokenyard.worker.startup.build_engine import build_engine
from tokenyard.worker.startup.description import describe


@pytest.mark.parametrize("family", ["Llama", "Mixtral"])
def test_the_plan_is_made_once_and_gives_the_same_model(tmp_path, monkeypatch, family):
    expected = load(write_checkpoint(tmp_path, family, shard_size="50KB"))
    described = describe(source := open_source(str(tmp_path), SILENT), WorkerSettings(device="cpu"))
    assert described.load_plan
    packed = handover.pack(described)
    monkeypatch.delattr(shards, "read_header")
    monkeypatch.delattr(BuiltinModel, "plan")
    model = build_engine(handover.unpack(packed, open_pinned(source.name, source.pin())), SILENT, Group())
    assert model.info == expected.info and generate(model, [1, 2, 3]) == generate(expected, [1, 2, 3])
