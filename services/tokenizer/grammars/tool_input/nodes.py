"""The expressions of a grammar, whether they were written in Lark's notation or in a regex."""

from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True, eq=False)
class Text:
    text: str


@dataclass(frozen=True, eq=False)
class Characters:
    """Any one character of a class."""

    members: str  # What stands between the brackets, in the syntax of Rust's regexes.
    ignores_case: bool = False


@dataclass(frozen=True, eq=False)
class Series:
    items: "list[Node]"


@dataclass(frozen=True, eq=False)
class Choice:
    options: "list[Node]"


@dataclass(frozen=True, eq=False)
class Repeat:
    item: "Node"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Lexeme:
    """A string or a regex in Lark's notation. Nothing that the grammar ignores may come inside it."""

    content: "Node"


@dataclass(frozen=True, eq=False)
class Name:
    name: str

    @property
    def is_terminal(self) -> bool:
        return self.name.isupper()


Node: TypeAlias = Text | Characters | Series | Choice | Repeat | Lexeme | Name

REPEATS = {"?": (0, 1), "*": (0, None), "+": (1, None)}


def escaped(char: str) -> str:
    return f"\\x{{{ord(char):x}}}"


def text_node(text: str, ignores_case: bool) -> Node:
    return series([Characters(escaped(char), True) for char in text]) if ignores_case else Text(text)


def series(items: list[Node]) -> Node:
    return items[0] if len(items) == 1 else Series(items)


def choice(options: list[Node]) -> Node:
    """Single characters are merged into one class, whose runs are far quicker to follow."""
    if len(options) == 1:
        return options[0]
    members = []
    for option in options:
        match option.content if isinstance(option, Lexeme) else option:
            case Text(text) if len(text) == 1:
                members.append(escaped(text))
            case Characters(own, ignores_case=False):
                members.append(f"[{own}]")
            case _:
                return Choice(options)
    merged = Characters("".join(members))
    return Lexeme(merged) if isinstance(options[0], Lexeme) else merged
