"""Passes a model's description and load plan from a machine's parent process to its ranks, so that it is made once.

For a large mixture of experts, that saves each rank several seconds, and from S3 a request for every header. The bytes
are a pickle, so they must only travel over the private socket between the two.
"""

import copy
import io
import pickle
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from ...common.sources import LocalFile, ModelSource, StoredFile
from ...protocol.common_pb2 import Sampling
from .description import Description

_source: ContextVar[ModelSource] = ContextVar("source")  # During `unpack`.


def pack(described: Description) -> bytes:
    """Without its draft model, which only rank 0 needs, and which may be transformers' code."""
    own = copy.copy(described)  # Unlike `replace`, this keeps the plan that it has made.
    own.draft = None
    # What holds a connection is opened again by the rank: the source, and its files unless they are local.
    remote = {type(tensor.path) for tensor in (own.stored or {}).values()} - {LocalFile}
    reducers: dict[type, Callable[[Any], Any]] = {
        type(own.source): lambda _: (_reopen, ()),
        **dict.fromkeys(remote, lambda file: (_reopen, (file.name,))),
        Sampling: lambda message: (_parse_sampling, (message.SerializeToString(),)),
    }
    packer = pickle.Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    packer.dispatch_table = reducers
    packer.dump(own)
    return buffer.getvalue()


def unpack(packed: bytes, source: ModelSource) -> Description:
    """`source` is the rank's own, pinned to the files that the parent saw."""
    token = _source.set(source)
    described: Description = pickle.loads(packed)
    _source.reset(token)
    return described


def _reopen(filename: str = "") -> ModelSource | StoredFile | None:
    return _source.get().open(filename) if filename else _source.get()


def _parse_sampling(serialized: bytes) -> Sampling:
    return Sampling.FromString(serialized)
