"""Tokenyard, an LLM inference server.

Its public surface is the `tokenyard` command, the HTTP routes, the `tokenyard.v1.Inference` service, whose stubs are in
`tokenyard.protocol`, and the names below. Every other module is internal.
"""

TYPE_CHECKING = False  # Importing `typing` would slow every command.
if TYPE_CHECKING:
    from .client import AsyncClient, Client, ClientError

__all__ = ["AsyncClient", "Client", "ClientError"]
__version__ = "0.1.0"


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import client

    return getattr(client, name)
