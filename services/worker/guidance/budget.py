"""`thinking_token_budget`: once the reasoning has that many tokens, its end is forced."""

import copy
from collections.abc import Sequence

from ...common.requests.reasoning_span import ReasoningSpan
from ...protocol.grammar_pb2 import ThinkingBudget


class Budget:
    def __init__(self, budget: ThinkingBudget, token_bytes: Sequence[bytes]) -> None:
        self._tokens, self._end_ids, self._token_bytes = budget.tokens, list(budget.end_ids), token_bytes
        self._span = ReasoningSpan(budget.markers)
        self._written = 0  # How many of the forced tokens the answer already ends with.
        self._is_forcing = False  # The forced tokens may go on after the reasoning's end, to open the answer.

    @property
    def forced(self) -> int | None:
        """The token that must come next."""
        is_spent = self._is_forcing or (self._span.is_open and self._span.tokens >= self._tokens)
        return self._end_ids[self._written] if is_spent and self._written < len(self._end_ids) else None

    def fork(self) -> "Budget":
        forked = copy.copy(self)
        forked._span = copy.deepcopy(self._span)
        return forked

    def advance(self, tokens: Sequence[int]) -> bool:
        """Return whether the budget may still force a token."""
        for token in tokens:
            if self._is_done:
                break
            self._is_forcing = token == self.forced
            self._written = self._written + 1 if [token] == self._end_ids[self._written :][:1] else 0
            self._span.push(self._token_bytes[token] if token < len(self._token_bytes) else b"")
        return not self._is_done

    @property
    def _is_done(self) -> bool:
        return self._span.is_over and self.forced is None
