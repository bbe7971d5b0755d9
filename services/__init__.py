"""Tokenyard, an LLM inference server.

Its public surface is the `tokenyard` command, the HTTP routes, the `tokenyard.v1.Inference` service, whose stubs are in
`tokenyard.protocol`, and the names below. Every other module is internal.
"""

from .version import __version__ as __version__

TYPE_CHECKING = False  # Importing `typing` would slow every command.
if TYPE_CHECKING:
    from .client import AsyncClient, Client, ClientError
    from .offline.api.adapters import LoRARequest
    from .offline.api.llm import LLM
    from .offline.api.outputs import CompletionOutput, RequestOutput
    from .offline.api.pooling import PoolingParams
    from .offline.api.prompts import TextPrompt, TokensPrompt
    from .offline.api.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "AsyncClient",
    "Client",
    "ClientError",
    "CompletionOutput",
    "LoRARequest",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]

# Each name's module is imported only when the name is used.
_MODULES = {
    **dict.fromkeys(("AsyncClient", "Client", "ClientError"), ".client"),
    "LLM": ".offline.api.llm",
    "LoRARequest": ".offline.api.adapters",
    "PoolingParams": ".offline.api.pooling",
    **dict.fromkeys(("CompletionOutput", "RequestOutput"), ".offline.api.outputs"),
    **dict.fromkeys(("TextPrompt", "TokensPrompt"), ".offline.api.prompts"),
    **dict.fromkeys(("SamplingParams", "StructuredOutputsParams"), ".offline.api.sampling_params"),
}


def __getattr__(name: str) -> object:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_MODULES[name], __name__), name)
