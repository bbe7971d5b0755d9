"""Where a model's files come from: a folder or the Hugging Face hub."""

from pathlib import Path

from ..errors import Diagnosis
from ..reporter import Reporter
from .folder import FolderSource

__all__ = ["FolderSource", "open_source"]


def open_source(model: str, reporter: Reporter, first_file: str = "config.json") -> FolderSource:
    """A folder wins over a hub name. On the hub, `first_file` is fetched at once, which fixes the revision."""
    path = Path(model).expanduser() if model.startswith("~/") else Path(model)
    try:
        if model and path.is_dir():
            return FolderSource(model, path)
        is_file, has_parent = path.is_file(), "/" in model and path.parent.is_dir()
    except OSError as error:
        because, fix = error.strerror or "", "give a folder that this user may read"
    else:
        if is_file:
            because, fix = "it is a file", "give the folder that holds config.json and the safetensors files"
        elif "://" in model:
            because, fix = "it is a URL", "give a folder, or a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct"
        elif not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
            because = f"there is no folder {path.absolute()}" if model else "its name is empty"
            fix = "check the path, or give a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct"
        else:
            from .hub import HubSource  # huggingface_hub is slow to import.

            return HubSource(model, first_file, reporter, might_be_folder=has_parent or "/" not in model)
    raise Diagnosis(f"cannot open the model {model!r}", where="finding the model", because=because, fix=fix)
