"""Turns values that are written as in Python, or as Gemma writes them, into JSON while they stream.

Both are JSON with other quotes, bare keys and other words for true, false and null. Plain JSON is read as well.
"""

import contextlib
import re
import string
import sys
from collections.abc import Callable

from ...messages.json_text import dump, escape_controls, kind_of, load
from ..reader import Malformed, Reader, Reading, Sink

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_BARE_KEY, _BARE_VALUE = re.compile(r"[^,:=(){}\[\]<\n]*"), re.compile(r"[^,(){}\[\]<\n]*")
_CLOSERS = {"{": "}", "[": "]", "(": ")"}
_AFTER_A_STRING = ("", ",", ":", *_CLOSERS.values())
_ESCAPES = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v", "\n": ""}
_HEX_LENGTHS = {"x": 2, "u": 4, "U": 8}


def as_json(text: str, kinds: set[str]) -> str:
    """An unquoted value, for a schema that names these types. If it is none of them, it stays a string."""
    value = escape_controls(text.strip())
    if "string" not in kinds:
        value = PYTHON_WORDS.get(value, value)
    if not kind_of(value) and kinds & {"object", "array"} and value.startswith(("{", "[")):
        value = _from_python(text)
    kind = kind_of(value)
    return value if kind and (kind in kinds - {"string"} or "string" not in kinds) else dump(text)


def string_part(text: str) -> str:
    """The text as it stands inside a JSON string."""
    return dump(text)[1:-1]


def _from_python(text: str) -> str:
    """An empty string, unless all of the text is one value."""
    reader, parts = Reader(), list[str]()
    reader.feed(text)
    reader.ended = True

    def read() -> Reading[None]:
        yield from Literals(reader, parts.append).read_value()
        if (yield from reader.spaces()):
            raise Malformed

    try:
        next(read(), None)
    except Malformed:
        return ""
    return "".join(parts)


class Literals:
    """It commits the text that it has turned into JSON, and no other."""

    def __init__(self, reader: Reader, sink: Sink, quote: str = "") -> None:
        """`quote` is a marker that stands on both sides of a string in which nothing is escaped."""
        self._reader, self._sink, self._quote = reader, sink, quote

    def read_arguments(self, sign: str, closer: str, kinds_of: Callable[[str], set[str]]) -> Reading[None]:
        """Read from after the opening bracket through `closer`. `sign` stands between a key and its value."""
        self._send("{")
        has_more = not (yield from self._reader.take_word(closer))
        while has_more:
            key = yield from self._read_key(sign)
            yield from self._read_argument(kinds_of(key))
            has_more = yield from self._read_comma(closer)
        self._send("}")

    def read_value(self) -> Reading[None]:
        """It keeps its own stack, since a model may nest more deeply than Python can recurse."""
        reader, closers = self._reader, list[str]()
        while True:
            if (opener := (yield from reader.spaces())) in _CLOSERS:
                yield from reader.take(opener)
                self._send(opener.replace("(", "["))
                closers.append(_CLOSERS[opener])
                has_more = not (yield from reader.take_word(closers[-1]))
            else:
                yield from self._read_scalar()
                has_more = bool(closers) and (yield from self._read_comma(closers[-1]))
            while closers and not has_more:
                self._send(closers.pop().replace(")", "]"))
                has_more = bool(closers) and (yield from self._read_comma(closers[-1]))
            if not closers:
                return
            if closers[-1] == "}":
                yield from self._read_key(":")

    def _send(self, text: str) -> None:
        self._reader.commit()
        self._sink(text)

    def _read_comma(self, closer: str) -> Reading[bool]:
        """Whether another item follows. If none does, the closer has been read."""
        has_comma = yield from self._reader.take_word(",")
        if (yield from self._reader.take_word(closer)):
            return False
        if not has_comma:
            raise Malformed
        self._send(", ")
        return True

    def _read_key(self, sign: str) -> Reading[str]:
        """Return the key if it is bare."""
        if quote := (yield from self._take_quote()):
            yield from self._send_string(quote)
            yield from self._reader.expect(sign)
            self._send(": ")
            return ""
        if not (key := (yield from self._reader.run(_BARE_KEY)).strip()):
            raise Malformed
        yield from self._reader.expect(sign)
        self._send(dump(key) + ": ")
        return key

    def _read_argument(self, kinds: set[str]) -> Reading[None]:
        """Models quote numbers and leave strings bare, so the schema decides where it names the types."""
        if not kinds or (yield from self._reader.spaces()) in _CLOSERS:
            yield from self.read_value()
        elif not (quote := (yield from self._take_quote())):
            yield from self._read_bare(kinds)
        elif "string" in kinds:
            yield from self._send_string(quote)
        else:
            parts = ['"']
            try:
                yield from self._read_string(quote, parts.append)
            except Malformed:
                self._send("".join(parts))
                raise
            value = "".join(parts) + '"'
            with contextlib.suppress(ValueError):
                value = as_json(load(value), kinds)
            self._send(value)

    def _read_scalar(self) -> Reading[None]:
        if quote := (yield from self._take_quote()):
            yield from self._send_string(quote)
        else:
            yield from self._read_bare(set())

    def _read_bare(self, kinds: set[str]) -> Reading[None]:
        if not (text := (yield from self._reader.run(_BARE_VALUE)).strip()):
            raise Malformed
        word = PYTHON_WORDS.get(text, text)
        self._send(word if word == "null" or (word != text and kinds != {"string"}) else as_json(text, kinds))

    def _take_quote(self) -> Reading[str]:
        yield from self._reader.spaces()
        for quote in (self._quote, '"""', "'''", '"', "'"):
            if quote and (yield from self._reader.take(quote)):
                return quote
        return ""

    def _send_string(self, quote: str) -> Reading[None]:
        self._send('"')
        yield from self._read_string(quote, self._sink)
        self._send('"')

    def _read_string(self, quote: str, sink: Sink) -> Reading[None]:
        """Some templates escape nothing, so a Python quote ends a string only where something can follow a string."""
        reader, is_raw = self._reader, quote == self._quote
        reader.commit()
        while marker := (yield from reader.find((quote,) if is_raw else (quote, "\\"), lambda t: sink(string_part(t)))):
            yield from reader.take(marker)
            if marker != quote:
                part = yield from self._read_escape(quote)
            elif is_raw or (yield from reader.look_ahead(reader.spaces())) in _AFTER_A_STRING:
                return
            else:
                part = string_part(quote)
            reader.commit()
            sink(part)
        raise Malformed

    def _read_escape(self, quote: str) -> Reading[str]:
        """Read what follows a backslash. An unknown escape keeps its backslash, as in Python."""
        if (char := (yield from self._reader.peek())) and char in string.octdigits:
            return string_part(chr(int((yield from self._digits(string.octdigits, 3)), 8)))
        yield from self._reader.take(char)
        if char in ("\\", "'", '"') or (char, quote) == ("/", '"'):
            return string_part(char)
        if not (length := _HEX_LENGTHS.get(char)):
            return string_part(_ESCAPES.get(char, "\\" + char))
        digits = yield from self._digits(string.hexdigits, length)
        if len(digits) < length or (code := int(digits, 16)) > sys.maxunicode:
            return string_part(f"\\{char}{digits}")
        return f"\\u{code:04x}" if code <= 0xFFFF else chr(code)  # It may be one half of a surrogate pair.

    def _digits(self, allowed: str, most: int) -> Reading[str]:
        digits = ""
        while len(digits) < most and (char := (yield from self._reader.peek())) and char in allowed:
            yield from self._reader.take(char)
            digits += char
        return digits
