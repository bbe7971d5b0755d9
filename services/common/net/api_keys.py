"""Who may call a service."""

import hashlib
import hmac
from collections.abc import Iterable, Sequence
from typing import Any

from ..errors import Failure, RequestError

_HEALTH = "/grpc.health.v1.Health/"


def peer_token(key: str) -> str:
    """The token that a router sends to the other services. Those links may lack TLS, so it must not reveal the key."""
    return hmac.new(key.encode(), b"tokenyard peer", "sha256").hexdigest()


def peer_metadata(keys: Sequence[str]) -> tuple[tuple[str, str], ...]:
    """For a call to another service, from one that has these keys."""
    return tuple(("authorization", f"Bearer {peer_token(key)}") for key in keys[:1])


class ApiKeys:
    def __init__(self, keys: Sequence[str]) -> None:
        self._digests = [_digest(key) for key in keys]

    def refusal(self, authorization: str) -> RequestError | None:
        """Returns why a caller with this header is refused, if it is. The comparison takes constant time."""
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer":
            return RequestError("", "this server needs an API key, sent as a bearer token", Failure.UNAUTHENTICATED)
        shown = _digest(token.strip())
        if not sum(hmac.compare_digest(shown, digest) for digest in self._digests):
            return RequestError("", "the API key is not valid", Failure.UNAUTHENTICATED)
        return None

    def call_refusal(self, method: str, metadata: Iterable[tuple[str, Any]] | None) -> RequestError | None:
        return None if method.startswith(_HEALTH) else self.refusal(dict(metadata or ()).get("authorization", ""))


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="replace")).digest()
