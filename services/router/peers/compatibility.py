"""What a router's peers must share, so that an answer does not depend on which of them serves it."""

from google.protobuf.json_format import MessageToDict

from ...protocol import tokenizer_pb2, worker_pb2
from .link import LinkBroken


def check_workers_agree(new: worker_pb2.WorkerInfo, other: worker_pb2.WorkerInfo) -> None:
    """A request is validated and gets its defaults before a worker is chosen, so these must be the same on all."""
    own, others = _shared_settings(new), _shared_settings(other)
    for name in own:
        if own[name] != others[name]:
            raise LinkBroken(f"it has {name} {own[name]}, and the other workers have {others[name]}")


def tokenizers_differ(new: tokenizer_pb2.TokenizerInfo, other: tokenizer_pb2.TokenizerInfo) -> str:
    """Say how they differ, or return an empty string."""
    differing = sorted({part for part, _ in dict(new.fingerprint).items() ^ dict(other.fingerprint).items()})
    return f"it differs from the other tokenizers in its {' and '.join(differing)}" if differing else ""


def decoding_fingerprint(info: tokenizer_pb2.TokenizerInfo) -> str:
    """What a tokenizer must share with another to take over its answers. The chat template plays no part by then."""
    return " ".join(digest for part, digest in sorted(info.fingerprint.items()) if part != "chat template")


def serves(tokenizer: tokenizer_pb2.TokenizerInfo, worker: worker_pb2.WorkerInfo, sources: set[str]) -> bool:
    """Whether a tokenizer belongs to a model: it has the same MODEL argument as a worker, or a served name of it."""
    return tokenizer.source in sources or any(name in worker.model.names for name in tokenizer.names)


def _shared_settings(info: worker_pb2.WorkerInfo) -> dict[str, object]:
    return {
        "names": list(info.model.names),
        "vocab_size": info.model.vocab_size,
        "tasks": list(info.model.tasks) or ["generate"],
        "outputs": list(info.model.labels) or info.model.dimensions,
        "the input format": MessageToDict(info.input_format, preserving_proto_field_name=True),
        "blocks of": info.block_size,
        "end tokens": sorted(info.eos_token_ids),
        "sampling defaults": MessageToDict(info.default_sampling, preserving_proto_field_name=True),
    }
