"""Lets a parser be written as if it had the whole text."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

_T = TypeVar("_T")
# It yields when it needs more text.
Reading: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], None]

_SPACES = re.compile(r"[ \t\r\n]*")
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_IN_STRUCTURE = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")


class Malformed(Exception):
    """What was read since the last `commit` is not part of a call after all."""


class Reader:
    """Each method waits exactly until the text decides its result, so no result depends on where pieces were cut.

    Text that is read is kept until it is committed or goes to a sink. Nothing is ever read twice.
    """

    def __init__(self) -> None:
        self.ended = False
        self._text, self._kept, self._at = "", 0, 0

    def feed(self, text: str) -> None:
        self._text, self._kept, self._at = self._text[self._kept :] + text, 0, self._at - self._kept

    def commit(self) -> str:
        """Let go of what has been read, and return it."""
        text, self._kept = self._text[self._kept : self._at], self._at
        return text

    def peek(self) -> Reading[str]:
        """The next character, or none at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def take(self, literal: str) -> Reading[bool]:
        while (ahead := self._text[self._at : self._at + len(literal)]) != literal:
            if self.ended or not literal.startswith(ahead):
                return False
            yield
        self._at += len(literal)
        return True

    def take_word(self, literal: str) -> Reading[bool]:
        """After any whitespace."""
        yield from self.spaces()
        return (yield from self.take(literal))

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.take_word(literal)):
            raise Malformed

    def spaces(self) -> Reading[str]:
        """Skip whitespace, and peek."""
        yield from self._pass(_SPACES, None)
        return (yield from self.peek())

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of a class of characters."""
        start = self._at - self._kept
        yield from self._pass(characters, None)
        return self._since(start)

    def pour(self, markers: tuple[str, ...], sink: Sink) -> Reading[str]:
        """Give `sink` all up to the first marker. Return that, unread, or nothing at the end."""
        return (yield from self._find(markers, sink))

    def until(self, marker: str) -> Reading[str]:
        """The text before a marker that must come. The marker stays unread."""
        start = self._at - self._kept
        if not (yield from self._find((marker,), None)):
            raise Malformed
        return self._since(start)

    def json_value(self, sink: Sink | None = None) -> Reading[str]:
        """As much as would be one JSON value, going by its quotes and brackets. It may not be valid.

        A "<" outside a string is taken for the model's next tag, so a missing bracket swallows no later call.
        """
        if (yield from self.spaces()) not in ('"', "{", "["):
            return (yield from self.run(_SCALAR))
        start, depth, poured = self._at - self._kept, 0, list[str]()

        def note(text: str) -> None:
            poured.append(text)
            if sink:
                sink(text)

        outlet = note if sink else None
        while (char := (yield from self.peek())) not in ("", "<"):
            self._at += 1
            if char == '"':
                yield from self._string(outlet)
            depth += (char in "{[") - (char in "}]")
            if depth == 0:
                self._drain(outlet)
                return "".join(poured) if sink else self._since(start)
            yield from self._pass(_IN_STRUCTURE, outlet)
        raise Malformed

    def _string(self, sink: Sink | None) -> Reading[None]:
        while True:
            self._advance(_IN_STRING, sink)
            if self._text.startswith('"', self._at):
                self._at += 1
                return
            if self.ended:
                self._at = len(self._text)  # Past a last backslash.
                self._drain(sink)
                raise Malformed
            yield

    def _pass(self, characters: re.Pattern[str], sink: Sink | None) -> Reading[None]:
        while self._advance(characters, sink) == len(self._text) and not self.ended:
            yield

    def _advance(self, pattern: re.Pattern[str], sink: Sink | None) -> int:
        if match := pattern.match(self._text, self._at):
            self._at = match.end()
        self._drain(sink)
        return self._at

    def _find(self, markers: tuple[str, ...], sink: Sink | None) -> Reading[str]:
        pattern = _markers_or_their_starts(markers)
        while True:
            match = pattern.search(self._text, self._at)
            found = match[0] if match and match[0] in markers else ""
            self._at = match.start() if match and (found or not self.ended) else len(self._text)
            self._drain(sink)
            if found or self.ended:
                return found
            yield

    def _drain(self, sink: Sink | None) -> None:
        if sink and self._at > self._kept:
            sink(self.commit())

    def _since(self, start: int) -> str:
        return self._text[self._kept + start : self._at]


@functools.cache
def _markers_or_their_starts(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = [re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))]
    return re.compile("|".join([*map(re.escape, markers), *starts]) or r"\Z")
