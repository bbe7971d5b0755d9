"""`thinking_token_budget`: once the reasoning has that many tokens, its end is forced."""

from collections.abc import Sequence

from ...common.requests.reasoning_span import ReasoningSpan
from ...protocol.grammar_pb2 import ThinkingBudget


class Budget:
    def __init__(self, budget: ThinkingBudget, token_bytes: Sequence[bytes]) -> None:
        self._tokens, self._end_ids, self._token_bytes = budget.tokens, list(budget.end_ids), token_bytes
        self._span = ReasoningSpan(budget.markers)
        self._written = 0  # How many tokens of the end marker the answer already ends with.

    @property
    def forced(self) -> int | None:
        """The token that must come next."""
        is_spent = self._span.is_open and self._span.tokens >= self._tokens
        return self._end_ids[self._written] if is_spent and self._written < len(self._end_ids) else None

    def advance(self, tokens: Sequence[int]) -> bool:
        """Return whether the budget may still force a token."""
        for token in tokens:
            if self._span.is_over:
                break
            self._written = self._written + 1 if [token] == self._end_ids[self._written :][:1] else 0
            self._span.push(self._token_bytes[token] if token < len(self._token_bytes) else b"")
        return not self._span.is_over
