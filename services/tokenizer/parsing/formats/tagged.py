"""Calls with a tag for each argument, as in <invoke name="f"><parameter name="k">v</parameter></invoke>.

Strings are written raw and the rest as JSON, so only the schema tells 12 from "12". Nothing is escaped either, so only
what follows a closing tag tells whether it ends a value or is part of it.
"""

import re
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from ...grammars.lark import Lark
from ...messages.json_text import dump, kind_of
from ..calls import Calls
from ..reader import Malformed, Reader, Reading, Sink, tags_in
from .base import Call, CallFormat, Function, Inexpressible
from .literals import PYTHON_WORDS, as_json, string_part
from .parameters import Parameters, raw_string_grammar

_NAME = re.compile(r"[^<>\n]*")
_KEY = r"[^\s<>\"']([^<>\n]*[^\s<>\"'])?"
_IS_STRING = re.compile(r'string="(true|false)"?\Z')


class Element(NamedTuple):
    """An element is written as `open`, its name, `after_name`, what it holds, and `close`."""

    open: str
    after_name: str
    close: str

    @property
    def start(self) -> str:
        """What a parser looks for. A model may leave the name's quotes out."""
        return self.open.removesuffix('"')


class Tagged(CallFormat):
    def __init__(
        self,
        block: tuple[str, str] | None,
        call: Element,
        argument: Element,
        *,
        gap: str = "\n",
        padding: str = "",
        block_per_call: bool = False,
        tokens: tuple[str, ...] = (),
        is_pythons: bool = False,
        marks_strings: bool = False,
        may_omit_close: bool = False,
    ) -> None:
        """`block` is the tags around the calls. `gap` stands between elements, and `padding` on both sides of a value.

        `tokens` are the special tokens in the elements' tags. `is_pythons`: the template writes True, False and None.
        `marks_strings`: an argument's tag says string="true" or string="false".
        `may_omit_close`: the models sometimes leave out an argument's closing tag.
        """
        self.opener, self._closer = block or (call.open, "")
        self._call, self._argument = call if block else call._replace(open=""), argument
        self._gap, self._padding, self._shares_block = gap, padding, bool(block) and not block_per_call
        self._is_pythons, self._marks_strings = is_pythons, marks_strings
        self._ending_lines = ("\n" + argument.start, "\n" + call.close) if may_omit_close else ()
        self.markers = (*tags_in(self.opener, self._closer), *tokens)
        self.inner_opener = call.start if block_per_call else ""
        # Under a grammar a value ends at this. Where the closing tag is plain text, the next tag must be seen to start,
        # so that a value can still quote that tag.
        self._next = "" if tokens else gap + "<"
        self._forced_end = padding + argument.close + self._next

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from self._read_call(reader, calls)
        while self._closer and not (yield from reader.take_word(self._closer)):
            yield from self._read_call(reader, calls)

    def read_unopened(self, reader: Reader, calls: Calls) -> Reading[None]:
        """Only a known name tells a call from other text."""
        yield from reader.expect(self._call.start)
        if (yield from reader.look_ahead(_read_name(reader))) not in calls.tools:
            raise Malformed
        yield from self._read_named_call(reader, calls)
        yield from reader.take_word(self._closer)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        call = lark.rule(" | ".join(self._call_grammar(lark, function) for function in functions))
        if not self._closer:
            return self.repeated(lark, call, self._gap, several)
        gap = lark.marker(self._gap)
        block = lark.rule(f"{gap} ({call} {gap}){'+' * (several and self._shares_block)} {lark.marker(self._closer)}")
        return self.repeated(lark, block, self._gap, several and not self._shares_block)

    def write(self, calls: Sequence[Call]) -> str:
        texts = [self._write_call(*call) for call in calls]
        if not self._closer:
            return self._gap.join(self.opener + text for text in texts)
        blocks = [texts] if self._shares_block else [[text] for text in texts]
        return self._gap.join(line for block in blocks for line in (self.opener, *block, self._closer))

    def _write_call(self, name: str, arguments: dict[str, Any]) -> str:
        lines = [self._call.open + name + self._call.after_name]
        for key, value in arguments.items():
            is_string = isinstance(value, str)
            text = value if is_string else dump(value)
            lines.append(self._argument_head(key, is_string) + text + self._padding + self._argument.close)
        return self._gap.join([*lines, self._call.close])

    def _argument_head(self, key: str, is_string: bool) -> str:
        mark = f'" string="{dump(is_string)}' if self._marks_strings else ""
        return self._argument.open + key + mark + self._argument.after_name + self._padding

    def _read_call(self, reader: Reader, calls: Calls) -> Reading[None]:
        yield from reader.expect(self._call.start)
        yield from self._read_named_call(reader, calls)

    def _read_named_call(self, reader: Reader, calls: Calls) -> Reading[None]:
        name = yield from _read_name_through(reader, self._call)
        if not self._call.after_name:  # Then only the next tag tells a name from a sentence.
            yield from reader.look_ahead(self._expect_argument_or_end(reader))
            if " " in name and name not in calls.tools:
                raise Malformed
        parameters = Parameters.of(calls, name)
        reader.commit()
        calls.open(name)
        calls.add("{")
        comma, awaited = "", set(parameters.schemas)
        while not (yield from reader.take_word(self._call.close)):
            yield from self._read_argument(reader, calls, parameters, awaited, comma)
            comma = ", "
        reader.commit()
        calls.add("}")
        calls.close()

    def _expect_argument_or_end(self, reader: Reader) -> Reading[None]:
        if not (yield from reader.take_word(self._argument.start)):
            yield from reader.expect(self._call.close)

    def _read_argument(
        self, reader: Reader, calls: Calls, parameters: Parameters, awaited: set[str], comma: str
    ) -> Reading[None]:
        """`awaited` are the tool's parameters that the call has not given yet. This one is taken out."""
        yield from reader.expect(self._argument.start)
        key, mark = _key_and_mark((yield from _read_name_through(reader, self._argument)))
        awaited.discard(key)
        if parameters.is_forced or not (yield from reader.look_ahead(self._starts_next_part(reader, awaited))):
            yield from reader.take(self._padding)
        head, kinds = f"{comma}{dump(key)}: ", parameters.kinds(key)
        if mark == "false":
            kinds = set()
        elif mark == "true" and (not kinds or "string" in kinds):
            kinds = {"string"}
        keys = None if parameters.is_forced else parameters.schemas
        if parameters.is_forced and not parameters.raw_forms(parameters.schemas.get(key), self._forced_end):
            value = yield from reader.json_value()
            if not kind_of(value := PYTHON_WORDS.get(value, value)):
                raise Malformed
        elif kinds <= {"string"} and mark != "false":
            reader.commit()
            calls.add(head + '"')
            yield from self._read_raw(reader, keys, awaited, lambda text: calls.add(string_part(text)))
            head, value = "", '"'
        else:
            text = yield from reader.text_of(self._read_raw(reader, keys, awaited))
            is_none = self._is_pythons and text == "None" and "null" in kinds
            value = "null" if is_none else as_json(text, kinds)
        if parameters.is_forced or not (yield from reader.look_ahead(self._starts_next_part(reader, awaited))):
            yield from reader.expect(self._argument.close)
        reader.commit()
        calls.add(head + value)

    def _read_raw(
        self, reader: Reader, keys: Container[str] | None, awaited: Container[str], sink: Sink | None = None
    ) -> Reading[None]:
        """Up to the tag that ends a value. `keys` are the tool's parameters, or None if a grammar holds the call."""
        if keys is None:
            yield from self._read_forced(reader, sink)
            return
        start, close = self._argument.start, self._argument.close
        has_own_tag = may_have_ended = False
        while marker := (yield from reader.find((self._padding + close, close, start, *self._ending_lines), sink)):
            if marker in self._ending_lines:
                if not may_have_ended and (yield from reader.look_ahead(self._starts_next_part(reader, awaited))):
                    return
                yield from reader.take("\n")
                continue
            if marker != start and (yield from reader.look_ahead(self._ends_value(reader, keys, has_own_tag))):
                return
            yield from reader.take(marker)
            if marker == start and may_have_ended and (yield from reader.look_ahead(_read_key(reader))) in keys:
                raise Malformed  # Something stood between two parameters. The first must not swallow the second.
            has_own_tag, may_have_ended = marker == start, marker != start and not has_own_tag

    def _starts_next_part(self, reader: Reader, awaited: Container[str]) -> Reading[bool]:
        """Whether a new line opens an awaited parameter or ends the call, and so ends a value that was not closed."""
        if not (self._ending_lines and (yield from reader.take("\n"))):
            return False
        if (yield from reader.take(self._argument.start)):
            return (yield from _read_key(reader)) in awaited and (yield from reader.take(self._argument.after_name))
        return (yield from reader.take(self._call.close)) and (yield from reader.take_word(self._closer))

    def _read_forced(self, reader: Reader, sink: Sink | None) -> Reading[None]:
        end = self._padding + self._argument.close
        while (yield from reader.find((end,), sink)) and not (yield from reader.faces(self._forced_end)):
            yield from reader.take(end)

    def _ends_value(self, reader: Reader, keys: Container[str], has_own_tag: bool) -> Reading[bool]:
        """`has_own_tag`: the value has opened an argument's tag, as XML may, so the next one may also be its own."""
        yield from reader.take_word(self._argument.close)
        yield from reader.spaces()
        if has_own_tag and (yield from reader.take(self._argument.start)):
            return (yield from _read_key(reader)) in keys
        for tag in (self._argument.start, self._call.close, self._closer):
            if tag and (yield from reader.faces(tag)):
                return True
        return False

    def _call_grammar(self, lark: Lark, function: Function) -> str:
        """The lexer never backs up, so each part takes the start of the next tag, by which a value is seen to end."""
        if function.schema is None:
            members = [f"({self._any_argument_grammar(lark)})*"]
        elif (parameters := Parameters(function.schema)).are_independent(_KEY):
            members = [
                f"({self._argument_grammar(lark, parameters, key, function)}){'?' * (not parameters.is_required(key))}"
                for key in parameters.schemas
            ]
        else:
            raise Inexpressible(function)
        head = self._call.open + function.name + self._call.after_name + self._next
        return " ".join([lark.marker(head), *members, self._following(lark, self._call.close)])

    def _following(self, lark: Lark, tag: str) -> str:
        return lark.marker((self._gap + tag).removeprefix(self._next))

    def _any_argument_grammar(self, lark: Lark) -> str:
        marks = dict.fromkeys(self._argument_head("", each).removeprefix(self._argument.open) for each in (True, False))
        after_key = " | ".join(map(lark.marker, marks))
        value = lark.value_through(self._forced_end)
        return rf"{self._following(lark, self._argument.open)} /[\w.-]+/ ({after_key}) {value}"

    def _argument_grammar(self, lark: Lark, parameters: Parameters, key: str, function: Function) -> str:
        as_string, as_other = (self._following(lark, self._argument_head(key, each)) for each in (True, False))
        schema, end = parameters.schemas[key], self._forced_end
        if forms := parameters.raw_forms(schema, end):
            return " | ".join(
                f"{as_other} {lark.marker('null' + end)}"
                if form.get("type") == "null"
                else f"{as_string} {raw_string_grammar(lark, form, end)}"
                for form in forms
            )
        value = parameters.python_grammar if self._is_pythons else parameters.json_grammar
        return f"{as_other} {value(lark, schema, function)} {lark.marker(end)}"


def _read_name(reader: Reader) -> Reading[str]:
    return (yield from reader.run(_NAME)).strip().strip("\"'")


def _read_key(reader: Reader) -> Reading[str]:
    return _key_and_mark((yield from _read_name(reader)))[0]


def _read_name_through(reader: Reader, element: Element) -> Reading[str]:
    if not (name := (yield from _read_name(reader))):
        raise Malformed
    yield from reader.expect_tags(element.after_name.removeprefix('"'))
    return name


def _key_and_mark(name: str) -> tuple[str, str]:
    """Split off what an attribute after the name says of whether the value is a string."""
    mark = _IS_STRING.search(name)
    return (name[: mark.start()].strip().strip("\"'"), mark[1]) if mark else (name, "")
