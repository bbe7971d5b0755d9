"""Compiles grammars outside the step loop, and tracks each answer's position in its grammar."""

import contextlib
import copy
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ...common.errors import RequestError
from ...protocol.grammar_pb2 import TokenBytes
from .matcher import Matcher, Vocabulary

_KEPT = 32


class StartMarker(NamedTuple):
    """The marker after which a grammar starts, such as </think>.

    One token may hold any part of the marker, and the grammar's first bytes too.
    """

    marker: bytes
    token_bytes: list[bytes]
    byte_tokens: dict[int, int]  # The token that is just this byte.
    # Entry n applies when the answer ends with the marker's first n bytes. It lists the tokens that would complete the
    # marker and then go on with bytes that the grammar refuses.
    forbidden: list[list[int]]

    def rest(self, text: bytes) -> list[int] | None:
        """What follows the marker in `text`, as tokens, or None if some byte has no token of its own."""
        rest = text.partition(self.marker)[2]
        return [self.byte_tokens[byte] for byte in rest] if self.byte_tokens.keys() >= set(rest) else None


class RestartingMatcher:
    """A matcher whose earlier masks never make it fail.

    Every mask leaves states in the lexer's automaton. When a limit is hit, a fresh matcher takes the answer's tokens,
    just as on another worker, and only its failure counts.
    """

    def __init__(self, unused: Matcher) -> None:
        self._unused, self._matcher = unused, unused.copy()
        self._tokens: list[int] = []
        self._has_made_masks, self.rolls_back = False, True

    @property
    def accepts(self) -> bool:
        return self._matcher.accepts

    def mask(self) -> NDArray[np.int32]:
        if self._has_made_masks:
            with contextlib.suppress(RequestError):
                return self._matcher.mask()
            self._restart()
        self._has_made_masks = True
        return self._matcher.mask()

    def consume(self, tokens: Sequence[int]) -> bool:
        self._tokens += tokens
        is_whole = self._matcher.consume(tokens)
        return self._restart() if self._has_made_masks and self._matcher.has_failed else is_whole

    @contextlib.contextmanager
    def trying(self) -> Iterator[None]:
        """Afterwards, it is as if no token had been consumed meanwhile."""
        length = len(self._tokens)
        try:
            yield
        finally:
            count, self._tokens[length:] = len(self._tokens) - length, []
            if count and not self._matcher.roll_back(count):
                self.rolls_back = False
                self._restart()

    def _restart(self) -> bool:
        self._matcher, self._has_made_masks = self._unused.copy(), False
        return bool(self._tokens) and self._matcher.consume(self._tokens)


class Follower:
    """Tracks one answer through a grammar, and through any free text before the grammar starts."""

    def __init__(self, matcher: RestartingMatcher, start: StartMarker | None) -> None:
        self._matcher, self._start = matcher, start  # `_start` becomes None once the marker has passed.
        self._matched = 0  # How many of the marker's bytes the answer ends in.
        self._prepared: NDArray[np.int32] | None = None

    @property
    def forbidden(self) -> list[int] | None:
        """Until the grammar starts, the only tokens that may not come next. None from then on."""
        return self._start.forbidden[self._matched] if self._start else None

    @property
    def accepts(self) -> bool:
        return not self._start and self._matcher.accepts

    def mask(self) -> NDArray[np.int32]:
        return self._matcher.mask() if self._prepared is None else self._prepared

    @property
    def rolls_back(self) -> bool:
        """If not, `fork` follows the whole answer again."""
        return self._matcher.rolls_back

    @contextlib.contextmanager
    def fork(self) -> "Iterator[Follower]":
        """One that may go ahead, while this one is left alone."""
        with self._matcher.trying():
            yield copy.copy(self)

    def prepare(self) -> None:
        """Make the next mask now, on the caller's thread. The first mask is often the slowest."""
        self._prepared = None if self._start else self.mask()

    def advance(self, tokens: Sequence[int]) -> bool:
        """Return whether the answer is now whole, and can take nothing more."""
        self._prepared = None
        if not (start := self._start):
            return bool(tokens) and self._matcher.consume(tokens)
        marker, token_bytes = start.marker, start.token_bytes
        for count, token in enumerate(tokens, 1):
            text = marker[: self._matched] + (token_bytes[token] if token < len(token_bytes) else b"")
            if marker in text:
                self._start = None
                return self.advance([*(start.rest(text) or ()), *tokens[count:]])
            self._matched = max(length for length in range(len(marker)) if text.endswith(marker[:length]))
        return False


class Grammars:
    """One vocabulary's grammars. Any thread may call `follow`, which is slow the first time for each grammar."""

    def __init__(self, token_bytes: TokenBytes) -> None:
        self.token_bytes = token_bytes
        self._lock = threading.Lock()
        self._compile = functools.lru_cache(_KEPT)(self._compile_anew)

    def follow(self, grammar: str, starts_after: bytes) -> Follower:
        matcher, start = self._compile(grammar, starts_after)
        return Follower(RestartingMatcher(matcher), start)

    def _compile_anew(self, grammar: str, marker: bytes) -> tuple[Matcher, StartMarker | None]:
        with self._lock:
            vocabulary = self._indexed
        matcher = vocabulary.compile(grammar)
        return matcher, self._index_marker(matcher.copy(), marker) if marker else None

    @functools.cached_property
    def _tokens(self) -> list[bytes]:
        return list(self.token_bytes.tokens)

    @functools.cached_property
    def _indexed(self) -> Vocabulary:
        return Vocabulary(self._tokens, self.token_bytes.special_ids)

    @functools.cached_property
    def _byte_tokens(self) -> dict[int, int]:
        special = set(self.token_bytes.special_ids)
        return {text[0]: token for token, text in enumerate(self._tokens) if len(text) == 1 and token not in special}

    def _index_marker(self, matcher: Matcher, marker: bytes) -> StartMarker:
        start, last = StartMarker(marker, self._tokens, self._byte_tokens, []), marker[-1]
        closers = [(token, text) for token, text in enumerate(self._tokens) if last in text]
        for length in range(len(marker)):
            rests = ((token, start.rest(marker[:length] + text)) for token, text in closers)
            forbidden = [token for token, rest in rests if rest is None or (rest and not matcher.would_take(rest))]
            start.forbidden.append(forbidden)
        return start
