"""Writes a grammar in llguidance's form of Lark."""

import itertools
import json
import re
from collections.abc import Mapping
from typing import Any

from ...common.errors import RequestError
from ..messages.json_text import dump
from .loosening import Leniency
from .tool_input.embedding import JSON_ESCAPES, Specials, embed

# Enough for JSON on one line or indented. Without a bound, a small model may write whitespace for ever.
_JSON_OPTIONS = {"whitespace_pattern": r" |\n[ \t]{0,32}"}
ANY_TEXT = "/(?s:.*)/"
USERS_GRAMMAR = "users"
# Our own keyword in the schema of a tool's `input`. It holds the string's Lark grammar, and the field that gave it.
INPUT_GRAMMAR = "x-grammar"


def literal(text: str) -> str:
    return json.dumps(text)


class Lark:
    """Each method returns an expression. It also adds the rules that the expression needs, one per line."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that are one token, which a grammar's text never matches."""
        self._marker_ids = marker_ids
        self._tokens = re.compile(f"({'|'.join(map(re.escape, sorted(marker_ids, key=len, reverse=True)))})")
        self._names: dict[str, str] = {}  # Each rule's name, by its body.
        self.fields: dict[int, str] = {}  # The request's field that a line comes from.
        self.leniencies: dict[str, Leniency] = {}  # For each rule that is a JSON schema.
        self._embedded: list[str] = []  # The lines of tools' own grammars.

    def text(self, start: str) -> str:
        lines = (f"{name}: {body}" for body, name in self._names.items())
        return "\n".join([*lines, *self._embedded, f"start: {start}\n"])

    def rule(self, body: str) -> str:
        return self._names.setdefault(body, f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        return self._names.setdefault(body, f"T{len(self._names)}")

    def json(self, schema: dict[str, Any], field: str, leniency: Leniency = Leniency.STRICT) -> str:
        """Two fields with one schema share its rule, and the stricter of them decides."""
        match schema:
            case {"x-grammar": _}:
                return f"""({literal('"')} {self._embed(schema, JSON_ESCAPES)} {literal('"')})"""
            case {"properties": {"input": {"x-grammar": _} as text}}:
                return f"""("{{" {literal('"input"')} ":" " "? {self.json(text, field)} "}}")"""
        name = self.rule("%json " + dump(schema | {"x-guidance": _JSON_OPTIONS}))
        if name not in self.leniencies or leniency < self.leniencies[name]:
            self.leniencies[name], self.fields[int(name[1:]) + 1] = leniency, field
        return name

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_ids

    def marker(self, text: str) -> str:
        """Fixed text. The markers in it that are tokens must be written as those."""
        parts = [
            f"<[{self._marker_ids[each]}]>" if self.is_token(each) else literal(each) for each in self._split(text)
        ]
        return f"({' '.join(parts)})" if len(parts) > 1 else "".join(parts)

    def text_without(self, marker: str, text: str = ANY_TEXT) -> str:
        """llguidance has a fast path for any text, and none for text that lacks a string."""
        is_safe = not marker or self._has_token(marker)
        return self.terminal(text if is_safe else f"{text} & ~({ANY_TEXT} {literal(marker)} {ANY_TEXT})")

    def text_through(self, marker: str) -> str:
        """Any text, and then the marker. One that holds a token may also be spelled out in the text, as is faster."""
        if not self._has_token(marker):
            return self.value_through(marker)
        lead = self._lead(marker)
        return (
            f"{self.terminal(f'{ANY_TEXT} {literal(lead)}' if lead else ANY_TEXT)} {self.marker(marker[len(lead) :])}"
        )

    def value_through(self, marker: str, least: int = 0, most: int | None = None) -> str:
        """Any text of that many characters, and then the marker's first appearance."""
        text = ANY_TEXT if (least, most) == (0, None) else f"/(?s:.{{{least},{'' if most is None else most}}})/"
        lead = self._lead(marker)
        # A marker that ends as it starts could otherwise first appear across the end of the text.
        after = "/(?s:.+)/" if lead == marker else ANY_TEXT
        value = self.terminal(f"({text} {literal(lead)}) & ~({ANY_TEXT} {literal(marker)} {after})")
        return f"{value} {self.marker(marker[len(lead) :])}"

    def input_through(self, schema: dict[str, Any], marker: str) -> str:
        """Raw text that follows the schema's `INPUT_GRAMMAR`, and then the marker."""
        first = self._lead(marker)[:1]
        return f"{self._embed(schema, {first: first} if first else {})} {self.marker(marker)}"

    def _embed(self, schema: dict[str, Any], specials: Specials) -> str:
        (grammar, field), name = schema[INPUT_GRAMMAR], f"g{len(self._embedded)}"
        try:
            self._embedded += embed(grammar, name, specials)
        except ValueError as error:
            raise RequestError(field, f"it cannot be enforced: {error}") from None
        return name

    def _split(self, text: str) -> list[str]:
        return [part for part in (self._tokens.split(text) if self._marker_ids else [text]) if part]

    def _has_token(self, text: str) -> bool:
        return any(map(self.is_token, self._split(text)))

    def _lead(self, text: str) -> str:
        """The text before its first token."""
        return "".join(itertools.takewhile(lambda part: not self.is_token(part), self._split(text)))
