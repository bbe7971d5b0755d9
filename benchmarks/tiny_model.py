"""A two-layer Llama with random weights, for benchmarks of the services and not of the kernels."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from tests.support.checkpoints import write_checkpoint


@contextlib.contextmanager
def tiny_model() -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        yield write_checkpoint(Path(folder), "Llama")
