"""A fault is injected into each process in each phase, and the last screen must name it."""

import re
import stat
from pathlib import Path

import pytest

from tests.faults import rig, screen

pytestmark = pytest.mark.slow

STARTING, PROBING, LOADING, SERVING = "starting", "probing the links", "loading the weights", "serving"
SEGFAULT, KILLED = r"signal 11 \(Segmentation fault\)", r"signal 9 \(Killed\), and not from the kernel's OOM killer"
RANKS = ["worker", "-tp=2", "--rank-timeout-seconds=4"]
ALONE, SERVE = ["worker", "--hang-timeout=2"], ["serve", "--port=0", "--grpc-port=0", "--hang-timeout=4"]

# The command, the process, the phase and the fault, and then the diagnosis's `error` and `because`.
FAULTS = [
    *[
        (RANKS, "rank 1", phase, harm, "rank 1 ended unexpectedly", because)
        for phase in (STARTING, PROBING, LOADING, SERVING)
        for harm, because in ((rig.segfault, SEGFAULT), (rig.be_killed, KILLED))
    ],
    (RANKS, "rank 1", STARTING, rig.hang, "rank 1 hangs", "no progress for 8 s, and uses no processor"),
    (RANKS, "rank 1", PROBING, rig.hang, "rank 1 has stalled", "holds up the rest"),
    (RANKS, "rank 1", LOADING, rig.deadlock, "lost rank 1", "silent for 8 s"),
    ([*RANKS, "-tp=3"], "rank 1", SERVING, rig.hang, "rank 1 has stalled", "holds up the rest"),
    (RANKS, "rank 1", SERVING, rig.freeze, "lost rank 1", "silent for 4 s"),
    (
        [*SERVE, "-pp=2", "--skip-tokenizer-init"],
        "rank 1",
        LOADING,
        rig.throw,
        "the worker failed",
        "KeyError: 'layers.7",
    ),
    (RANKS, "fork server", STARTING, rig.freeze, "the parent of the ranks hangs", "suspended for 4 s"),
    (ALONE, "worker", LOADING, rig.segfault, "the worker ended unexpectedly", SEGFAULT),
    (ALONE, "worker", LOADING, rig.hang, "the worker hangs", "no progress for 8 s, and uses no processor"),
    (ALONE, "worker", LOADING, rig.run_out_of_memory, "the worker ran out of memory", "OOM killer .* is 3.0 GiB"),
    (ALONE, "worker", SERVING, rig.deadlock, "the worker hangs", "no progress for 4 s"),
    (ALONE, "worker", SERVING, rig.exit_with_words, "the worker ended unexpectedly", "status 70\n.*libfoo: cannot go"),
    (SERVE, "tokenizer", STARTING, rig.segfault, "the tokenizer ended unexpectedly", SEGFAULT),
    (SERVE, "tokenizer", STARTING, rig.hang, "the tokenizer hangs", "no progress for 8 s"),
    ([*SERVE, "--skip-tokenizer-init"], "router", STARTING, rig.segfault, "the router ended unexpectedly", SEGFAULT),
    ([*SERVE, "--skip-tokenizer-init"], "router", STARTING, rig.hang, "the router hangs", "no progress for 8 s"),
]
WITH_A_STACK = (rig.segfault, rig.hang, rig.deadlock, rig.freeze, rig.throw)


@pytest.fixture
def start(processes, tiny, tmp_path):
    (tmp_path / "memory.max").write_text(f"{3 << 30}\n")
    (tmp_path / "memory.events").write_text("oom 0\noom_kill 0\n")

    def start(command, *fault, **more):
        env = rig.environment(*fault, RIG_CGROUPS=tmp_path, TMPDIR=tmp_path, **more)
        return screen.start(processes, command[0], tiny, "--max-model-len=64", *command[1:], env=env)

    return start


@pytest.mark.parametrize(
    ("command", "who", "phase", "harm", "error", "because"),
    FAULTS,
    ids=[f"{who}, {phase}: {harm.__name__}" for _, who, phase, harm, *_ in FAULTS],
)
def test_the_first_cause_is_named(processes, start, command, who, phase, harm, error, because):
    process = start(command, who, phase, harm)
    if phase == SERVING:
        front = processes.router(None, process.expect(r"(?s)listens on (\S+) .*is ready")[1])
        front.await_health(200)
        pending = front.send("/v1/completions", {"prompt": [1, 2, 3]})
    where = phase + ", on rank 1" * (harm is rig.throw and who == "rank 1")
    said = screen.check_failure(process, f"^error: {error}\n  where: {where}\n  because: .*{because}")
    assert process.output.count("error: ") == 1
    assert harm not in WITH_A_STACK or re.search(rf"\n    (in|from) {harm.__name__} \(rig.py:\d+\)\n", said), said
    if harm in (rig.segfault, rig.throw):
        log = Path(re.search("  log: (.*)", said)[1])
        assert stat.S_IMODE(log.stat().st_mode) == 0o600
        assert log.read_text().count("some noise") == 300 if harm is rig.segfault else "Traceback" in log.read_text()
    if phase == SERVING:
        pending.close()


def test_a_librarys_warning_is_shown_and_a_clean_run_leaves_no_file(start, tmp_path):
    worker = start(["worker"], "worker", LOADING, rig.warn)
    worker.expect("worker: libfoo: your disk is slow")
    worker.popen.terminate()
    assert worker.wait() == 0 and not list(tmp_path.glob("tokenyard*"))


def test_a_frozen_router_is_started_again(start):
    server = start([*SERVE, "--skip-tokenizer-init"])
    server.expect("Tokenyard is ready")
    server.children()["router"].suspend()
    server.expect(r"(?s)error: the router hangs\n  where: serving\n.*suspended.*The router is ready again")
    server.children()["worker"].suspend()
    server.popen.kill()
    screen.check_nothing_is_left(server)


def test_serve_tells_of_the_workers_and_the_tokenizers_problems_together(start):
    server = start([*SERVE, "--pp-layer-partition=99"], "tokenizer", STARTING, rig.throw)
    screen.check_failure(server, r"(?s)^error: [^\n]*partition.*\nerror: the tokenizer failed")
