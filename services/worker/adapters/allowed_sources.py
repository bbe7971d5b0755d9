"""Which places a client may have an adapter loaded from."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from ...common.errors import RequestError

_S3, _HUB = "s3://", "hf://"
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def allowed_source(given: str, places: Sequence[str]) -> str:
    """What to open. The refusal is the same whether or not the source exists, so it tells nothing of the disk."""
    if given.startswith(_S3):
        if _is_within(given, places):
            return given
    elif given.isprintable() and "://" not in (name := given.removeprefix(_HUB)):
        real = Path(os.path.realpath(given))
        folders = (os.path.realpath(os.path.expanduser(place)) for place in places if "://" not in place)
        is_allowed_folder = name == given and any(map(real.is_relative_to, folders))
        is_allowed_name = _HUB_NAME.fullmatch(name) and _is_within(_HUB + name, places)
        if is_allowed_folder and (os.path.isdir(real) or not is_allowed_name):
            return str(real)
        if is_allowed_name and not os.path.exists(name):  # A folder of that name would win over the hub.
            return name
    raise RequestError("lora_path", "it is not within any of the server's --allowed-lora-sources")


def _is_within(url: str, places: Sequence[str]) -> bool:
    return ".." not in url.split("/") and any(f"{url}/".startswith(place.rstrip("/") + "/") for place in places)
