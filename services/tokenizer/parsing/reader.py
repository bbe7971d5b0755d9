"""Lets a parser be written as if it had the whole text."""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeAlias, TypeVar

from ..messages.json_text import escape_controls, escape_controls_in_string

_T = TypeVar("_T")
# A parser is a generator, which yields when it needs more text.
Reading: TypeAlias = Generator[None, None, _T]
Sink: TypeAlias = Callable[[str], None]

_SPACES = re.compile(r"[ \t\r\n]*")
_IN_STRING = re.compile(r'(?:[^"\\]+|\\.)*+', re.DOTALL)
_IN_STRUCTURE = re.compile(r'[^"{}\[\]<]*')
_SCALAR = re.compile(r"[\w.+-]*")
_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
_TAG_OR_WORD = re.compile(r"<[^<>\s]+>|[^<\s]+")


def tags_in(*texts: str) -> tuple[str, ...]:
    """The parts of these texts that are written like special tokens."""
    return tuple(dict.fromkeys(tag for text in texts for tag in _TAG.findall(text)))


class Malformed(Exception):
    """What was read since the last `commit` is not part of a call after all."""


class Reader:
    """Each method waits exactly until the text decides its result, so no result depends on where deltas were cut.

    Text that is read is kept until it is committed or goes to a sink. A new delta neither copies nor scans it, so the
    cost is linear however long a method waits.
    """

    def __init__(self, on_commit: Sink | None = None) -> None:
        self.ended, self._on_commit = False, on_commit
        self._text, self._from, self._at = "", 0, 0
        self._kept: list[str] = []  # What has been read and not committed is these, and then `_text[_from:_at]`.

    def feed(self, text: str) -> None:
        self._mark()
        self._text, self._from, self._at = self._text[self._at :] + text, 0, 0

    def put_back(self, text: str) -> None:
        """Make this text the next to be read."""
        self._mark()
        self._text, self._from, self._at = text + self._text[self._at :], 0, 0

    def commit(self) -> str:
        """Let go of what has been read, and return it."""
        text = self._since(0)
        self._kept.clear()
        if self._on_commit:
            self._on_commit(text)
        return text

    def text_of(self, reading: Reading[object]) -> Reading[str]:
        """The text that `reading` reads. It must commit none."""
        start = self._mark()
        yield from reading
        return self._since(start)

    def look_ahead(self, reading: Reading[_T]) -> Reading[_T]:
        """The result of `reading`, whose text stays unread. It must commit none."""
        start = self._mark()
        result = yield from reading
        text = self._since(start)
        del self._kept[start:]
        if len(text) <= self._at:  # Putting it back would copy all that follows, which in a replay is the whole answer.
            self._from = self._at = self._at - len(text)
        else:
            self.put_back(text)
        return result

    def peek(self) -> Reading[str]:
        """The next character, or an empty string at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def faces(self, literal: str) -> Reading[bool]:
        """Whether this text comes next. If the answer ends early, its beginning is enough."""
        while literal.startswith(ahead := self._text[self._at : self._at + len(literal)]):
            if self.ended or ahead == literal:
                return True
            yield
        return False

    def take(self, literal: str) -> Reading[bool]:
        if not ((yield from self.faces(literal)) and self._text.startswith(literal, self._at)):
            return False
        self._at += len(literal)
        return True

    def take_word(self, literal: str) -> Reading[bool]:
        """Whitespace before the word is skipped."""
        yield from self.spaces()
        return (yield from self.take(literal))

    def expect(self, literal: str) -> Reading[None]:
        if not (yield from self.take_word(literal)):
            raise Malformed

    def expect_tags(self, text: str) -> Reading[None]:
        """The tags and words of this text, with any whitespace before each."""
        for word in _TAG_OR_WORD.findall(text):
            yield from self.expect(word)

    def spaces(self) -> Reading[str]:
        """Skip whitespace, and peek."""
        yield from self._pass(_SPACES, None)
        return (yield from self.peek())

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """The longest run of a class of characters."""
        return (yield from self.text_of(self._pass(characters, None)))

    def find(self, markers: tuple[str, ...], sink: Sink | None = None) -> Reading[str]:
        """Read up to the first marker, for `sink` if there is one. Return the marker, unread, or nothing at the end."""
        pattern = _markers_or_their_starts(markers)
        while True:
            match = pattern.search(self._text, self._at)
            found = match[0] if match and match[0] in markers else ""
            self._at = match.start() if match and (found or not self.ended) else len(self._text)
            self._drain(sink)
            if found or self.ended:
                return found
            yield

    def json_value(self, sink: Sink | None = None) -> Reading[str]:
        """As much as would be one JSON value, going by its quotes and brackets. It may not be valid.

        Raw control characters in its strings come out escaped. A "<" outside a string is taken for the model's next
        tag, so a missing bracket swallows no later call.
        """
        if (yield from self.spaces()) not in ('"', "{", "["):
            return (yield from self.run(_SCALAR))
        if not sink:
            return escape_controls((yield from self.text_of(self._nested(None, None))))
        parts = list[str]()

        def send(text: str) -> None:
            parts.append(text)
            sink(text)

        yield from self._nested(send, lambda text: send(escape_controls_in_string(text)))
        return "".join(parts)

    def _nested(self, sink: Sink | None, string_sink: Sink | None) -> Reading[None]:
        depth = 0
        while (char := (yield from self.peek())) not in ("", "<"):
            self._at += 1
            if char == '"':
                yield from self._string(string_sink)
            depth += (char in "{[") - (char in "}]")
            if depth == 0:
                self._drain(sink)
                return
            yield from self._pass(_IN_STRUCTURE, sink)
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

    def _drain(self, sink: Sink | None) -> None:
        if sink and (text := self.commit()):
            sink(text)

    def _mark(self) -> int:
        """The place that has been reached, for `_since`. It holds until the next commit."""
        if self._at > self._from:
            self._kept.append(self._text[self._from : self._at])
            self._from = self._at
        return len(self._kept)

    def _since(self, start: int) -> str:
        self._mark()
        return "".join(self._kept[start:])


@functools.cache
def _markers_or_their_starts(markers: tuple[str, ...]) -> re.Pattern[str]:
    starts = [re.escape(marker[:length]) + r"\Z" for marker in markers for length in range(1, len(marker))]
    return re.compile("|".join([*map(re.escape, markers), *starts]) or r"\Z")
