"""What a worker must have to take an answer: perhaps a fingerprint, and perhaps an adapter, as one string."""

ANY_WORKER = ""  # In place of a fingerprint, for an answer that no worker has contributed to yet.


def requirement(fingerprint: str, adapter: str) -> str:
    """`adapter` is a digest, or empty."""
    return f"{fingerprint}+{adapter}" if adapter else fingerprint


def split_requirement(required: str) -> tuple[str, str]:
    fingerprint, _, adapter = required.partition("+")
    return fingerprint, adapter
