"""Tokenyard, an LLM inference server.

Its public surface is the `tokenyard` command, the HTTP routes and the `tokenyard.v1.Inference` service, whose stubs
are in `tokenyard.protocol`. Every other module is internal.
"""

__version__ = "0.1.0"
