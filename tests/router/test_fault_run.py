from benchmarks import fleet_faults


def test_no_answer_is_lost_or_changed_by_a_kill_a_freeze_and_a_drain_of_each_service(tiny):
    outcome = fleet_faults.run(tiny, faults=6, seed=1)
    assert (outcome.lost, outcome.different) == ([], 0)
    assert len(outcome.faults) == 6 and outcome.moved and outcome.same
