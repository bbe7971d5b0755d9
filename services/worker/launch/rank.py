"""The process of one rank of several. It loads its share of the model. Rank 0 then serves, and the others follow it."""

import gc
import os
import pickle
import threading
import time
from typing import NoReturn

from ...common.lifecycle import shutdown
from ...common.lifecycle.channel import Parent
from ...common.lifecycle.reporter import Reporter
from ...common.sources import open_pinned
from ...protocol import group_pb2, report_pb2
from ...supervision.children.child import SECONDS_TO_STOP
from ...supervision.children.launching import spawned_channel
from ...supervision.service_process import run_as_child
from ..parallel.membership.member import PeerLost, folder_key
from ..parallel.membership.nccl_repair import variables_set_by_user
from ..parallel.rank_group import RankGroup
from ..serving.service import serve_model
from ..startup import handover
from ..startup.build_engine import LoadedModel, build_engine
from ..startup.draft_checks import describe_draft, with_draft
from ..transfer.parcels import BlockTransport
from ..transfer.service import open_followers_port
from .rank_arguments import RankArguments


def main(channel: int) -> NoReturn:
    gc.set_threshold(50_000)  # As in cli/main.py: loading makes many objects and little garbage.
    parent = Parent(channel)
    run_as_child("worker", lambda reporter: _run_rank(pickle.loads(parent.wait_for_payload()), reporter), parent)


def _run_rank(own: RankArguments, reporter: Reporter) -> None:
    if "NCCL_DEBUG" not in variables_set_by_user():  # NCCL gives the real cause of an error only in its warnings.
        os.environ["NCCL_DEBUG"] = "WARN"
    group = RankGroup(own.parallel, own.rank, own.attempt)
    reporter.send(report_pb2.Report(joined_group=True))

    def load() -> LoadedModel:
        pin = group.member.get(folder_key(own.parallel.node_rank or 0))
        described = handover.unpack(own.description, open_pinned(own.model, pin))
        draft = None if own.rank else describe_draft(own.settings, reporter)
        return build_engine(with_draft(described, draft), reporter, group)

    def stop_the_group() -> None:
        """systemd sends SIGTERM to every process, but rank 0 needs this one until it has drained its requests."""
        group.member.send(group_pb2.MemberMessage(stop=True))
        time.sleep(own.where.shutdown_timeout + SECONDS_TO_STOP)

    try:
        if own.rank == 0:
            return serve_model(load, own.where, reporter, own.model)
        shutdown.before_exit(stop_the_group)
        transfers, group.transfer_port = open_followers_port(own.where, reporter)
        loaded = load()
        if group.transfer_port:
            transfers.transport = BlockTransport(loaded.copier, own.rank, own.where)
        reporter.ready(loaded.summary)
        group.follow(loaded.copier)
    except PeerLost as error:
        reporter.transcribe(f"cannot exchange data with the others: {error}")
        group.report_exchange_failure(error)
        threading.Event().wait()  # If this rank exited now, it would be blamed for the failure. Its parent kills it.


if __name__ == "__main__":  # Where ranks cannot be forked.
    main(spawned_channel())
