"""One rank of several, which only a machine's `tokenyard worker` starts."""

import ctypes
import signal
import sys
import threading
import time

from ..common import shutdown
from ..common.parallel_settings import ParallelSettings, RankSettings
from ..common.reporter import Reporter
from ..common.settings import ServiceSettings, WorkerSettings
from ..common.sources import open_pinned
from ..protocol import group_pb2
from ..worker.assembly import LoadedModel, load_model
from ..worker.parallel.member import folder_key
from ..worker.parallel.rank_group import RankGroup
from ..worker.parallel.vitals import PeerLost
from ..worker.service import serve_model
from .child import SECONDS_TO_STOP

_PR_SET_PDEATHSIG = 1


def run_rank(
    model: str,
    where: ServiceSettings,
    settings: WorkerSettings,
    parallel: ParallelSettings,
    own: RankSettings,
    reporter: Reporter,
) -> None:
    if sys.platform == "linux":  # A rank that is frozen, or stuck in a driver, would not see its stdin close.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    group = RankGroup(parallel, own.rank)

    def load() -> LoadedModel:
        pin = group.member.get(folder_key(parallel.node_rank or 0))
        return load_model(model, settings, reporter, group, open_pinned(model, pin))

    def stop_the_group() -> None:
        """systemd sends SIGTERM to every process. Rank 0 needs this one until it has handed over."""
        group.member.say(group_pb2.Word(stop=True))
        time.sleep(SECONDS_TO_STOP)

    try:
        if own.rank == 0:
            return serve_model(load, where, reporter, model)
        shutdown.before_exit(stop_the_group)
        loaded = load()
        reporter.ready(loaded.summary)
        group.follow(loaded.runner)
    except PeerLost as error:
        group.report_echo(error)
        threading.Event().wait()  # To end now would look like a first cause.
