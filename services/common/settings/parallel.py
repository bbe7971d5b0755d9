"""The settings that spread a model over processes and machines."""

import dataclasses
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..errors import Diagnosis, quoted
from ..units import parse_count
from .fields import setting
from .parsers import parse_port

DEFAULT_MASTER_PORT = 29501


def parse_index(text: str) -> int:
    if not (text.isascii() and text.strip().isdecimal() and len(text) < 10):
        raise ValueError("it must be a whole number, from 0 up")
    return int(text)


def parse_partition(text: str) -> str:
    try:
        return ",".join(str(parse_count(part)) for part in text.split(","))
    except ValueError:
        raise ValueError("it must give each stage's number of layers, at least 1, as in 4,19,7") from None


@dataclass(frozen=True)
class ParallelSettings:
    tensor_parallel_size: int = setting(
        1,
        "The number of tensor-parallel ranks, over which each layer is split. It may be any number up to the model's "
        "attention heads.",
        parse_count,
        short="-tp",
    )
    pipeline_parallel_size: int = setting(
        1, "The number of pipeline stages, over which the layers are split.", parse_count, short="-pp"
    )
    pp_layer_partition: str | None = setting(
        None,
        "The number of layers in each pipeline stage, such as 4,19,7. Default: VLLM_PP_LAYER_PARTITION, or else a "
        "split that follows each device's free memory.",
        parse_partition,
    )
    enable_expert_parallel: bool = setting(
        False,
        "In a mixture of experts, give each tensor-parallel rank whole experts instead of a slice of every expert.",
        short="-ep",
    )
    data_parallel_size: int = setting(
        1,
        "The number of replicas on this machine, each with its own GPUs or share of the cores. `serve` starts them "
        "all behind one router.",
        parse_count,
        short="-dp",
    )
    data_parallel_rank: int | None = setting(
        None,
        "Run only this replica, counting from 0. `worker` needs it with -dp.",
        parse_index,
        short="-dpn",
    )
    nnodes: int | None = setting(
        None,
        "The number of machines, over which the ranks are divided equally. Default: LWS_GROUP_SIZE, or 1.",
        parse_count,
        short="-n",
    )
    node_rank: int | None = setting(
        None,
        "This machine's index. Only machine 0 takes requests. Default: LWS_WORKER_INDEX, or 0.",
        parse_index,
        short="-r",
    )
    master_addr: str | None = setting(
        None, "The name or address of machine 0, the same on every machine. Default: LWS_LEADER_ADDRESS."
    )
    master_port: int | None = setting(
        None,
        f"The rendezvous port on machine 0. Default: {DEFAULT_MASTER_PORT}, or a free port if there is only one "
        "machine.",
        parse_port,
    )
    headless: bool = setting(
        False, "Run only ranks, with no router or tokenizer. It needs a --node-rank above 0, which also implies it."
    )
    collectives: str = setting(
        "auto",
        "How ranks exchange data. `auto` is nccl on GPUs. On the CPU it is gloo, with the all-reduce over shared "
        "memory. `peer` gives GPUs such an all-reduce too, which has never run on real cards. On GPUs, gloo goes "
        "through host memory, which is slow.",
        choices=("auto", "nccl", "gloo", "peer"),
    )
    disable_custom_all_reduce: bool = setting(
        False, "Leave every all-reduce to NCCL or gloo, and use no shared or peer memory for it. Answers stay the same."
    )
    rank_timeout_seconds: int = setting(
        10,
        "Stop all ranks when a rank or a machine is silent, or a step makes no progress, for this many seconds. The "
        "start-up probe of the collectives gets six times as long.",
        parse_count,
    )
    distributed_timeout_seconds: int = setting(
        600,
        "During start-up, how many seconds to wait for the other machines, or for a rank that makes no progress.",
        parse_count,
    )

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    def resolved(self) -> "ParallelSettings":
        """With the environment's defaults filled in. Refuses what contradicts itself, whatever the model."""
        filled = {
            name: _from_environment(*source) for name, source in _VARIABLES.items() if getattr(self, name) is None
        }
        self = dataclasses.replace(self, **filled)
        self = dataclasses.replace(self, nnodes=self.nnodes or 1, node_rank=self.node_rank or 0)
        self._check(self.nnodes or 1, self.node_rank or 0)
        return self

    def _check(self, nodes: int, node: int) -> None:
        replicas, replica = self.data_parallel_size, self.data_parallel_rank
        if node >= nodes:
            because = f"--nnodes is {nodes}, and machines count from 0"
            raise refusal(f"--node-rank {node} is out of range", because, "correct one of them")
        if replica is not None and replica >= replicas:
            because = f"--data-parallel-size is {replicas}, and replicas count from 0"
            raise refusal(f"--data-parallel-rank {replica} is out of range", because, "correct one of them")
        if self.headless and not node:
            because = "machine 0 takes the requests"
            raise refusal("--headless needs a --node-rank above 0", because, "for a worker alone, run tokenyard worker")
        if nodes > 1 and not self.master_addr:
            because = "the ranks meet on machine 0, and neither --master-addr nor LWS_LEADER_ADDRESS says where it is"
            raise refusal(f"--nnodes {nodes} needs --master-addr", because, "give its address on every machine")
        if nodes > 1 and self.master_port == 0:
            raise refusal("--master-port is 0", "the other machines could not know the port", "give a port, or none")
        if replicas > 1 and nodes > 1:
            fix = "start each replica with tokenyard worker, and give them all to one tokenyard router"
            raise refusal(f"-dp {replicas} cannot be used with --nnodes {nodes}", "-dp divides one machine", fix)
        if replicas > 1 and replica is None and self.master_port:
            because = "each replica needs a port of its own"
            raise refusal(f"-dp {replicas} cannot be used with --master-port", because, "leave --master-port out")


_VARIABLES: dict[str, tuple[str, Callable[[str], Any]]] = {
    "pp_layer_partition": ("VLLM_PP_LAYER_PARTITION", parse_partition),
    "nnodes": ("LWS_GROUP_SIZE", parse_count),
    "node_rank": ("LWS_WORKER_INDEX", parse_index),
    "master_addr": ("LWS_LEADER_ADDRESS", str),
}


def _from_environment(name: str, parse: Callable[[str], Any]) -> Any:
    if not (text := os.environ.get(name)):
        return None
    try:
        return parse(text)
    except ValueError as error:
        raise refusal(f"cannot use {name}={quoted(text)}", str(error), "correct it, or unset it") from None


def refusal(error: str, because: str, fix: str) -> Diagnosis:
    return Diagnosis(error, where="checking the layout", because=because, fix=fix)
