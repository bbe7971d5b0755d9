import pytest

from benchmarks import fleet_faults
from tests.support.checkpoints import write_checkpoint

pytestmark = pytest.mark.slow


def test_no_answer_is_lost_or_changed_by_any_kind_of_fault(tiny, tmp_path):
    models = [tiny, write_checkpoint(tmp_path, "Llama", seed=1)]
    outcome = fleet_faults.run(models, faults=len(fleet_faults.FAULTS), seed=1)
    assert (outcome.lost, outcome.different) == ([], 0)
    assert outcome.faults.keys() == fleet_faults.FAULTS.keys() and outcome.counts["moved"] and outcome.same
    assert outcome.counts["bytes from peers"] and outcome.counts["left prefill"]
