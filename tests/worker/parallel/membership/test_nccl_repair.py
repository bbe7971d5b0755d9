"""The search for NCCL's switches, and the attempts that it makes the group run."""

import itertools

import pytest

from tokenyard.common.errors import Diagnosis
from tokenyard.protocol.group_pb2 import PROBE_PASSED, MemberMessage
from tokenyard.worker.parallel.layout import Layout
from tokenyard.worker.parallel.membership.failure_attribution import FailureAttribution
from tokenyard.worker.parallel.membership.nccl_repair import SWITCHES, NcclRepair, cache_file_for, variables_set_by_user
from tokenyard.worker.parallel.membership.roster import MemberId, Roster, Timeouts

NAMES = [each.variable for each in SWITCHES]
FAULT = Diagnosis("it broke", where="", because="", fix="")
MACHINE, RANK = MemberId("machine", 0), MemberId("rank", 0)


def search(repair, works, fault=FAULT, warnings=()):
    """Return each set of variables that was tried, and whether the last stays."""
    tried = []
    while len(tried) < 20:
        tried.append(set(repair.switches))
        if works(tried[-1]):
            if repair.succeed():
                return tried, True
        elif not repair.fail(fault, warnings):
            return tried, False
    raise AssertionError(tried)


@pytest.fixture
def new_repair(tmp_path):
    return lambda layout=Layout(4): NcclRepair(layout, tmp_path / "notes" / "nccl.json")  # noqa: B008


def test_whatever_is_needed_is_found_and_nothing_more(tmp_path):
    for count in range(len(NAMES) + 1):
        for index, needed in enumerate(itertools.combinations(NAMES, count)):
            cache_file = tmp_path / f"{count}-{index}"
            tried, stays = search(NcclRepair(Layout(4), cache_file), set(needed).issubset)
            assert stays and tried[-1] == set(needed) and (needed or len(tried) == 1)
            assert search(NcclRepair(Layout(4), cache_file), set(needed).issubset) == ([set(needed)], True)


def test_of_two_cures_the_smaller_is_taken(new_repair):
    assert search(new_repair(), {"NCCL_NVLS_ENABLE", "NCCL_P2P_DISABLE"}.intersection)[0][-1] == {"NCCL_NVLS_ENABLE"}


def test_the_symptom_says_what_to_try_first(new_repair):
    stall = Diagnosis("all 2 ranks have stalled", where="", because="", fix="")
    assert search(new_repair(Layout(2)), lambda _: False, stall)[0][1] == {"NCCL_P2P_DISABLE"}
    warnings = ["rank 0: NCCL WARN Error while creating shared memory segment"]
    assert search(new_repair(), lambda _: False, warnings=warnings)[0][1] == {"NCCL_SHM_DISABLE"}


def test_rdma_stays_on_between_machines(new_repair):
    tried, stays = search(new_repair(Layout(4, 1, 2)), lambda each: "NCCL_IB_DISABLE" in each)
    assert not stays and len(tried) == len(NAMES) + 1


def test_a_note_that_no_longer_helps_or_is_damaged_is_dropped(new_repair, tmp_path):
    search(new_repair(), lambda each: "NCCL_P2P_DISABLE" in each)
    assert search(repair := new_repair(), lambda each: not each) == ([{"NCCL_P2P_DISABLE"}, set()], True)
    assert not repair.notices and not new_repair().switches
    for text in (b"\xff", b"7", b'["LD_PRELOAD=x"]'):
        (tmp_path / "notes" / "nccl.json").write_bytes(text)
        assert not new_repair().switches


def test_a_repair_holds_where_nothing_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert search(NcclRepair(Layout(4), tmp_path / "file" / "note"), bool)[1]


def test_nccls_own_file_counts_as_the_users_word_and_a_change_forgets_the_note(tmp_path, monkeypatch):
    before = cache_file_for()
    (tmp_path / "conf").write_text("# NCCL_SHM_DISABLE=1\nNCCL_P2P_LEVEL=NVL\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "conf"))
    assert cache_file_for() != before
    (repair := NcclRepair(Layout(4), tmp_path / "note")).leave_alone(variables_set_by_user())
    assert search(repair, lambda _: False)[0][-1] == set(NAMES) - {"NCCL_P2P_DISABLE"}


def test_a_late_machines_own_variable_undoes_a_noted_switch(new_repair):
    layout = Layout(2, 1, 2)
    search(new_repair(layout), lambda each: "NCCL_P2P_DISABLE" in each)
    group = FailureAttribution(Roster(layout, {}, Timeouts(10, 600)), new_repair(layout))
    assert not group.join(MACHINE, {}) and dict(group.state.switches) == {"NCCL_P2P_DISABLE": "1"}
    assert not group.join(MemberId("machine", 1), {}, ["NCCL_P2P_DISABLE"])
    assert (group.state.attempt, dict(group.state.switches)) == (1, {})


def test_only_the_probe_is_tried_again_and_earlier_ranks_are_not_heard(new_repair):
    group = FailureAttribution(Roster(Layout(2), {}, Timeouts(10, 600)), new_repair())
    assert not group.join(MACHINE, {}) and not group.join(RANK, {})
    group.hear(RANK, MemberMessage(probing="NCCL", attempt=0))
    group.hear(MACHINE, MemberMessage(crash=FAULT.message, attempt=0))
    group.hear(MACHINE, MemberMessage(failure=FAULT.message, attempt=0))
    group.disconnected(RANK, 0)
    assert group.join(RANK, {}, attempt=0) and not group.join(RANK, {}, attempt=1)
    for message in (MemberMessage(probing="NCCL", attempt=1), MemberMessage(passed=True, attempt=1)):
        group.hear(RANK, message)
    for _ in range(20):
        group.tick()
    assert (group.state.attempt, group.state.probe, group.state.ended) == (1, PROBE_PASSED, False)
    group.hear(MACHINE, MemberMessage(crash=FAULT.message, attempt=1))
    assert group.state.diagnosis.error == "it broke"
