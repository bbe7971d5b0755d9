"""NCCL's known faults, in the double, under a real `tokenyard worker`: each is repaired, or else named."""

import re

import psutil
import pytest

from tests.faults import rig, screen
from tests.support.gpu_ranks import python_with_cupy
from tests.support.servers import free_port

SMALL = ["--device=cuda", "--max-model-len=32", "--max-num-seqs=1", "--max-num-batched-tokens=32"]
LATER = r"(?:.*\n)+"  # The ranks' warnings about this odd model's kernels may come between the probe's lines.

# The fault, the layout, how the probe fails, and the switches that the ranks are left with.
REPAIRS = [
    ("hang", "-tp=2", "all 2 ranks have stalled", "NCCL_P2P_DISABLE=1"),
    ("wrong values", "-tp=2", "delivered wrong values", "NCCL_P2P_DISABLE=1"),
    ("three ranks", "-tp=3", "rank 1 cannot exchange.*NCCL_ERROR_UNHANDLED_CUDA_ERROR", "NCCL_NVLS_ENABLE=0"),
    ("plug-in,locked memory", "-pp=2", "unhandled system error", "NCCL_NET_PLUGIN=none NCCL_IB_DISABLE=1"),
]


@pytest.fixture
def start(emulator, processes, tiny, tmp_path):
    def start(faults, *flags, **more):
        env = rig.environment(NCCL_DOUBLE_FAULTS=faults, NCCL_DOUBLE_ABORTS=tmp_path / "aborted", **more)
        env |= {"LD_PRELOAD": "", "XDG_CACHE_HOME": str(tmp_path), "TMPDIR": str(tmp_path)}
        program = (python_with_cupy(), "-m", "tokenyard")
        return screen.start(processes, "worker", tiny, *SMALL, *flags, env=env, program=program)

    return start


def stop(*workers):
    for worker in workers:
        assert not re.search("(?s)loading.*NCCL failed", worker.output) and "error: " not in worker.output
        worker.popen.kill()
    for worker in workers:
        screen.check_nothing_is_left(worker)


@pytest.mark.parametrize(("faults", "layout", "symptom", "switches"), REPAIRS, ids=[each[0] for each in REPAIRS])
def test_the_smallest_change_that_passes_is_made_and_told(start, faults, layout, symptom, switches):
    worker = start(faults, layout, *["--rank-timeout-seconds=4"] * (faults == "hang"))
    worker.expect("Warning: NCCL passes its probe .*\n")
    repair = f".* WARNING Warning: .* only with {switches}, .* To fix that for good"
    assert re.search(f"NCCL failed its probe: .*{symptom}{LATER}{repair}", worker.output), worker.output
    port = int(re.search(r"listens on \S+:(\d+)", worker.output)[1])
    listening = [
        each.laddr.port for each in rig.ranks_of(worker)[0].net_connections() if each.status == psutil.CONN_LISTEN
    ]
    assert port in listening and worker.output.count("listens on") == 1
    stop(worker)


def test_a_segfault_on_one_machine_is_repaired_on_both_and_the_next_start_remembers(start):
    group = ["-tp=2", "--nnodes=2", "--master-addr=127.0.0.1"]
    for said in (rf"rank 1 \(machine 1\) ended.*signal 11{LATER}.* only with", "(?s)^(?!.*failed).*the ranks run with"):
        port = f"--master-port={free_port()}"
        workers = [start("segfault", *group, port, f"--node-rank={machine}") for machine in range(2)]
        for worker in workers:
            worker.expect(f"{said} NCCL_CUMEM_HOST_ENABLE=0, ")
        stop(*workers)


def test_what_no_switch_cures_gets_nccls_own_words_and_the_users_variables_stay(start):
    worker = start("incurable", "-tp=2", NCCL_P2P_DISABLE=0)
    said = screen.check_failure(
        worker,
        "^error: NCCL does not work between these ranks\n.*\n  because: rank 1 .*unhandled system error",
        "rank 1: NCCL WARN Could not find a route between two GPUs",
        r"has NCCL 2.28.9, from /.*\.so",
        "left as you set them: NCCL_P2P_DISABLE",
        "fix: start with --collectives gloo",
    )
    with open(re.search("  log: (.*)", said)[1]) as log:
        tried = re.findall("starting the ranks with (.*)", log.read())
    assert len(set(tried)) == 6 and "P2P" not in str(tried) and "loading" not in worker.output
