"""What test_nccl.py has its ranks do."""

import itertools

import torch

from tests.emulator import nccl
from tests.support.engines import generate
from tests.support.gpu_ranks import connect
from tests.support.scenarios import alone_and_together
from tokenyard.worker.backends.cuda.runner import CudaRunner


def sum_rows(group):
    """For each way to sum: whether a row's sum is the same bits in batches of every size, and is close to the truth."""
    (backend, communicator), size, verdicts = connect(group), group.layout.tp_size, {}
    every = torch.randn(size, 700, 164, generator=torch.Generator().manual_seed(0)).to(
        backend.gpu.place, torch.bfloat16
    )
    for communicator.in_rank_order in (True, False):
        sums = [every[group.rank, :rows].clone() for rows in (1, 2, 3, 699, 700)]
        for each in sums:
            communicator.sum(each)
        same = all(torch.equal(a, b[: len(a)]) for a, b in itertools.pairwise(sums))
        verdicts[communicator.in_rank_order] = [same, bool((sums[-1] - every.float().sum(0)).abs().max() < 0.04 * size)]
    gathered = group.gather(list(verdicts.values()))
    assert all(each == gathered[0] for each in gathered)
    return verdicts


def sum_over_peers(group):
    """Whether sums of every size, also from a graph, have the bits of NCCL's in rank order. Some are too large."""
    backend, communicator = connect(group)
    generator, peers = torch.Generator().manual_seed(group.rank), communicator.peers
    verdicts = []
    for size in (4, 2052, 70_000, 4, peers.capacity + 8):
        x = (torch.randn(1, size, generator=generator) ** 3).to(backend.gpu.place, torch.bfloat16)
        ours, expected = x.clone(), x.clone()
        communicator.sum(expected)
        (replay,) = backend.gpu.capture([lambda ours=ours, x=x: communicator.all_reduce(ours.copy_(x))])
        replay()
        verdicts.append((peers.takes(x), torch.equal(ours, expected)))
    return group.gather(verdicts)


def answer_and_count_calls(model):
    """Also the kinds of call that went into graphs, where the emulator's NCCL can tell."""
    answers = alone_and_together(model, 4)
    if model.runner._device.place.type == "cuda":
        return *answers, None
    return *answers, {name for name, captured in nccl.installed().calls if captured}


def fail_with_a_remote_error(model):
    generate(model, [1, 2, 3], 2)
    nccl.installed().fails_with = 6
    return generate(model, [1, 2, 3], 2)


def lose_one_link_between_stages(rank):
    """The last rank stops receiving after its first step. It does not sample, so the rank that does sees no error."""
    double, follow = nccl.installed(), CudaRunner.launch

    def launch(runner, step, *more):
        if rank == 3 and step.starts == [3]:
            double.fails_with, double.failing_link = 2, 1
        return follow(runner, step, *more)

    CudaRunner.launch = launch


def generate_two(model):
    return generate(model, [1, 2, 3], 2)


def misuse(group):
    """Rank 1 passes more elements than rank 0."""
    connect(group)[1].sum(torch.zeros(8 * (1 + group.rank), dtype=torch.bfloat16))
