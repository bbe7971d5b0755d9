"""Incremental detokenization of one answer."""

import codecs
from collections.abc import Sequence
from typing import NamedTuple

from ...common.requests.reasoning_span import ReasoningSpan
from ...protocol import tokenizer_pb2
from ..loading.mistral import MistralTokenizer
from ..loading.vocabulary import Vocabulary
from ..parsing.answer_parser import AnswerParser
from ..parsing.reasoning import REASONING_PARSERS
from .stop_strings import StopMatcher

_Utf8Decoder = codecs.getincrementaldecoder("utf-8")
_MOST_BYTES_A_CHARACTER = 4


class Stops(NamedTuple):
    """A request's stop strings and stop tokens, which all its choices share."""

    strings: tuple[str, ...]
    token_ids: frozenset[int]

    @classmethod
    def of(cls, opened: tokenizer_pb2.OpenAnswer) -> "Stops":
        return cls(tuple(opened.stop), frozenset(opened.stop_token_ids))


class AnswerText:
    """Its state depends only on the `OpenAnswer` and the tokens, and not on how the tokens were grouped into frames."""

    def __init__(
        self,
        vocabulary: Vocabulary | MistralTokenizer,
        opened: tokenizer_pb2.OpenAnswer,
        parser: AnswerParser | None = None,
        stops: Stops | None = None,
    ) -> None:
        """`parser` gets a resumed answer's text here, and new text from the caller. Its markers are not skipped."""
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if opened.skip_special_tokens else frozenset()
        if parser:
            self._skipped -= set(map(vocabulary.find, parser.markers))
        self._matcher, stops = None, stops or Stops.of(opened)
        if stops.strings:
            free_tokens = opened.min_tokens - len(opened.replayed_ids)
            self._matcher = StopMatcher(stops.strings, opened.include_stop_str_in_output, free_tokens)
        self._silent_ids = frozenset() if opened.include_stop_str_in_output else stops.token_ids
        self._utf8 = _Utf8Decoder("replace")
        self._begun = self._stopped = False
        # A new turn continues nothing, so the space that SentencePiece puts before a text's first word is dropped.
        for token in () if opened.starts_text else opened.prompt_tail:
            self._decode(token)
        self._span = None
        if reasoning := REASONING_PARSERS.get(opened.parsing.reasoning_parser):
            self._span = ReasoningSpan(reasoning.markers(opened.parsing.is_thinking))
            self._count_reasoning(opened.replayed_ids)
        longest_stop = max(map(len, stops.strings), default=0)
        if not parser:
            self._replay(opened.replayed_ids, longest_stop)
        elif opened.replayed_ids:
            parser.push(self._replay_whole(opened.replayed_ids, longest_stop))

    @property
    def stop_string(self) -> str:
        return self._matcher.met if self._matcher else ""

    @property
    def reasoning_tokens(self) -> int:
        return self._span.tokens if self._span else 0

    def push(self, tokens: Sequence[int], last: bool) -> tuple[str, int]:
        """Return the text that can be sent, and how many of the tokens it took to complete a stop string, or 0."""
        if self._stopped:
            return "", 0
        text = ""
        for count, token in enumerate(tokens, 1):
            delta = "" if token in self._silent_ids else self._decode(token)
            if self._span:
                self._count_reasoning((token,))
            if last and count == len(tokens):
                delta += self._utf8.decode(b"", final=True)
            if self._matcher:
                delta, self._stopped = self._matcher.push(delta)
            text += delta
            if self._stopped:
                return text, count
        return text + self._matcher.flush() if last and self._matcher else text, 0

    def _count_reasoning(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not self._span or self._span.is_over:
                break
            if token not in self._silent_ids:
                self._span.push(self._vocabulary.token_bytes(token))

    def _replay(self, tokens: Sequence[int], longest_stop: int) -> None:
        """Restore the state of a resumed answer from its last few tokens, since only they affect what follows.

        When a tokenizer dies, all its answers arrive here in one frame. Reading them whole could take long enough to
        look like a hang, and the same would then happen to each tokenizer in turn.
        """
        tail, missing = [], _MOST_BYTES_A_CHARACTER * (longest_stop + 2)  # A character may be cut at each end.
        for token in reversed(tokens):
            if token not in self._silent_ids and token not in self._skipped:
                tail.append(token)
                if (missing := missing - len(self._vocabulary.token_bytes(token))) < 0:
                    break
        text = "".join(map(self._decode, reversed(tail)))
        if self._matcher:
            self._matcher.hold_end_of(text)

    def _replay_whole(self, tokens: Sequence[int], longest_stop: int) -> str:
        """Return the text that was already sent. Decoding it all at once takes under a microsecond a token."""
        unseen = self._silent_ids | self._skipped
        seen = [token for token in tokens if token not in unseen]
        text = "".join(map(self._decode, seen[:1])) + self._utf8.decode(
            b"".join(map(self._vocabulary.token_bytes, seen[1:]))
        )
        return text[:-longest_stop] + self._matcher.hold_end_of(text[-longest_stop:]) if self._matcher else text

    def _decode(self, token: int) -> str:
        if token in self._skipped:
            return ""
        raw = self._vocabulary.token_bytes(token) if self._begun else self._vocabulary.first_token_bytes(token)
        self._begun = True
        return self._utf8.decode(raw)
