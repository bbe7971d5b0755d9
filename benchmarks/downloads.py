"""Published models, for the benchmarks and the tests."""

import fnmatch
from collections.abc import Sequence
from pathlib import Path

import huggingface_hub

_POOLING = "1_Pooling/config.json"


def download(model: str, patterns: Sequence[str] = ("*.json", "*.safetensors", "vocab.txt")) -> Path:
    """File by file, as a worker does: snapshot_download fails on a mirror whose listing is of a newer commit."""
    names = [name for name in huggingface_hub.list_repo_files(model) if "/" not in name or name == _POOLING]
    wanted = [name for name in names if any(fnmatch.fnmatch(name, pattern) for pattern in patterns)]
    (folder,) = {Path(huggingface_hub.hf_hub_download(model, name)).parents[name.count("/")] for name in wanted}
    return folder
