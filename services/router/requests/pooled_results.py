"""A pooling model's results, as both APIs read them."""

import asyncio
import operator
import struct
from collections.abc import Sequence
from typing import NamedTuple

from ...protocol import inference_pb2 as api

_PAIRS_PER_TURN = 16


class PooledResults(NamedTuple):
    id: str
    name: str  # Of the model, or of its adapter.
    model: api.GetModelInfoResponse
    rows: list[bytes]  # Little-endian float32, for each input.
    usage: api.Usage

    def classified(self, row: bytes) -> tuple[str, Sequence[float]]:
        """The likeliest label, and every label's number."""
        numbers = floats_of(row)
        return self.model.labels[numbers.index(max(numbers))], numbers

    async def scores(self, queries: int) -> list[float]:
        """Each document's. An embedding model's rows have length 1, and those of so many queries come first."""
        if self.model.labels:
            return [floats_of(row)[0] for row in self.rows]
        cosines = []
        for index, row in enumerate(self.rows[queries:]):
            cosine = sum(map(operator.mul, floats_of(self.rows[index % queries]), floats_of(row)))
            cosines.append(floats_of(struct.pack("<f", cosine))[0])  # As gRPC carries it.
            if index % _PAIRS_PER_TURN == 0:
                await asyncio.sleep(0)
        return cosines


def floats_of(row: bytes) -> tuple[float, ...]:
    return struct.unpack(f"<{len(row) // 4}f", row)
