"""`tokenyard chat` and `tokenyard complete`."""

import asyncio
import contextlib
import io
import re
import sys
from collections.abc import Callable, Iterator

from ....common.errors import Diagnosis, encodable
from .client_settings import ChatSettings, PromptSettings, TargetSettings
from .connections import Prompt, connect

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(target: TargetSettings, settings: PromptSettings, conversation: ChatSettings) -> None:
    messages = [{"role": "system", "content": conversation.system_prompt}] if conversation.system_prompt else []

    def respond(line: str) -> None:
        question = {"role": "user", "content": line}
        answer = asyncio.run(_print_answer(target, settings, [*messages, question]))
        messages.extend([question, {"role": "assistant", "content": answer}])

    _converse(target, settings, respond)


def complete(target: TargetSettings, settings: PromptSettings) -> None:
    _converse(target, settings, lambda line: asyncio.run(_print_answer(target, settings, line)))


def _converse(target: TargetSettings, settings: PromptSettings, respond: Callable[[str], object]) -> None:
    if settings.quick is not None:
        respond(settings.quick)
        return
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # So that a bad byte fails its own line only.
    if not sys.stdin.isatty():
        for line in filter(str.strip, sys.stdin):
            respond(_checked(line.rstrip("\r\n")))
        return
    print(f"Talking to {asyncio.run(_model_of(target))!r}. Ctrl-C stops an answer, and Ctrl-D leaves.")
    for line in filter(str.strip, _typed_lines()):
        try:
            respond(_checked(line))
        except Diagnosis as diagnosis:  # The conversation so far is worth more than one failed turn.
            print(diagnosis, file=sys.stderr)
        except KeyboardInterrupt:
            print()


def _checked(line: str) -> str:
    if encodable(line) != line:
        raise Diagnosis(
            "cannot send a line",
            where="reading standard input",
            because=f"it is not {sys.stdin.encoding.upper()}",
            fix="convert the text, for example with iconv",
        )
    return line


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  It gives input() history and editing.
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print()


async def _model_of(target: TargetSettings) -> str:
    async with connect(target) as connection:
        return connection.model


async def _print_answer(target: TargetSettings, settings: PromptSettings, prompt: Prompt) -> str:
    wanted = {"max_tokens": settings.max_tokens, "temperature": settings.temperature, "seed": settings.seed}
    answer = ""
    async with connect(target) as connection:
        async for chunk in connection.stream(prompt, {k: v for k, v in wanted.items() if v is not None}):
            answer += chunk.text
            # A model's text must not steer the terminal.
            shown = _CONTROL.sub(lambda char: repr(char[0])[1:-1], chunk.text) if sys.stdout.isatty() else chunk.text
            print(shown, end="", flush=True)
    print()
    return answer
