"""The child of `GrammarChecker`. It answers each line of JSON with a line of JSON, until its input ends."""

import contextlib
import json
import re
import resource
import signal
import sys
import threading
from collections.abc import Callable

from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from .cost import LIMITS, Sampler, fault_of
from .keywords import Schema
from .loosening import Leniency, loosened

_JSON_RULE = ": %json "
_STACK_BYTES = 1 << 20  # Less than any thread of a worker has, so what passes here cannot crash one.
# llguidance takes these options of a rule, and leaves their work to the sampler.
_UNOBEYED = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[(?:[^\]\n]*,)? *(temperature|stop) *=", re.MULTILINE)
_LARKS_START = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*(\[[^\]\n]*\][ \t]*)?:(?!:=))", re.MULTILINE)

TryOut = Callable[[str], str]  # From a grammar to its fault, which is empty if it has none.


class _Tokens:
    """What `TokenizerWrapper` reads."""

    bos_token_id = None

    def __init__(self, tokens: list[bytes], special_ids: list[int], eos: int | None) -> None:
        self.tokens = tokens if eos is not None else [*tokens, b"<end>"]
        self.eos_token_id = len(tokens) if eos is None else eos
        self.special_token_ids = sorted({*special_ids, self.eos_token_id})
        self._byte_ids = {token[0]: index for index, token in enumerate(tokens) if len(token) == 1}

    def __call__(self, text: bytes) -> list[int]:
        return [self._byte_ids[byte] for byte in text if byte in self._byte_ids]


class _TimedCheck:
    """One request's grammars get `seconds` of processor time to compile, and as long again for their sample answers.

    The timer's signal ends the process.
    """

    def __init__(self, tokenizer: LLTokenizer, sampler: Sampler, seconds: float) -> None:
        self._tokenizer, self._sampler, self._other_seconds = tokenizer, sampler, seconds
        signal.setitimer(signal.ITIMER_PROF, seconds)

    def fault(self, grammar: str) -> str:
        matcher = LLMatcher(self._tokenizer, grammar, log_level=0, limits=LIMITS)
        if not matcher.is_error():
            matcher.compute_bitmask()
        if fault := fault_of(matcher):
            return "no text fits it" if fault.startswith("NoExtension") else fault
        self._switch_timers()
        fault = self._sampler.find_costly_mask(matcher)
        self._switch_timers()
        return fault

    def _switch_timers(self) -> None:
        self._other_seconds = signal.setitimer(signal.ITIMER_PROF, self._other_seconds)[0]


def _as_lark(grammar: str) -> str:
    """llguidance's own test misses Lark's `?start:`, and takes GBNF's `start ::=` for Lark."""
    return grammar if _LARKS_START.search(grammar) else gbnf_to_lark(grammar)


def _check(try_out: TryOut, lark: str, others: dict[str, str]) -> tuple[str, str]:
    """Return the grammar, or what is wrong with it."""
    try:
        parts = [{"name": name, "lark_grammar": _as_lark(text)} for name, text in others.items()]
    except Exception as error:  # It raises plain exceptions.
        return "", f'it has no "start:" rule, so it was read as GBNF: {error or type(error).__name__}'
    if option := _UNOBEYED.search("\n".join(part["lark_grammar"] for part in parts)):
        return "", f"a rule cannot have the option {option[1]}"
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})
    return grammar, try_out(grammar)


def _check_leniently(try_out: TryOut, lark: str, others: dict[str, str], leniencies: dict[str, int]) -> tuple[str, str]:
    """Most grammars pass as they are. In the rest, only the schemas that fail on their own are loosened."""
    grammar, fault = _check(try_out, lark, others)
    if not fault or not any(leniencies.values()):
        return grammar, fault
    lines = []
    for line in lark.split("\n"):
        name, _, schema = line.partition(_JSON_RULE)
        if leniency := leniencies.get(name):
            line = name + _JSON_RULE + _tightest_that_works(try_out, schema, Leniency(leniency))
        lines.append(line)
    return _check(try_out, "\n".join(lines), others)


def _tightest_that_works(try_out: TryOut, text: str, leniency: Leniency) -> str:
    """If no form compiles, return the loosest, so that the error is about something that loosening cannot fix."""
    schema = json.loads(text)
    options = {"x-guidance": schema.pop("x-guidance")}
    looser = (json.dumps(each | options, ensure_ascii=False) for each in loosened(schema, leniency, _compiles))
    while _check(try_out, f"start{_JSON_RULE}{text}", {})[1] and (following := next(looser, None)):
        text = following
    return text


def _compiles(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start{_JSON_RULE}{json.dumps(schema)}"))


def _serve() -> None:
    tokens, special_ids, eos, seconds, mebibytes = json.loads(sys.stdin.readline())
    vocabulary = _Tokens(list(map(bytes.fromhex, tokens)), special_ids, eos)
    tokenizer = LLTokenizer(TokenizerWrapper(vocabulary))
    sampler = Sampler(vocabulary.tokens, vocabulary.eos_token_id)
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, mebibytes << 20)):
        with contextlib.suppress(ValueError):  # A lower limit is in force.
            resource.setrlimit(limit, (most, most))
    print(flush=True)
    for line in sys.stdin:
        try_out = _TimedCheck(tokenizer, sampler, seconds).fault
        print(json.dumps(_check_leniently(try_out, *json.loads(line))), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
