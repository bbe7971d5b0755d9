"""One rank of several, which only a machine's `tokenyard worker` starts."""

import os
import threading
import time

from ...common.lifecycle import shutdown
from ...common.lifecycle.heartbeat import heart
from ...common.lifecycle.reporter import Reporter
from ...common.settings.parallel import ParallelSettings, RankSettings
from ...common.settings.worker import WorkerServiceSettings, WorkerSettings
from ...common.sources import open_pinned
from ...protocol import group_pb2
from ...supervision.children.child import SECONDS_TO_STOP
from ..parallel.membership.member import folder_key
from ..parallel.membership.nccl_repair import variables_set_by_user
from ..parallel.rank_group import RankGroup
from ..parallel.vitals import PeerLost
from ..serving.service import serve_model
from ..startup.build_engine import LoadedModel, load_model
from .local_ranks import ATTEMPT_VARIABLE


def run_rank(
    model: str,
    where: WorkerServiceSettings,
    settings: WorkerSettings,
    parallel: ParallelSettings,
    own: RankSettings,
    reporter: Reporter,
) -> None:
    if "NCCL_DEBUG" not in variables_set_by_user():  # NCCL gives its real reason only in its warnings.
        os.environ["NCCL_DEBUG"] = "WARN"
    group = RankGroup(parallel, own.rank, int(os.environ.get(ATTEMPT_VARIABLE, 0)))

    def load() -> LoadedModel:
        pin = group.member.get(folder_key(parallel.node_rank or 0))
        return load_model(model, settings, reporter, group, open_pinned(model, pin))

    def stop_the_group() -> None:
        """systemd sends SIGTERM to every process. Rank 0 needs this one until it has handed over."""
        group.member.say(group_pb2.Word(stop=True))
        time.sleep(where.shutdown_timeout + SECONDS_TO_STOP)

    with heart.waiting():  # From here on, the group's watch has the deadlines.
        try:
            if own.rank == 0:
                return serve_model(load, where, reporter, model)
            shutdown.before_exit(stop_the_group)
            loaded = load()
            reporter.ready(loaded.summary)
            group.follow(loaded.runner)
        except PeerLost as error:
            reporter.transcribe(f"cannot exchange data with the others: {error}")
            group.report_echo(error)
            threading.Event().wait()  # To end now would look like a first cause.
