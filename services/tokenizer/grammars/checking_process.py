"""The child of `GrammarChecker`. It answers each line of JSON with one, and ends when its input does."""

import contextlib
import json
import re
import resource
import signal
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.gbnf_to_lark import gbnf_to_lark

from .keywords import Schema
from .loosening import Leniency, loosened

_JSON_RULE = ": %json "
_STACK_BYTES = 1 << 20  # Less than any thread of a worker has, so what passes here cannot crash one.
# llguidance takes these options of a rule, and leaves their work to the sampler.
_UNOBEYED = re.compile(r"^[ \t]*[?!]?[\w-]+[ \t]*\[(?:[^\]\n]*,)? *(temperature|stop) *=", re.MULTILINE)
_LARKS_START = re.compile(r"^[ \t]*(%llguidance\b|[?!]?start[ \t]*(\[[^\]\n]*\][ \t]*)?:(?!:=))", re.MULTILINE)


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


def _as_lark(grammar: str) -> str:
    """llguidance's own test misses Lark's `?start:`, and takes GBNF's `start ::=` for Lark."""
    return grammar if _LARKS_START.search(grammar) else gbnf_to_lark(grammar)


def _check(tokenizer: LLTokenizer, lark: str, others: dict[str, str]) -> tuple[str, str]:
    """The grammar, or its fault."""
    try:
        parts = [{"name": name, "lark_grammar": _as_lark(text)} for name, text in others.items()]
    except Exception as error:  # It raises plain exceptions.
        return "", f'it has no "start:" rule, so it was read as GBNF: {error or type(error).__name__}'
    if option := _UNOBEYED.search("\n".join(part["lark_grammar"] for part in parts)):
        return "", f"a rule cannot have the option {option[1]}"
    grammar = json.dumps({"grammars": [{"lark_grammar": lark}, *parts]})
    matcher = LLMatcher(tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()
    fault = matcher.get_error().removesuffix("<non-verbose/>").strip()
    return grammar, "no text fits it" if fault.startswith("NoExtension") else fault


def _check_leniently(
    tokenizer: LLTokenizer, lark: str, others: dict[str, str], leniencies: dict[str, int]
) -> tuple[str, str]:
    """Most grammars pass as they are. In the rest, only the schemas that fail on their own are loosened."""
    grammar, fault = _check(tokenizer, lark, others)
    if not fault or not any(leniencies.values()):
        return grammar, fault
    lines = []
    for line in lark.split("\n"):
        name, _, schema = line.partition(_JSON_RULE)
        if leniency := leniencies.get(name):
            line = name + _JSON_RULE + _tightest_that_works(tokenizer, schema, Leniency(leniency))
        lines.append(line)
    return _check(tokenizer, "\n".join(lines), others)


def _tightest_that_works(tokenizer: LLTokenizer, text: str, leniency: Leniency) -> str:
    """If none does, it is the loosest, whose fault is not one that would have been let pass."""
    schema = json.loads(text)
    options = {"x-guidance": schema.pop("x-guidance")}
    looser = (json.dumps(each | options, ensure_ascii=False) for each in loosened(schema, leniency, _compiles))
    while _check(tokenizer, f"start{_JSON_RULE}{text}", {})[1] and (following := next(looser, None)):
        text = following
    return text


def _compiles(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(f"start{_JSON_RULE}{json.dumps(schema)}"))


def _serve() -> None:
    tokens, special_ids, eos, seconds, mebibytes = json.loads(sys.stdin.readline())
    tokenizer = LLTokenizer(TokenizerWrapper(_Tokens(list(map(bytes.fromhex, tokens)), special_ids, eos)))
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, mebibytes << 20)):
        with contextlib.suppress(ValueError):  # A lower limit is in force.
            resource.setrlimit(limit, (most, most))
    print(flush=True)
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)  # It counts processor time, and its signal ends the process.
        print(json.dumps(_check_leniently(tokenizer, *json.loads(line))), flush=True)


if __name__ == "__main__":
    threading.stack_size(_STACK_BYTES)
    threading.Thread(target=_serve).start()
