"""How fast weights load from disk and from S3, as a share of a plain parallel read of the same bytes.

Run `python -m benchmarks.loading` on a quiet machine. S3 is SeaweedFS on loopback, so `weed` must be on the PATH.
Loading is the worker's own phase: it reads, hashes and lays out every weight. The plain read keeps the same bytes in
new memory, as they are. The two take turns, and the median ratio counts.
"""

import argparse
import functools
import gc
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

from tests.support.checkpoints import write_checkpoint
from tests.support.engines import load
from tests.support.s3 import BUCKET, Store, aws_environment, seaweedfs
from tests.support.servers import SMOL, free_port
from tokenyard.worker.models import builtin

from .downloads import download

_TARGET = 0.7
# Two of Llama-3.1-8B's layers. A large model has few tensors for its bytes.
_WIDE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
_WIDE |= {"head_dim": 128, "num_hidden_layers": 2, "vocab_size": 8192}
_THREADS, _RANGE_BYTES, _PIECE_BYTES = 16, 8 << 20, 1 << 20

ReadRange = Callable[[Path, int, memoryview], None]


def _from_disk(path: Path, offset: int, target: memoryview) -> None:
    with path.open("rb") as file:
        file.seek(offset)
        assert file.readinto(target) == len(target)


def _from_s3(store: Store, path: Path, offset: int, target: memoryview) -> None:
    span = f"bytes={offset}-{offset + len(target) - 1}"
    for piece in store.client.get_object(Bucket=BUCKET, Key=f"model/{path.name}", Range=span)["Body"].iter_chunks(
        _PIECE_BYTES
    ):
        target[: len(piece)] = piece
        target = target[len(piece) :]
    assert not target


def _touch_free_memory(files: list[Path]) -> None:
    """A virtual machine's host takes back free memory, which is then ten times as slow to touch first.

    Without this, the contender that came second would get the quick memory that the first had just freed.
    """
    gc.collect()
    np.ones(4 * sum(path.stat().st_size for path in files), np.uint8)


def _plain_seconds(files: list[Path], read_range: ReadRange) -> float:
    _touch_free_memory(files)
    start = time.perf_counter()
    memory = {path: np.empty(path.stat().st_size, np.uint8).data for path in files}
    with ThreadPoolExecutor(_THREADS) as pool:
        reads = [
            pool.submit(read_range, path, offset, target[offset : offset + _RANGE_BYTES])
            for path, target in memory.items()
            for offset in range(0, len(target), _RANGE_BYTES)
        ]
    for read in reads:
        read.result()
    return time.perf_counter() - start


def _loading_seconds(model: str, files: list[Path], quantization: str | None) -> float:
    seconds, read_weights = [], builtin.read_weights

    def timed(*arguments: Any, **options: Any) -> Any:
        _touch_free_memory(files)
        start = time.perf_counter()
        digests = read_weights(*arguments, **options)
        seconds.append(time.perf_counter() - start)
        return digests

    with mock.patch.object(builtin, "read_weights", timed):
        load(model, max_model_len=128, quantization=quantization)
    return sum(seconds)


def _evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _compare(
    label: str, model: str, files: list[Path], read_range: ReadRange, options: argparse.Namespace, cold: bool = False
) -> None:
    pairs = []
    for _ in range(options.rounds + 1):
        _evict(files if cold else [])
        plain = _plain_seconds(files, read_range)
        _evict(files if cold else [])
        pairs.append((plain, _loading_seconds(model, files, options.quantization)))
    del pairs[0]  # It warmed the caches and the connections.
    megabytes, ratios = sum(path.stat().st_size for path in files) / 1e6, [plain / ours for plain, ours in pairs]
    plain, ours = (megabytes / statistics.median(seconds) for seconds in zip(*pairs, strict=True))
    ratio = statistics.median(ratios)
    print(
        f"{label:<24} plain {plain:6.0f} MB/s   loading {ours:6.0f} MB/s   {ratio:4.0%} "
        f"({min(ratios):.0%} to {max(ratios):.0%}), {'meets' if ratio >= _TARGET else 'misses'} {_TARGET:.0%}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL, help="a hub name, or a folder with one set of safetensors files")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--quantization", help="as in `tokenyard serve`")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        wide = write_checkpoint(Path(scratch), "Llama", shard_size="9GB", **_WIDE)
        _compare("8B's layers, page cache", scratch, sorted(wide.glob("*.safetensors")), _from_disk, options)
    folder = Path(options.model) if Path(options.model).is_dir() else download(options.model)
    files = sorted(folder.glob("*.safetensors"))
    _compare("disk, in the page cache", str(folder), files, _from_disk, options)
    _compare("disk", str(folder), files, _from_disk, options, cold=True)
    if not shutil.which("weed"):
        raise SystemExit("S3 was not measured: install SeaweedFS, and put weed on the PATH")
    os.environ.pop("AWS_PROFILE", None)
    os.environ.update(aws_environment(f"http://127.0.0.1:{free_port()}"))
    with seaweedfs() as store:
        os.environ.update(aws_environment(store.endpoint))
        _compare("S3", store.upload(folder, "model"), files, functools.partial(_from_s3, store), options)


if __name__ == "__main__":
    main()
