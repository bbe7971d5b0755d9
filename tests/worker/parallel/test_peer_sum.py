"""The sum over shared memory between real CPU ranks."""

import re
import threading
import time

import numpy as np
import pytest

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import NATIVE
from tests.support.ranks import run_group
from tests.support.sampler import make_backend
from tests.support.scenarios import alone_and_together
from tokenyard.common.lifecycle.heartbeat import WAITING, Heart
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.worker.backends.cpu.peer_sum import CpuPeerSum
from tokenyard.worker.parallel import peer_probe

pytestmark = pytest.mark.skipif(not NATIVE, reason="needs the CPU kernels")


def open_ranks(count):
    """In this process, each with a back end of its own."""
    hearts = [Heart() for _ in range(count)]
    ranks = [make_backend(cpu_threads=1).new_peer_sum(rank, count, hearts[rank]) for rank in range(count)]
    for each in ranks:
        each.open([other.handle for other in ranks])
    return ranks, hearts


def test_every_rank_gets_the_sum_in_rank_order_however_late_the_others_are():
    (ranks, _), rng = open_ranks(3), np.random.default_rng(0)
    addends = [(rng.normal(size=(3, size)) ** 9).astype(np.float32) for size in rng.integers(1, 3000, 300)]
    delays, results = rng.choice([0, 0, 0, 0.004], (3, len(addends))), [[], [], []]

    def work(rank):
        for values, delay in zip(addends, delays[rank], strict=True):
            time.sleep(delay)
            results[rank].append(ranks[rank].sum_now(values[rank]).tobytes())

    threads = [threading.Thread(target=work, args=(rank,)) for rank in range(3)]
    for act in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            act(thread)
    assert results == [[(a + b + c).tobytes() for a, b, c in addends]] * 3


def test_a_rank_that_waits_says_so_and_an_abort_frees_it():
    ranks, hearts = open_ranks(2)
    waiter = threading.Thread(target=ranks[0].sum_now, args=(np.ones(4, np.float32),))
    waiter.start()
    while hearts[0].read().activity != WAITING:
        assert waiter.is_alive()
        time.sleep(0.01)
    ranks[0].abort()
    waiter.join()


def in_small_rounds(rank):
    CpuPeerSum.capacity = 1000


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 3])
def test_a_model_has_the_bits_that_gloo_gives(tmp_path, ranks):
    folder, layout = write_checkpoint(tmp_path, "Llama"), {"tensor_parallel_size": ranks}
    shared = run_group(alone_and_together, folder, layout, prepare=in_small_rounds, device="cpu")
    plain = run_group(alone_and_together, folder, layout | {"disable_custom_all_reduce": True}, device="cpu")
    assert shared[:2] == plain[:2] and shared[3] == plain[3]
    assert "summing over shared memory" in shared[2] and "shared" not in plain[2]


def connect(group):
    reports = []
    communicator = group.connect(make_backend(), True, Reporter(reports.append))
    communicator.sum(x := np.ones((1, 8), np.float32))
    return [report.notice for report in reports], group.transport, x[0, 0]


def cannot_open(rank):
    def open_none(peers, handles):
        raise PermissionError("Permission denied")

    if rank == 1:
        CpuPeerSum.open = open_none


def adds_wrongly(rank):
    sum_now = CpuPeerSum.sum_now
    CpuPeerSum.sum_now = lambda peers, values: sum_now(peers, values) + (rank == 1 and len(values) > 8)


def never_arrives(rank):
    peer_probe.SECONDS_FOR_THE_PROBE = 0.3
    if rank == 1:
        CpuPeerSum.sum_now = lambda peers, values: values


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "why"),
    [
        (cannot_open, "rank 1, .*Permission denied"),
        (adds_wrongly, "rank 1, .*wrong values"),
        (never_arrives, "not end"),
    ],
)
def test_if_the_probe_fails_on_one_rank_all_use_gloo_and_say_why(fault, why):
    (notice,), transport, total = run_group(connect, None, {"tensor_parallel_size": 2}, prepare=fault)
    assert re.search(f"sum over gloo and not over shared memory, because .*{why}", notice)
    assert "shared" not in transport and total == 2
