"""What --model-loader-extra-config holds."""

import json
from dataclasses import asdict, dataclass

from ..errors import quoted

MAX_CONCURRENCY = 256


@dataclass(frozen=True)
class LoaderOptions:
    """For each rank. None leaves the choice to the kind of storage."""

    concurrency: int | None = None
    memory_limit: int | None = None  # Bytes that are read and not yet used.

    def __str__(self) -> str:
        return json.dumps(asdict(self))


def parse_loader_options(text: str) -> LoaderOptions:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ValueError('it must be a JSON object, such as {"concurrency": 16}')
    concurrency, limit = values.pop("concurrency", None), values.pop("memory_limit", None)
    if values:
        raise ValueError(f"the loader has no option {quoted(next(iter(values)))}, only concurrency and memory_limit")
    if concurrency is not None and not (type(concurrency) is int and 1 <= concurrency <= MAX_CONCURRENCY):
        raise ValueError(f"concurrency must be a whole number from 1 to {MAX_CONCURRENCY}")
    if limit is not None and not (type(limit) is int and limit >= -1):
        raise ValueError("memory_limit must be a whole number of bytes, 0 for the least, or -1 for the default")
    return LoaderOptions(concurrency, None if limit == -1 else limit)
