"""A group of real rank processes, with no server in front: rank 0 calls a function of the test's on its model."""

import contextlib
import ctypes
import gc
import importlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.heartbeat import IDLE, Heart
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.parallel import ParallelSettings
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.protocol import group_pb2
from tokenyard.worker.parallel.layout import Layout
from tokenyard.worker.parallel.membership.coordinator import Coordinator
from tokenyard.worker.parallel.membership.failure_attribution import FailureAttribution
from tokenyard.worker.parallel.membership.member import Member, PeerLost
from tokenyard.worker.parallel.membership.roster import Roster, Timeouts

ROOT = Path(__file__).parents[2]
PR_SET_PDEATHSIG = 1


def run_group(job, folder, parallel, *, python=sys.executable, env=lambda rank: {}, prepare=None, **settings):
    """Return `job(model)`, or raise the group's diagnosis. Each rank first calls `prepare(rank)`.

    Both are functions at the top of a module. With `folder` None nothing is loaded, and every rank calls `job(group)`.
    """
    parallel = {"nnodes": 1, "master_addr": "127.0.0.1"} | parallel
    layout = Layout.of(ParallelSettings(**parallel))
    attribution = FailureAttribution(Roster(layout, {}, Timeouts(60, 120)))
    coordinator = Coordinator(attribution, 2 * layout.ranks, "127.0.0.1", 0)
    parallel["master_port"] = coordinator.port
    for machine in range(layout.machines):
        Member(f"127.0.0.1:{coordinator.port}", group_pb2.Join(machine=machine), Heart()).heart.activity = IDLE
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        stack.callback(coordinator.close)
        names = [each and (each.__module__, each.__name__) for each in (job, prepare)]
        Path(scratch, "task").write_bytes(pickle.dumps((*names, folder, parallel, settings)))
        environments = [env(rank) for rank in range(layout.ranks)]
        command = [python, "-m", "tests.support.ranks", scratch, json.dumps(environments, default=str)]
        parent = stack.enter_context(subprocess.Popen(command, cwd=ROOT, env=os.environ | environments[0]))
        stack.callback(parent.kill)
        while not (result := Path(scratch, "result")).exists():
            if attribution.state.ended:
                raise Diagnosis.from_proto(attribution.state.diagnosis)
            assert parent.poll() is None, "a rank ended: see what it printed"
            time.sleep(0.02)
        return pickle.loads(result.read_bytes())


def _end_with_parent():
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


def _fork_ranks(scratch, environments):
    """Import once what takes each rank seconds. End when any rank does."""
    _end_with_parent()  # The test may be killed for taking too long.
    gc.disable()
    task = pickle.loads(Path(scratch, "task").read_bytes())
    for module in ("torch", "tokenyard.worker.startup.build_engine", *(name[0] for name in task[:2] if name)):
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    for rank, environment in enumerate(environments):
        if os.fork() == 0:
            _end_with_parent()
            os.environ.update(environment)
            return _run_rank(scratch, rank, *task)
    os.wait()


def _run_rank(scratch, rank, job, prepare, folder, parallel, settings):
    from tokenyard.worker.parallel.rank_group import RankGroup
    from tokenyard.worker.startup.build_engine import load_model

    def call(name, argument):
        return getattr(importlib.import_module(name[0]), name[1])(argument)

    def refuse_fallbacks(report):
        assert "Warning" not in report.notice, report.notice

    if prepare:
        call(prepare, rank)
    group = RankGroup(ParallelSettings(**parallel), rank)
    try:
        model = folder and load_model(str(folder), WorkerSettings(**settings), Reporter(refuse_fallbacks), group)
        if model and rank:
            group.follow(model.runner)
        result = call(job, model or group)
        if rank == 0:
            Path(scratch, "partial").write_bytes(pickle.dumps(result))
            Path(scratch, "partial").rename(Path(scratch, "result"))
    except PeerLost as error:
        group.report_exchange_failure(error)
    except Diagnosis as error:
        group.member.send(group_pb2.MemberMessage(failure=error.message))
    time.sleep(600)


if __name__ == "__main__":
    _fork_ranks(sys.argv[1], json.loads(sys.argv[2]))
