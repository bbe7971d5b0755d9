"""Nothing goes that the last release documents. scripts/make_release_snapshot.py makes snapshot/ from a release."""

import subprocess
from pathlib import Path

import pytest

from tests.release import client, commands, requests, responses
from tests.release.snapshots import FOLDER, breaks, read
from tests.support.programs import need

PROTOS = Path(__file__).parents[2] / "protos"


def test_the_public_protos_have_no_breaking_change():
    # The snapshot has only the public files, so to buf the internal ones are additions, whatever is in them.
    command = [need("buf"), "breaking", PROTOS, "--against", FOLDER / "protos"]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr


def test_every_command_keeps_its_flags():
    assert not breaks(read("flags"), commands.flags())


@pytest.mark.parametrize("command", ["serve", "check", "worker"])
def test_the_flags_of_vllms_that_were_taken_still_are(command):
    taken = [typed for typed, takers in read("vllm-flags").items() if command in takers]
    assert taken
    for line in commands.command_lines(taken):
        assert not (refusal := commands.refusal(command, line)), refusal


def test_check_keeps_the_keys_of_its_json(tiny):
    assert not breaks(read("check-json"), commands.check_report(tiny))


def test_the_client_keeps_its_names_and_signatures():
    assert not breaks(read("client"), client.signatures())


def test_every_route_keeps_its_request_fields(scripted_server):
    assert not breaks(read("requests"), requests.fields(scripted_server))


def test_the_fields_that_ask_for_nothing_are_still_taken(scripted_server):
    tried = [(subject, value) for subject, values in read("idle-fields").items() for value in values]
    assert not {each: said for each in tried if (said := requests.refusal(scripted_server, *each))}


def test_every_response_keeps_its_keys(scripted_server):
    assert not breaks(read("responses"), responses.keys(scripted_server))


def test_every_metric_keeps_its_name_type_and_labels(scripted_server):
    assert not breaks(read("metrics"), responses.metrics(scripted_server))


@pytest.mark.parametrize(
    ("released", "today", "is_broken"),
    [
        ("a b", "a b c", False),
        ("a b", "a", True),
        ("a needs:a", "a", False),
        ("a", "a b needs:b", True),
        ('"low" integer', "string number", False),
        ("string", '"low"', True),
        ('"low" -x', "string", True),
    ],
)
def test_only_a_loss_or_a_new_demand_is_a_break(released, today, is_broken):
    assert bool(breaks({"it": set(released.split())}, {"it": set(today.split()), "new": {"needs:a"}})) == is_broken
    assert breaks({"it": set(released.split())}, {}) == ["it is gone"]
