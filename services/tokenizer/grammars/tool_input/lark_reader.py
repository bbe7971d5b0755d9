"""Reads as much of Lark's notation as OpenAI's custom tools use: rules, terminals, %ignore and %import common."""

import json
import re
from collections import deque
from dataclasses import dataclass, field

from ....common.errors import quoted
from .nodes import REPEATS, Characters, Lexeme, Name, Node, Repeat, choice, escaped, series, text_node
from .regex_reader import read_regex

_TOKEN = re.compile(
    r"""
    (?P<gap> [^\S\n]+ | (?: // | \# ) [^\n]* )
    | " (?: \\. | [^"\\\n] )* " i?
    | / (?: \\. | [^/\\\n] )+ / [a-z]*
    | \{ \d* ,? \d* \} | -> | \.\. | %?\w+ (?: -\w+ )* | \n | .
    """,
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_][\w-]*", re.ASCII)
_ENDS_OF_A_SERIES = ("\n", "|", ")", "]", "->")
_UNSIGNED_DECIMAL = r"[0-9]+\.[0-9]*|\.[0-9]+"
_UNSIGNED_FLOAT = rf"[0-9]+[eE][+-]?[0-9]+|({_UNSIGNED_DECIMAL})([eE][+-]?[0-9]+)?"
_COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[+-]?[0-9]+",
    "DECIMAL": _UNSIGNED_DECIMAL,
    "FLOAT": _UNSIGNED_FLOAT,
    "SIGNED_FLOAT": f"[+-]?({_UNSIGNED_FLOAT})",
    "NUMBER": f"[0-9]+|{_UNSIGNED_FLOAT}",
    "SIGNED_NUMBER": f"[+-]?([0-9]+|{_UNSIGNED_FLOAT})",
    "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[a-zA-Z_][a-zA-Z_0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(\r?\n)+",
    "SH_COMMENT": "#.*",
    "CPP_COMMENT": "//.*",
    "C_COMMENT": r"/\*([^*]|\*+[^*\/])*\*+/",
    "SQL_COMMENT": "--.*",
}


@dataclass
class Grammar:
    definitions: dict[str, Node] = field(default_factory=dict)  # Of rules and terminals, by name.
    ignored: list[Node] = field(default_factory=list)


def read_lark(text: str) -> Grammar:
    """Raises ValueError."""
    return _Reader(text).read()


class _Reader:
    def __init__(self, text: str) -> None:
        self._grammar, self._tokens = Grammar(), deque[str]()
        for token in (match[0] for match in _TOKEN.finditer(text + "\n") if not match["gap"]):
            while token == "|" and self._tokens and self._tokens[-1] == "\n":  # It continues the line before.
                self._tokens.pop()
            self._tokens.append(token)

    def read(self) -> Grammar:
        while self._tokens:
            if self._take("%ignore"):
                self._grammar.ignored.append(self._read_choice())
            elif self._take("%import"):
                self._read_import()
            elif self._tokens[0] != "\n":
                self._take("?", "!")  # These only shape Lark's tree.
                name = self._read_name()
                self._expect(":")
                self._define(name, self._read_choice())
            self._expect("\n")
        return self._grammar

    def _read_import(self) -> None:
        self._expect("common")
        if self._take("."):
            name = self._read_name()
            self._import(name, self._read_name() if self._take("->") else name)
            return
        self._expect("(")
        while not self._take(")"):
            self._import(name := self._read_name(), name)
            self._take(",")

    def _import(self, name: str, alias: str) -> None:
        if name not in _COMMON:
            raise ValueError(f"common has no {quoted(name)}")
        self._define(alias, Lexeme(read_regex(_COMMON[name], "")))

    def _define(self, name: str, node: Node) -> None:
        if self._grammar.definitions.setdefault(name, node) is not node:
            raise ValueError(f"{quoted(name)} is defined twice")

    def _read_choice(self) -> Node:
        options: list[Node] = []
        while not options or self._take("|"):
            items = []
            while self._tokens[0] not in _ENDS_OF_A_SERIES:
                items.append(self._read_repeats(self._read_item()))
            options.append(series(items))
            if self._take("->"):
                self._read_name()
        return choice(options)

    def _read_item(self) -> Node:
        if opener := self._take("(", "["):
            inner = self._read_choice()
            self._expect(")" if opener == "(" else "]")
            return inner if opener == "(" else Repeat(inner, 0, 1)
        if (token := self._tokens[0]).startswith("/") and token != "/":
            regex, _, flags = self._tokens.popleft()[1:].rpartition("/")
            return Lexeme(read_regex(regex, flags))
        if not token.startswith('"'):
            return Name(self._read_name())
        text = self._read_string()
        if not self._take(".."):
            return Lexeme(text_node(text, token.endswith("i")))
        if len(text) != 1 or len(last := self._read_string()) != 1:
            raise ValueError("each end of a range must be one character")
        return Lexeme(Characters(f"{escaped(text)}-{escaped(last)}"))

    def _read_repeats(self, item: Node) -> Node:
        if sign := self._take(*REPEATS):
            return Repeat(item, *REPEATS[sign])
        if self._take("~"):
            least = self._read_count()
            return Repeat(item, least, self._read_count() if self._take("..") else least)
        if self._tokens[0].startswith("{") and self._tokens[0] != "{":
            low, comma, high = self._tokens.popleft()[1:-1].partition(",")
            return Repeat(item, int(low or 0), int(high) if high else None if comma else int(low or 0))
        return item

    def _read_string(self) -> str:
        if not self._tokens[0].startswith('"') or self._tokens[0] == '"':
            raise self._unexpected("a whole string")
        token = self._tokens.popleft().removesuffix("i")
        as_json = re.sub(r"\\(x)|\\.", lambda escape: r"\u00" if escape[1] else escape[0], token)
        return str(json.loads(as_json, strict=False)).encode().decode()

    def _read_name(self) -> str:
        if not _NAME.fullmatch(self._tokens[0]):
            raise self._unexpected("a name")
        return self._tokens.popleft()

    def _read_count(self) -> int:
        if not self._tokens[0].isdecimal():
            raise self._unexpected("a number")
        return int(self._tokens.popleft())

    def _take(self, *tokens: str) -> str:
        return self._tokens.popleft() if self._tokens[0] in tokens else ""

    def _expect(self, token: str) -> None:
        if not self._take(token):
            raise self._unexpected(quoted(token))

    def _unexpected(self, wanted: str) -> ValueError:
        return ValueError(f"it has {quoted(self._tokens[0])} where {wanted} must be")
