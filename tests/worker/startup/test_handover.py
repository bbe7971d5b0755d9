"""A rank loads from its parent's plan, and reads no header again."""

import pytest

from tests.support import families, vision_families
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import SILENT, generate, load
from tests.support.mtp import write_with_mtp
from tests.support.speculation import MTP
from tests.worker.models.test_families import CASES
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_pinned, open_source
from tokenyard.worker.checkpoint import shards
from tokenyard.worker.models.builtin import BuiltinModel
from tokenyard.worker.parallel.group import Group
from tokenyard.worker.startup import handover
from tokenyard.worker.startup.build_engine import build_engine
from tokenyard.worker.startup.description import describe

SMALL = {"max_model_len": 128, "max_num_seqs": 2}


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


def handed_over(folder, **settings):
    described = describe(source := open_source(str(folder), SILENT), WorkerSettings(device="cpu", **settings))
    assert described.load_plan
    return build_engine(handover.unpack(handover.pack(described), source), SILENT, Group())


@pytest.mark.parametrize("case", families.CASES)
def test_every_family_can_be_handed_over(tmp_path, case):
    family, config = families.CASES[case]
    has_mtp = family.startswith(("Qwen", "Deepseek", "Glm"))
    (write_with_mtp if has_mtp else write_checkpoint)(tmp_path, family, **config)
    model, expected = handed_over(tmp_path, **SMALL, **MTP), load(tmp_path, **SMALL)
    assert generate(model, [1, 2, 3]) == generate(expected, [1, 2, 3])
    assert ("from its MTP layer" in model.summary) == has_mtp


@pytest.mark.parametrize("case", vision_families.CASES)
def test_every_vision_tower_can_be_handed_over(tmp_path, case):
    model = handed_over(vision_families.write_vision_family(tmp_path, case), **SMALL)
    assert model.engine.encoder and model.info == load(tmp_path, **SMALL).info
