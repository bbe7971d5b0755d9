"""The search for NCCL's switches, and the watch that drives it."""

import itertools

import pytest

from tokenyard.common.errors import Diagnosis
from tokenyard.protocol.group_pb2 import PROBE_PASSED, Word
from tokenyard.worker.parallel.layout import Layout
from tokenyard.worker.parallel.membership.failure_attribution import Patience, Watch, Who
from tokenyard.worker.parallel.membership.nccl_repair import SWITCHES, Repair, notebook_for, variables_set_by_user

NAMES = [each.variable for each in SWITCHES]
FAULT = Diagnosis("it broke", where="", because="", fix="")
MACHINE, RANK = Who("machine", 0), Who("rank", 0)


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
    return lambda layout=Layout(4): Repair(layout, tmp_path / "notes" / "nccl.json")  # noqa: B008


def test_whatever_is_needed_is_found_and_nothing_more(tmp_path):
    for count in range(len(NAMES) + 1):
        for index, needed in enumerate(itertools.combinations(NAMES, count)):
            notebook = tmp_path / f"{count}-{index}"
            tried, stays = search(Repair(Layout(4), notebook), set(needed).issubset)
            assert stays and tried[-1] == set(needed) and (needed or len(tried) == 1)
            assert search(Repair(Layout(4), notebook), set(needed).issubset) == ([set(needed)], True)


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
    assert search(Repair(Layout(4), tmp_path / "file" / "note"), bool)[1]


def test_nccls_own_file_counts_as_the_users_word_and_a_change_forgets_the_note(tmp_path, monkeypatch):
    before = notebook_for()
    (tmp_path / "conf").write_text("# NCCL_SHM_DISABLE=1\nNCCL_P2P_LEVEL=NVL\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "conf"))
    assert notebook_for() != before
    (repair := Repair(Layout(4), tmp_path / "note")).leave_alone(variables_set_by_user())
    assert search(repair, lambda _: False)[0][-1] == set(NAMES) - {"NCCL_P2P_DISABLE"}


def test_a_late_machines_own_variable_undoes_a_noted_switch(new_repair):
    layout = Layout(2, 1, 2)
    search(new_repair(layout), lambda each: "NCCL_P2P_DISABLE" in each)
    watch = Watch(layout, {}, Patience(10, 600), new_repair(layout))
    assert not watch.join(MACHINE, {}) and dict(watch.ruling.switches) == {"NCCL_P2P_DISABLE": "1"}
    assert not watch.join(Who("machine", 1), {}, ["NCCL_P2P_DISABLE"])
    assert (watch.ruling.attempt, dict(watch.ruling.switches)) == (1, {})


def test_only_the_probe_is_tried_again_and_earlier_ranks_are_not_heard(new_repair):
    watch = Watch(Layout(2), {}, Patience(10, 600), new_repair())
    assert not watch.join(MACHINE, {}) and not watch.join(RANK, {})
    watch.hear(RANK, Word(probing="NCCL", attempt=0))
    watch.hear(MACHINE, Word(crash=FAULT.message, attempt=0))
    watch.hear(MACHINE, Word(failure=FAULT.message, attempt=0))
    watch.lose(RANK, 0)
    assert watch.join(RANK, {}, attempt=0) and not watch.join(RANK, {}, attempt=1)
    for word in (Word(probing="NCCL", attempt=1), Word(passed=True, attempt=1)):
        watch.hear(RANK, word)
    for _ in range(20):
        watch.tick()
    assert (watch.ruling.attempt, watch.ruling.probe, watch.ruling.ended) == (1, PROBE_PASSED, False)
    watch.hear(MACHINE, Word(crash=FAULT.message, attempt=1))
    assert watch.ruling.diagnosis.error == "it broke"
