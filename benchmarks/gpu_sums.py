"""Times the three ways to sum over tensor-parallel ranks, on every GPU there is."""

import functools
from typing import Any

import torch

from tests.support.gpu_ranks import connect, run_on_gpus

from .gpu_shapes import REAL, TINY

WAYS = ("NCCL's order", "rank order", "peer memory")
_SUMS_IN_A_GRAPH = 8


def time_sums(rehearse: bool) -> dict[str, Any]:
    layout = {"tensor_parallel_size": 2 if rehearse else torch.cuda.device_count(), "collectives": "peer"}
    return {"ranks": layout["tensor_parallel_size"], "seconds": run_on_gpus(_on_each_rank, None, layout, not rehearse)}


def _on_each_rank(group: Any) -> dict[int, dict[str, float]]:
    backend, communicator = connect(group)
    scale, peers = REAL if backend.gpu.place.type == "cuda" else TINY, communicator.peers

    def sum_often(x: torch.Tensor, way: str) -> None:
        communicator.in_rank_order, communicator.peers = way != WAYS[0], peers if way == WAYS[2] else None
        for _ in range(_SUMS_IN_A_GRAPH):
            communicator.all_reduce(x)

    seconds = {}
    for rows in scale.rows:
        x = torch.zeros((rows, scale.models["8B"]["hidden_size"]), dtype=torch.bfloat16, device=backend.gpu.place)
        ways = WAYS if peers and peers.takes(x) else WAYS[:2]
        times = backend.gpu.seconds([functools.partial(sum_often, x, way) for way in ways])
        seconds[rows] = {way: each / _SUMS_IN_A_GRAPH for way, each in zip(ways, times, strict=True)}
    return seconds
