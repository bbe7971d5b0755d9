"""Checks grammars in child processes.

llguidance releases the GIL, but nothing can interrupt it, and a long chain of rules or of $refs overflows its stack.
"""

import contextlib
import functools
import json
import queue
import re
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...common.errors import Failure, RequestError, brief
from ...protocol.grammar_pb2 import TokenBytes
from .lark import USERS_GRAMMAR
from .loosening import Leniency

MAX_CPU_SECONDS = 5.0
MAX_MEBIBYTES = 512
_PROCESSES = 3
_CACHED_GRAMMARS = 128
_PLACE = re.compile(r"(?:at )?(\d+)\(\d+\): ")
_QUOTED_LINES = re.compile(r"\n *\d+ \|.*", re.DOTALL)
_OPTION_ADVICE = re.compile(r"\. Enable 'coerce_one_of'.*")  # A client cannot set llguidance's options.


@dataclass(frozen=True)
class UncheckedGrammar:
    lark: str
    users_grammar: str  # In Lark or GBNF, if `lark` refers to one.
    field: str  # The request field that an error names, unless the error is in a line of `line_fields`.
    line_fields: Mapping[int, str]
    leniencies: Mapping[str, Leniency]  # For each rule that is a JSON schema.


class GrammarChecker:
    """Safe to use from several threads. A process starts only when all the others are busy."""

    def __init__(
        self, token_bytes: Callable[[], TokenBytes], eos: int | None, seconds: float = MAX_CPU_SECONDS
    ) -> None:
        self._token_bytes, self._eos, self._seconds = token_bytes, eos, seconds
        self._idle = queue.LifoQueue[subprocess.Popen[bytes] | None]()
        for _ in range(_PROCESSES):
            self._idle.put(None)
        self._verdict = functools.lru_cache(_CACHED_GRAMMARS)(self._ask)

    def check(self, unchecked: UncheckedGrammar) -> str:
        """Return the grammar as a worker takes it."""
        grammar, fault = self._verdict(unchecked.lark, unchecked.users_grammar, tuple(unchecked.leniencies.items()))
        if not fault:
            return grammar
        field, fault = (
            unchecked.field,
            _OPTION_ADVICE.sub(" if their branches may overlap", _QUOTED_LINES.sub("", fault)),
        )
        if not unchecked.users_grammar and (place := _PLACE.match(fault)):  # Our line numbers would only confuse.
            field, fault = unchecked.line_fields.get(int(place[1]), field), fault[place.end() :]
        raise RequestError(field, f"it cannot be enforced: {brief(ValueError(fault))}")

    def _ask(self, lark: str, users_grammar: str, leniencies: tuple[tuple[str, Leniency], ...]) -> tuple[str, str]:
        others = {USERS_GRAMMAR: users_grammar} if users_grammar else {}
        process = self._idle.get()
        try:
            if process is None or process.poll() is not None:
                process = self._start()
            if reply := _exchange(process, [lark, others, dict(leniencies)]):
                grammar, fault = json.loads(reply)
                return grammar, fault
            match -process.wait():
                case signal.SIGPROF:
                    return "", f"it takes more than {self._seconds:g} s to compile, or to follow for a few tokens"
                case signal.SIGSEGV | signal.SIGBUS | signal.SIGABRT:
                    return "", f"its rules are nested too deeply, or it takes more than {MAX_MEBIBYTES} MiB to compile"
            raise _lost(process)
        finally:
            self._idle.put(process)

    def _start(self) -> subprocess.Popen[bytes]:
        command = [sys.executable, "-P", "-m", f"{__package__}.checking_process"]
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        token_bytes = self._token_bytes()
        tokens = [token.hex() for token in token_bytes.tokens]
        if not _exchange(process, [tokens, list(token_bytes.special_ids), self._eos, self._seconds, MAX_MEBIBYTES]):
            raise _lost(process)
        return process


def _exchange(process: subprocess.Popen[bytes], message: object) -> bytes:
    """Return the process's reply, which is empty if it has died."""
    assert process.stdin and process.stdout
    with contextlib.suppress(BrokenPipeError):
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()
    line = process.stdout.readline()
    return line if line.endswith(b"\n") else b""


def _lost(process: subprocess.Popen[bytes]) -> RequestError:
    return RequestError("", f"the process that checks grammars ended with status {process.wait()}", Failure.INTERNAL)
