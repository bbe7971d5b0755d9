"""Injects a fault into one process of a real `tokenyard`, in a given phase."""

import ctypes
import importlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
FORK_SERVER = "tokenyard.worker.launch.fork_server"
# For each process and phase, a function that is called in that phase. The fault is injected there.
POINTS = {
    ("rank 1", "starting"): "worker.parallel.rank_group:RankGroup.__init__",
    ("rank 1", "probing the links"): "worker.parallel.communicator:Communicator.probe",
    ("rank 1", "loading the weights"): "common.lifecycle.reporter:Reporter.progress",
    ("rank 1", "serving"): "worker.backends.cpu.recording:Recording.feed",
    ("worker", "loading the weights"): "common.lifecycle.reporter:Reporter.progress",
    ("worker", "serving"): "worker.backends.cpu.recording:Recording.feed",
    ("tokenizer", "starting"): "common.lifecycle.reporter:Reporter.listening",
    ("router", "starting"): "common.lifecycle.reporter:Reporter.listening",
    ("fork server", "starting"): "supervision.service_process:enable_stack_dumps",
}


def segfault():
    os.write(2, b"some noise\n" * 300)
    ctypes.string_at(0)


def be_killed():
    os.kill(os.getpid(), signal.SIGKILL)


def run_out_of_memory():
    """As the kernel does it, in a made-up control group."""
    Path(os.environ["RIG_CGROUPS"], "memory.events").write_text("oom 1\noom_kill 1\n")
    be_killed()


def hang():
    time.sleep(999)


def deadlock():
    """Block in a C call that holds the GIL, so that no thread runs."""
    while True:
        ctypes.PyDLL(None).pause()


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)
    hang()


def throw():
    raise KeyError("layers.7.qkv")


def exit_with_words():
    os.write(2, b"libfoo: cannot go on\n")
    os._exit(70)


def warn():
    os.write(2, b"libfoo: your disk is slow\n")


def environment(who="", phase="", harm=None, **more):
    paths = [HERE / "site", HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    fault = {"RIG_FAULT": f"{who}|{phase}|{harm.__name__}"} if harm else {}
    return {"PYTHONPATH": os.pathsep.join(map(str, paths)), **fault, **{name: str(v) for name, v in more.items()}}


def ranks_of(process):
    family = psutil.Process(process.popen.pid).children(recursive=True)
    return {int(each.name()[5:]): each for each in family if each.name().startswith("rank ")}


def send_signal(process, number):
    """A worker that runs alone is a parent and a child, and the signals that freeze and wake cannot be passed on."""
    if number in (signal.SIGSTOP, signal.SIGCONT):
        for child in psutil.Process(process.popen.pid).children():
            child.send_signal(number)
    process.popen.send_signal(number)


def install():
    if "tokenyard" not in sys.orig_argv and FORK_SERVER not in sys.orig_argv:
        return
    from tokenyard.common.lifecycle import hang_detector
    from tokenyard.supervision.children import postmortem
    from tokenyard.worker.parallel.membership import roster

    hang_detector._START_FACTOR = roster._PROBE_FACTOR = 2
    if folder := os.environ.get("RIG_CGROUPS"):
        postmortem.CGROUPS = Path(folder)
    if "RIG_NO_FORK" in os.environ:
        importlib.import_module("tokenyard.worker.launch.fork_client").CAN_FORK = False
    if "NCCL_DOUBLE_FAULTS" in os.environ:
        _emulate_gpus()
    if "RIG_EMULATED_GPU" in os.environ and "worker" in sys.orig_argv:
        importlib.import_module("tests.emulator.gpu").EmulatedGpu().install(setattr)
    if fault := os.environ.get("RIG_FAULT"):
        _plant(*fault.split("|"))


def _emulate_gpus():
    from tokenyard.worker.backends.cuda import driver

    driver.look_for_gpu = lambda: driver.Found(True, cuda=13, oldest_card=(9, 0))
    if FORK_SERVER in sys.orig_argv:
        from tests.emulator import nccl

        nccl.installed()
        importlib.import_module("cupy.cuda.nccl")


def _plant(who, phase, harm):
    from tokenyard.common.lifecycle.heartbeat import heart

    if (FORK_SERVER if who in ("rank 1", "fork server") else who) not in sys.orig_argv:
        return
    module, _, path = POINTS[who, phase].partition(":")
    owner, _, name = path.rpartition(".")
    target = importlib.import_module(f"tokenyard.{module}")
    target = getattr(target, owner) if owner else target
    original = getattr(target, name)

    def rigged(*arguments, **options):
        if who == "fork server":
            original()
        if heart.phase == phase and (who != "rank 1" or psutil.Process().name() == who):
            globals()[harm]()
        return original(*arguments, **options)

    setattr(target, name, rigged)
