"""What routers and workers agree on about adapters."""

from ...protocol.worker_pb2 import AdapterEntry

NOT_ALLOWED = "adapters can be loaded and unloaded only on a server that was started with --allowed-lora-sources"


def is_later(entry: AdapterEntry, other: AdapterEntry) -> bool:
    """Of two entries for one name. Every process picks the same, in whatever order it hears of them."""
    return (entry.changed_at, entry.source) > (other.changed_at, other.source)
