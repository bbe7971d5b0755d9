"""The least time in which this machine could run a Llama model, from its memory's speed and its multiply-adds."""

import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

_ELEMENT_BYTES = 2


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    operations_per_second: float

    def __str__(self) -> str:
        return f"{self.bytes_per_second / 1e9:.1f} GB/s and {self.operations_per_second / 1e9:.0f} GFLOP/s"


def measure_machine(threads: int) -> Machine:
    with tempfile.TemporaryDirectory() as scratch:
        program, source = Path(scratch, "limits"), Path(__file__).with_suffix(".c")
        flags = ["-O3", "-march=native", "-ffp-contract=fast", "-pthread"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        return Machine(*map(float, subprocess.check_output([program, str(threads)]).split()))


class Limits:
    """A step reads every weight and its sequences' KV once, in 16 bits, and does its products in float32.

    It takes as long as the slower of the two. Nothing else is counted.
    """

    def __init__(self, machine: Machine, folder: Path) -> None:
        config = json.loads((folder / "config.json").read_text())
        hidden, layers = config["hidden_size"], config["num_hidden_layers"]
        kv_width = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
        self._machine = machine
        self._body = layers * hidden * (2 * hidden + 2 * kv_width + 3 * config["intermediate_size"])
        self._head = hidden * config["vocab_size"]
        self._kv_per_token, self._products_per_pair = layers * 2 * kv_width, layers * 2 * hidden

    def step_seconds(self, streams: int, cached: int, new: int) -> float:
        elements = self._body + self._head + streams * cached * self._kv_per_token
        pairs = new * (cached + (new + 1) / 2)
        products = streams * (new * self._body + self._head + pairs * self._products_per_pair)
        reading = _ELEMENT_BYTES * elements / self._machine.bytes_per_second
        return max(reading, 2 * products / self._machine.operations_per_second)

    def decoding_seconds(self, streams: int, cached: int, steps: int) -> float:
        return sum(self.step_seconds(streams, cached + step, 1) for step in range(steps))
