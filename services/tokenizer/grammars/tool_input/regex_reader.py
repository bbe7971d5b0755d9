"""Reads the structure of a regex in Rust's syntax. What is inside a class is left for llguidance to read."""

import re
from collections import deque

from .nodes import REPEATS, Characters, Node, Repeat, choice, series, text_node

_TOKEN = re.compile(
    r"""
    \[ \^? \]? (?: \\. | \[ (?: \\. | [^\]\\] )* \] | [^\[\]\\] )* \]  # A class, which may hold others.
    | \\ (?: [xuUpP] \{ [^{}]* \} | x.. | u.{4} | U.{8} | [pP]. | . )
    | \( \? (?: P? <\w+> | [a-zA-Z-]* [:)] )
    | (?: [?*+] | \{ \d+ (?: ,\d* )? \} ) \??
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_REPEAT = re.compile(r"([?*+])\??|\{(\d+)(,?)(\d*)\}\??")
_FLAGS = re.compile(r"\(\?([a-zA-Z]*)-?([a-zA-Z]*)[:)]")


def read_regex(regex: str, flags: str) -> Node:
    """Raises ValueError."""
    tokens = deque(_TOKEN.findall(regex))
    if tokens and tokens[0] == "^":  # A terminal is matched as a whole anyway.
        tokens.popleft()
    if tokens and tokens[-1] == "$":
        tokens.pop()
    node = _read_choice(tokens, _changed(set(), flags, ""))
    if tokens:
        raise ValueError("a regex has a ) that closes nothing")
    return node


def _read_choice(tokens: deque[str], flags: set[str]) -> Node:
    options: list[list[Node]] = [[]]
    while tokens and tokens[0] != ")":
        token, items = tokens.popleft(), options[-1]
        if token == "|":
            options.append([])
        elif repeat := _REPEAT.fullmatch(token):
            if not items:
                raise ValueError(f"a regex has a {token} with nothing to repeat, or a look-around")
            items[-1] = Repeat(items[-1], *_bounds(repeat))
        elif token.startswith("("):
            inner = _changed(flags, *change.groups()) if (change := _FLAGS.fullmatch(token)) else flags
            if token.endswith(")"):
                flags = inner
            else:
                items.append(_read_group(tokens, inner))
        else:
            items.append(_read_character(token, flags))
    return choice([series(items) for items in options])


def _read_group(tokens: deque[str], flags: set[str]) -> Node:
    group = _read_choice(tokens, flags)
    if not tokens:
        raise ValueError("a regex has a ( that is not closed")
    tokens.popleft()
    return group


def _read_character(token: str, flags: set[str]) -> Node:
    if token in ("^", "$", "[", "\\"):
        raise ValueError(f"a regex has a {token} where it cannot stand")
    if token == ".":
        return Characters(r"\s\S" if "s" in flags else r"^\n")
    if token.startswith("["):
        return Characters(token[1:-1], "i" in flags)
    if token.startswith("\\") and token[1].isalnum():
        return Characters(token, "i" in flags)
    return text_node(token[-1], "i" in flags)


def _bounds(repeat: re.Match[str]) -> tuple[int, int | None]:
    sign, least, comma, most = repeat.groups()
    return REPEATS[sign] if sign else (int(least), int(most) if most else None if comma else int(least))


def _changed(flags: set[str], added: str, removed: str) -> set[str]:
    if unknown := set(added) - set("imsu"):
        raise ValueError(f"a regex cannot have the flag {min(unknown)}")
    return flags.union(added).difference(removed)
