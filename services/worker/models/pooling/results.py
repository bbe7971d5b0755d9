"""From a pooled row to what a client gets. It is done on the host in float64, one input at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ....protocol.pooling_pb2 import PoolingWork
from ...engine.engine import OVERFLOW
from .config import NORMALIZE, SIGMOID, SOFTMAX, PoolingConfig

_LEAST_NORM = 1e-12


@dataclass(frozen=True, slots=True)
class PooledInput:
    config: PoolingConfig
    work: PoolingWork

    @property
    def second_segment(self) -> int:
        return self.work.second_segment

    def finish(self, words: NDArray[np.int32]) -> bytes:
        config, options, work = self.config, self.config.options, self.work
        values = words.view(np.float32)[: work.dimensions or options.dimensions].astype(np.float64)
        if not np.isfinite(values).all():
            raise OVERFLOW.with_traceback(None)
        if config.labels:
            values = np.diff(values) if len(values) > len(config.labels) else values
            values = (values - (options.logit_mean or 0)) / (options.logit_sigma or 1)
        if work.use_activation if work.HasField("use_activation") else config.uses_activation:
            values = _activated(values, config.activation)
        return values.astype("<f4").tobytes()


def _activated(values: NDArray[np.float64], activation: str) -> NDArray[np.float64]:
    if activation == NORMALIZE:
        return values / max(float(np.square(values).sum()) ** 0.5, _LEAST_NORM)
    if activation == SOFTMAX:
        return np.exp(values - float(np.logaddexp.reduce(values)))
    return np.exp(-np.logaddexp(0, -values)) if activation == SIGMOID else values
