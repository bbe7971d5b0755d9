"""However a group of real processes ends, one diagnosis names the cause, and no process is left."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from tests.faults import rig, screen
from tests.faults.rig import ranks_of
from tests.support.checkpoints import edit_json
from tests.support.programs import absent, need
from tests.support.servers import free_port, has_ended, only_diagnosis

pytestmark = pytest.mark.slow

REQUEST = {"prompt": [1, 2, 3], "max_tokens": 5, "ignore_eos": True}


def start_group(processes, tiny, *flags, **options):
    worker = processes.start("worker", tiny, "--rank-timeout-seconds=4", *flags, **options)
    address = worker.expect(r"(?s)listens on (\S+) .*is ready")[1]
    return worker, ranks_of(worker), address


def connect(processes, address):
    front = processes.router(None, address)
    front.await_health(200)
    return front


def test_serve_names_a_rank_that_crashes_and_starts_the_group_again(processes, tiny):
    server = processes.serve(tiny, "-pp", "2", "--skip-tokenizer-init")
    expected = server.complete(**REQUEST)["choices"]
    ranks = ranks_of(server.process)
    assert ranks[1].parent().num_threads() == 1, "a fork is safe only from a process with no other thread"
    ranks[1].send_signal(signal.SIGSEGV)
    server.process.expect(r"error: rank 1 ended unexpectedly\n  where: serving\n  because: it got signal 11 \(Segm")
    assert all(map(has_ended, ranks.values())) and server.complete(**REQUEST)["choices"] == expected


def test_ranks_that_cannot_be_forked_are_spawned_and_get_their_settings_privately(processes, tiny, tiny_server):
    server = processes.serve(tiny, "-pp", "2", "--skip-tokenizer-init", env=rig.environment(RIG_NO_FORK=1))
    ranks = server.process.children()["worker"].children()
    assert [each.cmdline()[3:-1] for each in ranks] == [["tokenyard.worker.launch.rank"]] * 2
    ours, plain = (each.complete(**REQUEST)["choices"][0] for each in (server, tiny_server))
    assert ours["token_ids"] == plain["token_ids"]
    server.process.popen.terminate()
    assert server.process.wait() == 0 and all(map(has_ended, ranks))


def test_no_process_outlives_a_worker_that_is_killed_even_if_all_are_frozen(processes, tiny):
    worker = screen.start(processes, "worker", tiny, "-pp", "2")
    worker.expect("is ready")
    for each in psutil.Process(worker.popen.pid).children(recursive=True):
        each.suspend()
    worker.popen.kill()
    screen.check_nothing_is_left(worker)


def test_machines_start_in_any_order_turn_a_stray_away_and_stop_together(processes, tiny, tiny_server):
    group = ["-pp", "2", f"--master-port={free_port()}"]
    pod = {"LWS_GROUP_SIZE": "2", "LWS_LEADER_ADDRESS": "localhost"}
    second = processes.start("serve", tiny, *group, "--headless", env=pod | {"LWS_WORKER_INDEX": "1"})
    second.expect("Waiting for machine 0, at localhost")
    first, _, address = start_group(processes, tiny, *group, env=pod | {"LWS_WORKER_INDEX": "0"})
    stray = processes.diagnosis("worker", tiny, *group, "--node-rank=1", env=pod)
    assert "the group already has a machine 1" in stray
    ours, plain = (each.complete(**REQUEST)["choices"][0] for each in (connect(processes, address), tiny_server))
    assert ours["token_ids"] == plain["token_ids"]
    second.popen.terminate()
    assert (first.wait(), second.wait()) == (0, 0) and "error" not in first.output + second.output


@pytest.mark.parametrize(
    ("fault", "said"),
    [
        ("flag", "--max-num-seqs is '9' on machine 1, and '256' on machine 0"),
        ("cache", "--num-gpu-blocks-override is '9' on machine 1, and 'None' on machine 0"),
        ("config", "the digest of config.json is"),
        ("cut", "model.safetensors is cut short\n  where: checking the checkpoint, on machine 1"),
    ],
)
def test_a_fault_on_one_machine_is_printed_on_both(processes, tiny, tmp_path, fault, said):
    group = ["-tp", "2", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    copy = shutil.copytree(tiny, tmp_path / "copy")
    if fault == "config":
        edit_json(copy / "config.json", rms_norm_eps=1e-3)
    if fault == "cut":
        os.truncate(copy / "model.safetensors", 50_000)
    first = processes.start("worker", tiny, *group)
    first.expect("listens on|Waiting for")
    flags = {"flag": ["--max-num-seqs=9"], "cache": ["--num-gpu-blocks-override=9"]}.get(fault, [])
    second = processes.start("worker", copy, *group, "--node-rank=1", *flags)
    assert said in only_diagnosis(first) and said in only_diagnosis(second) and "loading" not in first.output


def test_a_machine_that_waits_hears_that_machine_0_has_failed_its_checks(processes, tiny, tmp_path):
    group = ["-tp", "2", "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    second = processes.start("worker", tiny, *group, "--node-rank=1")
    second.expect("Waiting for")
    said = processes.diagnosis("worker", tmp_path, *group)
    assert "no config.json" in said and "on machine 0" in said and only_diagnosis(second) == said


def test_a_machine_that_never_comes_is_named(processes, tiny):
    group = ["-tp", "2", "--nnodes=2", "--master-addr=127.0.0.1", "--distributed-timeout-seconds=1"]
    assert "machine 1 did not join" in processes.diagnosis("worker", tiny, *group, f"--master-port={free_port()}")
    lonely = processes.diagnosis("worker", tiny, *group, f"--master-port={free_port()}", "--node-rank=1")
    assert "cannot reach machine 0 at 127.0.0.1" in lonely


def test_what_all_ranks_refuse_is_said_once_before_any_weight_is_read(processes, tiny):
    worker = processes.start("worker", tiny, "-tp", "2", "--max-model-len=999", "--num-gpu-blocks-override=3")
    assert "cannot hold one sequence of 999 tokens" in only_diagnosis(worker) and "loading" not in worker.output


@pytest.fixture
def machines():
    """Two network namespaces with one link and no IPv6, and a function that runs `ip` in the first."""
    ip, names = need("ip"), [f"tokenyard-{os.getpid()}-{index}" for index in range(2)]
    if subprocess.run([ip, "netns", "add", names[0]], capture_output=True).returncode:
        absent("the right to make network namespaces")

    def run(*words):
        subprocess.run([ip, *words], check=True)

    try:
        run("netns", "add", names[1])
        run("-n", names[0], "link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", names[1])
        for index, name in enumerate(names):
            off = "f=/proc/sys/net/ipv6/conf/all/disable_ipv6; [ ! -e $f ] || echo 1 > $f"
            run("netns", "exec", name, "sh", "-c", off)
            run("-n", name, "address", "add", f"10.99.0.{index + 1}/24", "dev", "wire")
            for link in ("lo", "wire"):
                run("-n", name, "link", "set", link, "up")
        yield (
            [[ip, "netns", "exec", name, sys.executable, "-m", "tokenyard"] for name in names],
            lambda *words: run("-n", names[0], *words),
        )
    finally:
        for name in names:
            subprocess.run([ip, "netns", "delete", name], capture_output=True)


def test_two_machines_serve_one_model_and_both_say_so_when_their_link_is_cut(machines, processes, tiny, tiny_server):
    programs, ip = machines
    group = [tiny, "-tp", "2", "--nnodes=2", "--master-addr=10.99.0.1", "--rank-timeout-seconds=4"]
    first = processes.start("worker", *group, "--port=7000", "--served-model-name=tiny", program=programs[0])
    second = processes.start("worker", *group, "--node-rank=1", program=programs[1])
    processes.start("tokenizer", tiny, "--port=7001", program=programs[0])
    peers = ["--worker-address=127.0.0.1:7000", "--tokenizer-address=127.0.0.1:7001"]
    processes.start("router", *peers, program=programs[0]).expect("Tokenyard is ready")
    client = processes.start("complete", "-q", "Oak", "--max-tokens=12", "--temperature=0", program=programs[0])
    assert client.wait() == 0
    assert client.output.rstrip("\n").endswith(tiny_server.complete(prompt="Oak", max_tokens=12)["choices"][0]["text"])
    assert "2 tensor-parallel ranks on 2 machines" in first.output

    ranks = [*ranks_of(first).values(), *ranks_of(second).values()]
    ip("link", "set", "wire", "down")
    assert "error: lost machine 1 (rank 1)" in only_diagnosis(first) and "the link is down" in first.output
    assert "error: lost machine 0 (rank 0)" in only_diagnosis(second) and all(map(has_ended, ranks))
