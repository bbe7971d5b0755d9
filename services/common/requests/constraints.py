"""What the router and the worker both read from an answer's constraints."""

from ...protocol.grammar_pb2 import Constraints


def needs_token_bytes(constraints: Constraints) -> bool:
    """Whether a worker must know each token's bytes to obey them."""
    return bool(constraints.grammar) or constraints.HasField("thinking_budget")
