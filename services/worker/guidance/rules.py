"""A request's constraints, which all its choices share."""

import threading
from collections.abc import Collection

from ...common.errors import RequestError
from ...common.requests.constraints import needs_token_bytes
from ...common.requests.limits import check_token_ids
from ...protocol.common_pb2 import Sampling
from ...protocol.grammar_pb2 import Constraints
from ..backends.slot_table import mask_of
from ..engine.step import Mask
from .bad_words import BadWords
from .budget import Budget
from .grammar import Grammars
from .guide import Guide


class Rules:
    """Creating this is cheap. The first `new_guide` checks and indexes the constraints, which is slow."""

    def __init__(self, constraints: Constraints) -> None:
        self._constraints, self._grammar = constraints, constraints.grammar
        self.needs_token_bytes = needs_token_bytes(constraints)
        self.is_empty = not (self.needs_token_bytes or constraints.bad_words or constraints.allowed_token_ids)
        self._lock = threading.Lock()
        self._indexed: tuple[BadWords, Mask | None] | None = None

    def new_guide(
        self, sampling: Sampling, vocab_size: int, stop_ids: Collection[int], grammars: Grammars | None
    ) -> Guide:
        with self._lock:
            bad_words, allowed = self._indexed = self._indexed or self._index(vocab_size)
        follower = budget = None
        if grammars and self._grammar:
            follower = grammars.follow(self._grammar, self._constraints.starts_after)
        if grammars and self._constraints.HasField("thinking_budget"):
            budget = Budget(self._constraints.thinking_budget, grammars.token_bytes.tokens)
        return Guide(sampling, vocab_size, stop_ids, bad_words, follower, budget, allowed)

    def _index(self, vocab_size: int) -> "tuple[BadWords, Mask | None]":
        constraints = self._constraints
        for run in constraints.bad_words:
            if not run.token_ids:
                raise RequestError("bad_words", "one of them has no tokens")
        check_token_ids("bad_words", [run.token_ids[-1] for run in constraints.bad_words], vocab_size)
        check_token_ids("thinking_token_budget", constraints.thinking_budget.end_ids, vocab_size)
        check_token_ids("allowed_token_ids", allowed := list(constraints.allowed_token_ids), vocab_size)
        bad_words = BadWords(run.token_ids for run in constraints.bad_words)
        return bad_words, mask_of(allowed, vocab_size) if allowed else None
