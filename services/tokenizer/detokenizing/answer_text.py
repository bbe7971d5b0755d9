"""One answer's text, token by token."""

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
    """Read once for all the answers that share them."""

    strings: tuple[str, ...]
    token_ids: frozenset[int]

    @classmethod
    def of(cls, opened: tokenizer_pb2.OpenAnswer) -> "Stops":
        return cls(tuple(opened.stop), frozenset(opened.stop_token_ids))


class AnswerText:
    """Its state follows from the `OpenAnswer` and the tokens alone, however they were grouped into frames."""

    def __init__(
        self,
        vocabulary: Vocabulary | MistralTokenizer,
        opened: tokenizer_pb2.OpenAnswer,
        parser: AnswerParser | None = None,
        stops: Stops | None = None,
    ) -> None:
        """A parser is given the replayed text, and its markers are not skipped. The rest is the caller's to push."""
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
            piece = "" if token in self._silent_ids else self._decode(token)
            if self._span:
                self._count_reasoning((token,))
            if last and count == len(tokens):
                piece += self._utf8.decode(b"", final=True)
            if self._matcher:
                piece, self._stopped = self._matcher.push(piece)
            text += piece
            if self._stopped:
                return text, count
        return text + self._matcher.flush() if last and self._matcher else text, 0

    def _count_reasoning(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if not self._span or self._span.is_over:
                break
            if token not in self._silent_ids:
                self._span.push(self._vocabulary.spell(token))

    def _replay(self, tokens: Sequence[int], longest_stop: int) -> None:
        """Only the end of the text bears on what follows.

        All of a lost tokenizer's answers arrive in one frame. To read them whole could take long enough to pass for a
        hang, here and then on each tokenizer in turn.
        """
        tail, missing = [], _MOST_BYTES_A_CHARACTER * (longest_stop + 2)  # One may be cut at each end.
        for token in reversed(tokens):
            if token not in self._silent_ids and token not in self._skipped:
                tail.append(token)
                if (missing := missing - len(self._vocabulary.spell(token))) < 0:
                    break
        text = "".join(map(self._decode, reversed(tail)))
        if self._matcher:
            self._matcher.hold_end_of(text)

    def _replay_whole(self, tokens: Sequence[int], longest_stop: int) -> str:
        """The text that has been sent. It is read in one piece, which takes a fraction of a microsecond a token."""
        unseen = self._silent_ids | self._skipped
        seen = [token for token in tokens if token not in unseen]
        text = "".join(map(self._decode, seen[:1])) + self._utf8.decode(b"".join(map(self._vocabulary.spell, seen[1:])))
        return text[:-longest_stop] + self._matcher.hold_end_of(text[-longest_stop:]) if self._matcher else text

    def _decode(self, token: int) -> str:
        if token in self._skipped:
            return ""
        spelling = self._vocabulary.spell(token) if self._begun else self._vocabulary.spell_first(token)
        self._begun = True
        return self._utf8.decode(spelling)
