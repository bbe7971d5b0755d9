"""Reads --speculative-config, and the --spec-* flags that are short for its keys."""

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Annotated

from msgspec import Meta

from ..errors import Diagnosis, quoted
from ..json_types import convert
from .parsers import load_object

MAX_DRAFT_TOKENS = 64
ROWS_WITH_DRAFTS = 256  # In a step that samples more, there is no spare arithmetic for a draft token to use.
NGRAM, DRAFT_MODEL = METHODS = ("ngram", "draft_model")
MTP, _MOST_MTP_TOKENS = "mtp", 8
_COUNTS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size")
# Each key's type, and how a message describes it. `_check` holds the upper bound, since flags can give a count too.
_TEXT = Annotated[str, Meta(min_length=1)], "a text that is not empty"
_COUNT = Annotated[int, Meta(ge=1)], f"a whole number from 1 to {MAX_DRAFT_TOKENS}"
_KEYS = dict.fromkeys(("method", "model", "revision"), _TEXT) | dict.fromkeys(_COUNTS, _COUNT)
# When a model is given without a method, vLLM infers these methods from the model's name.
_HEAD = re.compile(r"(eagle3?|medusa|dflash)[^/]*/*$", re.IGNORECASE)


@dataclass(frozen=True)
class SpeculationOptions:
    """The options as the user gave them. None means that the key was left out."""

    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    draft_tensor_parallel_size: int | None = None
    other_keys: tuple[str, ...] = ()  # vLLM has many more, which tune how it drafts.

    def __str__(self) -> str:
        return json.dumps({key: getattr(self, key) for key in _KEYS} | dict.fromkeys(self.other_keys, True))

    @property
    def draft_tokens(self) -> int:
        """The most for one sequence in one step."""
        if self.method == MTP:
            return min(self.num_speculative_tokens or 3, _MOST_MTP_TOKENS)
        return self.num_speculative_tokens or (4 if self.model else 8)

    @property
    def lookup_lengths(self) -> range:
        shortest = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return range(shortest, 1 + (self.prompt_lookup_max or max(5, shortest)))


def parse_speculation_options(text: str) -> SpeculationOptions:
    values = load_object(text, '{"method": "ngram", "num_speculative_tokens": 8}')
    given = {key: value for key, value in values.items() if value is not None}
    if isinstance(method := given.get("method"), str) and _is_lacking(method):
        count = str(given.get("num_speculative_tokens"))
        is_used = _is_mtp(method) and re.fullmatch("[0-9]{1,9}", count)
        return SpeculationOptions(method, num_speculative_tokens=int(count) if is_used else None)
    known = {key: convert(value, *_KEYS[key], name=key) for key, value in given.items() if key in _KEYS}
    return SpeculationOptions(**known, other_keys=tuple(key for key in given if key not in known))


def resolve_speculation(
    config: SpeculationOptions | None, method: str | None, model: str | None, tokens: int | None
) -> SpeculationOptions | None:
    """Join the flags, and check them. The result has a `model` exactly if a model drafts.

    No method changes an answer, so one that Tokenyard lacks gives None, and `unused_options` says so.
    """
    if (options := _join(config, method, model, tokens)) and _is_mtp(options.method):
        return SpeculationOptions(MTP, num_speculative_tokens=options.num_speculative_tokens)
    if not options or _is_lacking(options.method):
        return None
    _check(options)
    return options


def unused_options(
    config: SpeculationOptions | None, method: str | None, model: str | None, tokens: int | None
) -> Iterator[str]:
    """Yield a notice for each option that Tokenyard ignores."""
    if not (options := _join(config, method, model, tokens)) or _is_mtp(options.method):
        return
    if options.method and _is_lacking(options.method):
        yield (
            f"There is no speculation method {quoted(options.method)} here, only {', '.join(METHODS)} and {MTP}, "
            "so the server runs without speculation. That changes no answer."
        )
        return
    if options.other_keys:
        yield f"Speculation here has no use for {', '.join(map(quoted, options.other_keys))}."
    if options.draft_tensor_parallel_size not in (None, 1):
        yield "A draft model runs whole on the first rank, whatever draft_tensor_parallel_size is."


def _join(
    config: SpeculationOptions | None, method: str | None, model: str | None, tokens: int | None
) -> SpeculationOptions | None:
    if not (config or method or model or tokens):
        return None
    options = config or SpeculationOptions()
    flags = ("method", "method", method), ("model", "model", model), ("tokens", "num_speculative_tokens", tokens)
    for flag, key, value in flags:
        if value and getattr(options, key) not in (None, value):
            raise refusal(f"--spec-{flag} differs from the {key} of --speculative-config", "give it once")
        options = replace(options, **{key: value}) if value else options  # type: ignore[arg-type]
    if options.model in (NGRAM, "[ngram]"):  # An older way to name the method.
        return replace(options, method=options.method or NGRAM, model=None)
    if options.model and not options.method:
        return replace(options, method=head[1].lower() if (head := _HEAD.search(options.model)) else DRAFT_MODEL)
    return options


def _is_mtp(method: str | None) -> bool:
    """vLLM's older names have the family first, as in qwen3_next_mtp. Of its keys, only the number of tokens counts."""
    return bool(method and method.rpartition("_")[2] == MTP)


def _is_lacking(method: str | None) -> bool:
    """vLLM gains methods with each release, so any name counts, unless it is ours or a typo of ours."""
    return bool(method and not _nearest(method, METHODS))


def _nearest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(word.lower(), known, 1, 0.8)), None)


def _check(options: SpeculationOptions) -> None:
    if (method := options.method) not in METHODS:
        because = f"there is no method {quoted(method)}" if method else "it names no method and no model"
        raise refusal(because, f"give the method {NGRAM} or {MTP}, or {DRAFT_MODEL} and a model")
    for key in options.other_keys:
        if meant := _nearest(key, _KEYS):
            raise refusal(f"speculation has no option {quoted(key)}", f"write {meant}, or leave it out")
    if method == DRAFT_MODEL and not options.model:
        raise refusal(f"the method {DRAFT_MODEL} needs a model", "name a small one that has the same tokenizer")
    for key in ("model", "revision") if method == NGRAM else ("prompt_lookup_min", "prompt_lookup_max"):
        if getattr(options, key):
            raise refusal(f"the method {method} takes no {key}", "leave that out")
    for key in _COUNTS:
        if (count := getattr(options, key) or 0) > MAX_DRAFT_TOKENS:
            raise refusal(f"{count} is too many for {key}", f"ask for at most {MAX_DRAFT_TOKENS}")
    if not options.lookup_lengths:
        raise refusal("prompt_lookup_min is above prompt_lookup_max", "lower it")


def refusal(because: str, fix: str) -> Diagnosis:
    return Diagnosis("cannot decode speculatively", where="checking --speculative-config", because=because, fix=fix)
