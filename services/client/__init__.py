"""The Python clients of the gRPC service."""

from .clients import AsyncClient, Client
from .errors import ClientError

__all__ = ["AsyncClient", "Client", "ClientError"]
