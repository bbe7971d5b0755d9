"""Times both ways to sum over tensor ranks, with real NCCL: on every GPU there is, or as two ranks on one."""

import functools
from typing import Any

import torch

from tests.support.gpu_ranks import connect, run_on_gpus

from .gpu_shapes import REAL, TINY

_SUMS_IN_A_GRAPH = 8


def time_sums(rehearse: bool) -> dict[str, Any]:
    gpus = 1 if rehearse else torch.cuda.device_count()
    seconds = run_on_gpus(_on_each_rank, None, {"tensor_parallel_size": max(2, gpus)}, real=not rehearse)
    return {"ranks": max(2, gpus), "gpus": gpus, "seconds": seconds}


def _on_each_rank(group: Any) -> dict[int, list[float]]:
    backend, communicator = connect(group)
    scale = REAL if backend.gpu.place.type == "cuda" else TINY

    def sum_often(x: torch.Tensor, in_rank_order: bool) -> None:
        communicator.in_rank_order = in_rank_order
        for _ in range(_SUMS_IN_A_GRAPH):
            communicator.sum(x)

    seconds = {}
    for rows in scale.rows:
        x = torch.zeros((rows, scale.models["8B"]["hidden_size"]), dtype=torch.bfloat16, device=backend.gpu.place)
        times = backend.gpu.seconds([functools.partial(sum_often, x, way) for way in (False, True)])
        seconds[rows] = [each / _SUMS_IN_A_GRAPH for each in times]
    return seconds
