"""`serve` and `check` each name a fault that can be known beforehand, in one screen, and read no weight."""

import json
import re
import socket

import pytest

from tests.faults import screen
from tests.faults.foreseeable import FAULTS, HIDING, copy_without_weights, cut, without
from tests.support.checkpoints import write_checkpoint
from tests.support.s3 import SECRET, aws_environment
from tests.support.servers import free_port
from tokenyard.cli.main import main

PORTS = ["--port=0", "--grpc-port=0"]


@pytest.fixture(scope="module")
def sharded(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("sharded"), "Llama", shard_size="40KB")


@pytest.fixture
def folder(sharded, tmp_path):
    return copy_without_weights(sharded, tmp_path / "model")


def arguments(fault, folder):
    fault.damage(folder)
    return [str(folder), *PORTS, *fault.flags.split(), *["--skip-tokenizer-init"] * (not fault.in_tokenizer)]


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS.values(), ids=FAULTS)
def test_serve_says_why_not(processes, folder, fault):
    process = screen.start(processes, "serve", *arguments(fault, folder), env=fault.env, cwd=folder)
    screen.check_failure(process, fault.cause)
    assert "loading weights" not in process.output


@pytest.mark.parametrize("name", [name for name, fault in FAULTS.items() if fault.env is not HIDING])
def test_check_says_the_same(folder, name, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    for variable, value in (FAULTS[name].env | {"CUDA_VISIBLE_DEVICES": ""}).items():
        monkeypatch.setenv(variable, value)
    with pytest.raises(SystemExit, match="1"):
        main(["check", *arguments(FAULTS[name], folder)])
    screen.check_screen(capsys.readouterr().out, FAULTS[name].cause)


def test_a_taken_port_is_named(processes, folder):
    with socket.create_server(("127.0.0.1", 0)) as other:
        process = screen.start(processes, "serve", folder, f"--port={other.getsockname()[1]}")
        screen.check_failure(process, "another program is listening there")


@pytest.mark.parametrize(("hidden", "cause"), [("boto3", "the package boto3 is missing"), ("", r"127\.0\.0\.1:\d+")])
def test_s3_without_its_package_or_its_server_is_named(processes, folder, hidden, cause):
    without(hidden)(folder)
    env = aws_environment(f"http://127.0.0.1:{free_port()}", AWS_MAX_ATTEMPTS="1") | HIDING
    process = screen.start(processes, "serve", "s3://llama/model", *PORTS, "--skip-tokenizer-init", env=env, cwd=folder)
    assert SECRET not in screen.check_failure(process, cause)


@pytest.mark.slow
def test_many_problems_fit_one_screen_and_check_explains_them_all(processes, folder):
    for name in ("a missing shard", "a broken template"):
        FAULTS[name].damage(folder)
    cut(folder, 0)
    flags = [folder, *PORTS, "-tp", "7", "--max-model-len=9k", "--max-num-seqs=1m", "--quantization=awq"]
    errors = ["awq", "cut short", "is missing", "out of range", "too large", "-tp 7", "template is broken"]
    screen.check_failure(screen.start(processes, "serve", *flags), *errors, "There are 7 problems")
    process = processes.start("check", *flags, "--json")
    assert process.wait() == 1
    report = json.loads(process.output)
    assert not report["ok"] and all(each["because"] and each["fix"] for each in report["problems"])
    assert all(error in each["error"] for error, each in zip(errors, report["problems"], strict=True))


def test_a_lone_worker_runs_the_same_checks(processes, folder):
    cut(folder)
    process = screen.start(processes, "worker", folder, "-tp", "7", "--preemption-mode=swap")
    screen.check_failure(process, "cut short", "cannot use -tp 7")
    assert re.search(r"(?m)^\S+ INFO --preemption-mode changes nothing here", process.output)
