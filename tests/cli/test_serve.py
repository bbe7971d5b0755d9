"""How `tokenyard serve` starts, fails and ends."""

import contextlib
import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sysconfig

import pytest

from tests.support.programs import need
from tests.support.servers import has_ended, only_diagnosis, wait_for


@pytest.mark.slow
def test_the_request_that_it_prints_works_when_pasted(smol_server):
    need("curl")
    command = re.search(r"(?s)  (curl .*?)\n  [^\n]*tokenyard chat", smol_server.process.output)[1]
    reply = json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"]
    assert "loading weights: 100%" in smol_server.process.output and "--host 0.0.0.0" in smol_server.process.output


@pytest.mark.slow
@pytest.mark.parametrize("activated", [True, False])
def test_the_command_that_it_prints_works_when_pasted(processes, tiny, tmp_path, activated):
    env = {"PATH": sysconfig.get_path("scripts") if activated else str(tmp_path)}
    command = processes.serve(tiny, env=env).process.expect(r"  (.*tokenyard chat .*)\n")[1]
    assert command.startswith("tokenyard") == activated
    subprocess.run(f"{command} -q Hi --max-tokens 1", shell=True, env=os.environ | env, check=True)


def test_a_name_that_is_not_utf8_is_diagnosed(processes, tmp_path):
    folder = tmp_path / os.fsdecode(b"caf\xe9")
    folder.mkdir()
    assert "'caf\\xe9' is not UTF-8" in processes.diagnosis("serve", folder.name, "--port=0", cwd=tmp_path)
    assert "there is no folder" in processes.diagnosis("serve", "./absent", "--port=0", cwd=folder)


def test_no_service_maps_torch(smol_server):
    children = smol_server.process.children()
    assert children.keys() == {"router", "tokenizer", "worker"}
    assert not [name for name, child in children.items() if any("libtorch" in m.path for m in child.memory_maps())]


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_leaves_no_process_behind(processes, tiny, number):
    process = processes.serve(tiny).process
    children, output = process.children().values(), process.output
    process.popen.send_signal(number)
    assert process.wait() == (-number if number == signal.SIGKILL else 0)
    assert number == signal.SIGKILL or all(map(has_ended, children))
    wait_for(lambda: all(map(has_ended, children)), "the services to end")
    assert process.output == output


@pytest.mark.slow
def test_ctrl_c_while_starting_leaves_no_process_behind(processes, smol):
    process = processes.start("serve", smol, "--port=0", "--grpc-port=0")
    process.expect("loading weights")
    children = process.children().values()
    process.popen.send_signal(signal.SIGINT)
    assert process.wait() == 0 and all(map(has_ended, children)) and "Traceback" not in process.output


@pytest.mark.parametrize("command", ["serve", "worker", "tokenizer"])
@pytest.mark.parametrize(("model", "said"), [("./absent", "there is no folder"), ("nobody/nothing", "hub's cache")])
def test_a_bad_model_path_gets_one_diagnosis(processes, command, model, said):
    assert said in processes.diagnosis(command, model, "--port=0")


def test_a_folder_that_is_not_a_model_gets_the_workers_diagnosis(processes, tmp_path):
    assert "there is no config.json" in processes.diagnosis("serve", tmp_path, "--port=0")


@pytest.mark.slow
def test_a_missing_tokenizer_is_diagnosed_and_the_fix_works(processes, tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*"))
    assert "--tokenizer" in processes.diagnosis("serve", folder, "--port=0")
    assert (
        processes.serve(f"--model={folder}", f"--tokenizer={tiny}").complete(prompt="a")["usage"]["prompt_tokens"] == 2
    )


@pytest.mark.parametrize(("command", "flag"), [("serve", "--port"), ("serve", "--grpc-port"), ("worker", "--port")])
def test_a_taken_port_is_diagnosed_before_loading(processes, tiny, command, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        process = processes.start(command, tiny, "--port=0", flag, taken.getsockname()[1])
        assert f"choose another {flag}" in only_diagnosis(process) and "loading" not in process.output


def test_the_usual_grpc_port_gives_way_when_it_is_taken(processes, tiny):
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # Then it is taken already.
            stack.enter_context(socket.create_server(("127.0.0.1", 50051)))
        assert processes.start("serve", tiny, "--port=0").expect(r"gRPC  \S+:(\d+)\n")[1] != "50051"


@pytest.mark.slow
def test_a_service_that_dies_or_hangs_is_named_and_started_again_and_no_answer_is_lost(processes, long_model):
    front = processes.serve(long_model, "--hang-timeout=5", "--cpu-threads=1")
    request = {"prompt": "Oak", "seed": 1, "ignore_eos": True, "max_tokens": 200}
    process, plain = front.process, front.stream(**request).whole()
    faults = [("worker", "kill"), ("worker", "suspend"), ("tokenizer", "kill"), ("router", "kill")]
    for name, fault in faults:
        restarts = process.output.count(f"The {name} is ready again")
        getattr(process.children()[name], fault)()
        assert name == "router" or front.stream(**request).whole() == plain
        process.expect(rf"(?s)(The {name} is ready again.*?){{{restarts + 1}}}")
    assert front.stream(**request).whole() == plain
    process.expect(r"(?s)the worker ended unexpectedly.*signal 9.*again in 0.5 s.*the worker hangs.*again in 1 s")


@pytest.mark.slow
def test_sigterm_waits_for_answers_and_ctrl_c_then_does_not(processes, long_model):
    front = processes.serve(long_model, "--cpu-threads=1", "--shutdown-timeout=600")
    children, stream = front.process.children().values(), front.stream(prompt="a", max_tokens=10**6, ignore_eos=True)
    front.process.popen.terminate()
    front.await_health(503)
    assert not stream.read(front.metric("vllm:generation_tokens_total") + 100).error and not stream.finish_reason
    front.process.popen.send_signal(signal.SIGINT)
    assert front.process.wait() == 0 and all(map(has_ended, children))
