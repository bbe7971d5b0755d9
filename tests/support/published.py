import contextlib
from pathlib import Path

import huggingface_hub

from benchmarks.downloads import download
from tests.support.programs import absent


def published(model, needed=("config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json")):
    """The folder of a model from the hub, which is downloaded if it is not in the hub's cache."""
    cached = [huggingface_hub.try_to_load_from_cache(model, name) for name in needed]
    if all(isinstance(path, str) for path in cached):
        return Path(cached[0]).parent
    with contextlib.suppress(OSError):
        return download(model)
    absent(model)
