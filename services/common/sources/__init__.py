"""Where a model's files come from: a folder, the Hugging Face hub or S3."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ..lifecycle.reporter import Reporter
from ..settings.shared import HubSettings
from .base import ModelSource, Pace, not_opened
from .files import LocalFile, StoredFile
from .folder import FolderSource
from .foreign import GGUF_MAGIC, gguf_refusal, is_gguf_name

__all__ = ["CONFIGS", "FolderSource", "LocalFile", "ModelSource", "Pace", "StoredFile", "open_pinned", "open_source"]

CONFIGS = ("config.json", "params.json")
_GGUF_VARIANT = re.compile(r"gguf:\w+$", re.IGNORECASE)  # llama.cpp and vLLM name one as OWNER/MODEL-GGUF:Q4_K_M.
_A_HUB_NAME = "a hub name such as HuggingFaceTB/SmolLM2-135M-Instruct"


def open_source(
    model: str, reporter: Reporter, settings: HubSettings | None = None, first_files: Sequence[str] = CONFIGS
) -> ModelSource:
    """A folder wins over a hub name. On the hub, one of `first_files` is fetched at once, which fixes the revision."""
    settings = settings or HubSettings()
    path = Path(os.path.expanduser(model))
    try:
        is_folder, is_file = bool(model) and path.is_dir(), path.is_file()
        has_parent = "/" in model and path.parent.is_dir()
    except OSError as error:
        raise not_opened(model, error.strerror or "", "give a folder that this user may read") from None
    if settings.revision and (is_folder or _is_s3(model)):
        because = f"only a hub model has revisions, and this is {'a folder' if is_folder else 'in S3'}"
        raise not_opened(model, because, f"leave out the revision, {settings.revision!r}")
    if _is_s3(model):
        from .s3 import S3Source  # boto3 is slow to import.

        return S3Source(model)
    if is_folder:
        return FolderSource(model, path)
    if is_file and LocalFile(path).read(0, len(GGUF_MAGIC)) == GGUF_MAGIC:
        raise gguf_refusal(model, "it is a GGUF file")
    if _GGUF_VARIANT.search(model) or (is_gguf_name(model) and (is_file or model.count("/") != 1)):
        raise gguf_refusal(model, "that is the name of a GGUF file")
    if is_file:
        raise not_opened(model, "it is a file", "give the folder that holds config.json and the weights")
    if "://" in model:
        raise not_opened(model, "it is a URL, and only s3:// is read", f"give a folder, or {_A_HUB_NAME}")
    if not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        because = f"there is no folder {path.absolute()}" if model else "its name is empty"
        raise not_opened(model, because, f"check the path, or give {_A_HUB_NAME}")
    from .hub import HubSource  # huggingface_hub is slow to import too.

    return HubSource(model, first_files, settings, reporter, might_be_folder=has_parent or "/" not in model)


def open_pinned(model: str, pin: bytes) -> ModelSource:
    """Open a model that another process on this machine has pinned. A hub model is then its folder in the cache."""
    if _is_s3(model):
        from .s3 import S3Source

        return S3Source(model, pin)
    return FolderSource(model, Path(os.fsdecode(pin)))


def _is_s3(model: str) -> bool:
    return model.lower().startswith("s3://")
