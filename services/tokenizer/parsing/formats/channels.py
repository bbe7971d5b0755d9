"""Answers that are a series of messages, whose headers say which is reasoning, which content and which a call.

gpt-oss writes them in OpenAI's harmony format:

    <|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary to=functions.f<|message|>{}<|call|>

The prompt ends with <|start|>assistant, so the first message lacks that.
"""

import re
from collections.abc import Container, Sequence
from typing import NamedTuple

from ...grammars.lark import ANY_TEXT, Lark
from ...messages.json_text import dump
from ..calls import Calls
from ..reader import Malformed, Reader, Reading, Sink, tags_in
from .base import Call, CallFormat, Function
from .json_calls import arguments_grammar

START, ROLE, MESSAGE = "<|start|>", "assistant", "<|message|>"
_CHANNEL, _CONSTRAIN, _TO = "<|channel|>", "<|constrain|>", " to="
_WORDS, _CHANNEL_NAME = re.compile(r"[\w .:=/@#+-]*"), re.compile(r"\A[a-z]*")


class Header(NamedTuple):
    is_reasoning: bool = False
    function: str = ""  # The one that the message calls.
    words: str = ""  # What follows the role or the channel's name, if the answer ends with no <|message|>.


class Channels(CallFormat):
    def __init__(
        self,
        *,
        reasoning: str,
        answer: str,
        preamble: str,
        call_headers: tuple[str, ...],
        end: str,
        stops: tuple[str, ...],
        namespace: str = "",
        body: CallFormat | None = None,
    ) -> None:
        """The first four are headers, between the role and <|message|>. `preamble` is for text before a call.

        A call's header has NAME in it, which stands for `namespace` and the function's name. Its message is in the
        format `body`, or else holds the arguments as JSON. `end` ends a message that another follows.
        """
        self.reasoning, self.answer, self.end, self.stops = reasoning, answer, end, stops
        self._preamble, self._call_headers, self._namespace, self._body = preamble, call_headers, namespace, body
        self.next_message = end + START + ROLE
        self.markers = tags_in(START, MESSAGE, *call_headers, end, *stops) + (body.markers if body else ())

    def read_header(self, reader: Reader, tools: Container[str]) -> Reading[Header | None]:
        """None if no header comes next. One that the answer's end cuts short is read too."""
        if (yield from reader.take(START)):
            yield from reader.take(ROLE)
        elif not ((yield from reader.faces(_CHANNEL)) or (yield from reader.faces(_TO))):
            return None
        fields = [(yield from reader.run(_WORDS))]
        while (yield from reader.take(_CHANNEL)) or (yield from reader.take(_CONSTRAIN)):
            fields.append((yield from reader.run(_WORDS)))
        if not (is_whole := (yield from reader.take(MESSAGE))) and (yield from reader.peek()):
            return None
        reader.commit()
        if is_whole or any("to=" in field for field in fields):
            return self._header_of(fields, tools)
        words = _CHANNEL_NAME.sub("", fields[-1]) if len(fields) > 1 else fields[0]
        return self._header_of([*fields[:-1], fields[-1].removesuffix(words)], tools)._replace(words=words.lstrip())

    def read_text(self, reader: Reader, sink: Sink) -> Reading[bool]:
        """Read to the end of the message, and return whether another follows."""
        while marker := (yield from reader.find((self.end, *self.stops), sink)):
            yield from reader.take(marker)
            if (yield from reader.faces(START)) or (yield from reader.faces(_CHANNEL)):
                reader.commit()
                return bool((yield from reader.peek()))
        return False

    def read_call(self, reader: Reader, calls: Calls, name: str) -> Reading[None]:
        if self._body:
            yield from reader.expect(self._body.opener)
            yield from self._body.read(reader, calls)
        else:
            yield from calls.read_arguments(reader, name)

    def read(self, reader: Reader, calls: Calls) -> Reading[None]:
        header = yield from self.read_header(reader, calls.tools)
        if not (header and header.function):
            raise Malformed
        yield from self.read_call(reader, calls, header.function)

    def grammar(self, lark: Lark, functions: Sequence[Function], several: bool) -> str:
        """In harmony a call ends the answer, so there is only one."""
        call = lark.rule(" | ".join(self._call_grammar(lark, function) for function in functions))
        return f"{call} ({lark.marker(self.next_message)} {call})*" if several and self._body else call

    def text_or_calls(self, lark: Lark, calls: str) -> str:
        preamble = self.message_grammar(lark, self._preamble)
        return f"{lark.marker(self.answer + MESSAGE)} {lark.terminal(ANY_TEXT)} | ({preamble})? {calls}"

    def message_grammar(self, lark: Lark, header: str) -> str:
        """An expression for a message of any text, up to the header of the next."""
        return f"{lark.marker(header + MESSAGE)} {lark.text_through(self.next_message)}"

    def write(self, calls: Sequence[Call]) -> str:
        return self.next_message.join(
            self._call_header(self._call_headers[0], name)
            + (self._body.write([(name, arguments)]) if self._body else dump(arguments))
            for name, arguments in calls
        )

    def _call_header(self, header: str, name: str) -> str:
        return header.replace("NAME", self._namespace + name) + MESSAGE

    def _call_grammar(self, lark: Lark, function: Function) -> str:
        headers = " | ".join(lark.marker(self._call_header(each, function.name)) for each in self._call_headers)
        if self._body:
            return f"({headers}) {self._body.only_calls(lark, self._body.grammar(lark, [function], False))}"
        return f"({headers}) {arguments_grammar(lark, function)}"

    def _header_of(self, fields: list[str], tools: Container[str]) -> Header:
        """The recipient may come before the channel or after it, and the type of the content may follow either."""
        recipient = next((field.partition("to=")[2].strip() for field in fields if "to=" in field), "")
        if (name := recipient.removeprefix(self._namespace)) in tools:
            return Header(function=name)
        is_speech = not recipient or _TO + recipient in (self.reasoning, self.answer, self._preamble)
        name = name.removesuffix(" json").removesuffix(" code")
        if not is_speech and (name in tools or recipient.startswith(self._namespace)):
            return Header(function=name)
        return Header(self.reasoning.removeprefix(_CHANNEL).strip() in " ".join(fields).split())
