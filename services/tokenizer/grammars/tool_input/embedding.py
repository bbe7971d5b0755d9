r"""Rewrites a grammar for a text into one for that text as a call has it: in a JSON string, or raw before an end tag.

Two things change. In JSON, a character such as a newline is written as its escape.

And llguidance's lexer never backs up: a lexeme goes on for as long as the next byte fits it. In `/.*/ "\n"`, the first
lexeme would take the newline's backslash for the start of `\"`, and the line could never end. It would likewise
swallow an end tag. So a lexeme that could go on with such a special character is cut into several, before each one.
"""

import functools
import json
from collections.abc import Mapping
from typing import Any

from ....common.errors import quoted
from .lark_reader import Grammar, read_lark
from .nodes import Characters, Choice, Lexeme, Name, Node, Repeat, Series, Text, escaped

# From each special character to the way that it is written.
Specials = Mapping[str, str]
JSON_ESCAPES: Specials = {char: json.dumps(char)[1:-1] for char in ('"', "\\", *map(chr, range(32)))}
_ASCII = 128


def embed(grammar: str, name: str, specials: Specials) -> list[str]:
    """Return lines of Lark, in which the rule `name` starts. Their other names begin with it. Raises ValueError."""
    try:
        return _Writer(read_lark(grammar), name, specials).lines()
    except RecursionError:
        raise ValueError("it is nested too deeply, or a terminal refers to itself") from None


class _Writer:
    def __init__(self, grammar: Grammar, name: str, specials: Specials) -> None:
        self._grammar, self._name, self._specials = grammar, name, specials
        self._rules = {each: f"{name}_{n}" for n, each in enumerate(grammar.definitions) if not each.isupper()}
        self._parts: dict[tuple[str, bool], str] = {}  # Each name, by its body and whether it is a terminal.
        self._skip = f" {name}_skip" if grammar.ignored else ""
        # Terminals may share parts, so each part is looked at and written only once.
        self._whole, self._cut = functools.cache(self._write_whole), functools.cache(self._write_cut)
        self._is_open = functools.cache(self._find_if_open)
        self._starts_special = functools.cache(self._find_if_starts_special)
        self._may_be_empty = functools.cache(self._find_if_may_be_empty)

    def lines(self) -> list[str]:
        if "start" not in self._rules:
            raise ValueError('it has no "start:" rule')
        rules = [f"{self._name}:{self._skip} {self._rules['start']}"]
        rules += [f"{own}: {self._rule(self._grammar.definitions[name])}" for name, own in self._rules.items()]
        if self._skip:  # With %ignore itself, the ignored text could also come inside a lexeme that was cut.
            rules.append(f"{self._skip.strip()}: ({' | '.join(map(self._cut, self._grammar.ignored))})*")
        return rules + [f"{name}: {body}" for (body, _), name in self._parts.items()]

    def _rule(self, node: Node) -> str:
        match node:
            case Series(items):
                return " ".join(map(self._rule, items)) or '""'
            case Choice(options):
                return f"({' | '.join(map(self._rule, options))})"
            case Repeat():
                return _repeated(self._rule(node.item), node)
            case Name(name) if name in self._rules:
                return self._rules[name]
        return self._cut(node) + self._skip

    def _write_cut(self, node: Node) -> str:
        """A rule's expression for a terminal, in lexemes of which none can go on with a special character."""
        if not self._is_open(node := self._resolved(node)):
            return self._whole(node)
        match node:
            case Series(items):
                first = next(index for index in self._last_places(items) if self._is_open(items[index]))
                body = " ".join([self._whole(Series(items[:first]))] * bool(first) + [*map(self._cut, items[first:])])
            case Choice(options):
                body = " | ".join(map(self._cut, options))
            case Repeat(item, least, None) if isinstance(characters := self._resolved(item), Characters):
                body = self._runs(characters, least)
            case Repeat():
                body = _repeated(self._cut(node.item), node)
        return self._define(body, is_terminal=False)

    def _runs(self, characters: Characters, least: int) -> str:
        """At least that many characters, in runs that each start at a special one."""
        plain = self._plain(characters)
        first = self._define(f"{self._whole(characters)}{{{max(least, 1)}}} {plain}*")
        later = self._define(f"({' | '.join(self._special(characters))}) {plain}*")
        return f"({first} {later}*){'?' * (not least)}"

    def _write_whole(self, node: Node) -> str:
        """The name of a terminal that is the node as one lexeme."""
        match node := self._resolved(node):
            case Text(text):
                body = json.dumps("".join(self._specials.get(char, char) for char in text), ensure_ascii=False)
            case Characters():
                body = " | ".join([self._plain(node), *self._special(node)])
            case Series(items):
                body = " ".join(map(self._whole, items)) or '""'
            case Choice(options):
                body = " | ".join(map(self._whole, options))
            case Repeat():
                body = _repeated(self._whole(node.item), node)
        return self._define(body)

    def _plain(self, characters: Characters) -> str:
        others = f"&&[^{''.join(map(escaped, self._specials))}]" if self._specials else ""
        return _regex(f"[{characters.members}]{others}", characters.ignores_case)

    def _special(self, characters: Characters) -> list[str]:
        members = _ascii_members(characters.members, characters.ignores_case)
        return [json.dumps(written) for char, written in self._specials.items() if char in members]

    def _find_if_open(self, node: Node) -> bool:
        """Whether a whole match of it can go on with a special character."""
        match self._resolved(node):
            case Series(items):
                return any(self._is_open(items[index]) for index in self._last_places(items))
            case Choice(options):
                return any(map(self._is_open, options))
            case Repeat(item, least, most):
                return (least != most and self._starts_special(item)) or self._is_open(item)
        return False

    def _find_if_starts_special(self, node: Node) -> bool:
        match node := self._resolved(node):
            case Text(text):
                return text[:1] in self._specials
            case Characters():
                return bool(self._special(node))
            case Series(items):
                return any(self._starts_special(items[-1 - index]) for index in self._last_places(items[::-1]))
            case Choice(options):
                return any(map(self._starts_special, options))
            case Repeat(item):
                return self._starts_special(item)

    def _find_if_may_be_empty(self, node: Node) -> bool:
        match self._resolved(node):
            case Text(text):
                return not text
            case Series(items):
                return all(map(self._may_be_empty, items))
            case Choice(options):
                return any(map(self._may_be_empty, options))
            case Repeat(item, least):
                return not least or self._may_be_empty(item)
        return False

    def _last_places(self, items: list[Node]) -> range:
        """The indexes of the items that a match of them all may end in."""
        needed = (index for index in reversed(range(len(items))) if not self._may_be_empty(items[index]))
        return range(next(needed, 0), len(items))

    def _resolved(self, node: Node) -> Text | Characters | Series | Choice | Repeat:
        if isinstance(node, Lexeme):
            return self._resolved(node.content)
        if not isinstance(node, Name):
            return node
        if node.name not in self._grammar.definitions:
            raise ValueError(f"{quoted(node.name)} is not defined")
        if not node.is_terminal:
            raise ValueError(f"a terminal, or what is ignored, cannot refer to the rule {quoted(node.name)}")
        return self._resolved(self._grammar.definitions[node.name])

    def _define(self, body: str, is_terminal: bool = True) -> str:
        name = f"{self._name}_part{len(self._parts)}"
        return self._parts.setdefault((body, is_terminal), name.upper() if is_terminal else name)


def _repeated(expression: str, repeat: Repeat) -> str:
    if repeat.most is not None and repeat.most < repeat.least:
        raise ValueError(f"something must come at least {repeat.least} times, and at most {repeat.most}")
    return '""' if repeat.most == 0 else f"({expression}){{{repeat.least},{repeat.most or ''}}}"


def _regex(members: str, ignores_case: bool) -> str:
    return f"/[{members}]/{'i' * ignores_case}"


@functools.lru_cache(1024)
def _ascii_members(members: str, ignores_case: bool) -> frozenset[str]:
    """Only llguidance knows what its classes mean, so it is asked which first bytes fit."""
    from llguidance import LLMatcher

    within_ascii = _regex(f"[{members}]&&[\\x00-\\x7f]", ignores_case)
    matcher = LLMatcher(_byte_tokenizer(), f'start: {within_ascii} | "é"', log_level=0)
    if matcher.is_error():
        raise ValueError(f"{quoted(members)} is not a class of characters, in the syntax of Rust's regexes")
    return frozenset(chr(code) for code, is_allowed in enumerate(matcher.compute_logit_bias()[:_ASCII]) if is_allowed)


@functools.cache
def _byte_tokenizer() -> Any:
    from llguidance import LLTokenizer

    return LLTokenizer("byte")
