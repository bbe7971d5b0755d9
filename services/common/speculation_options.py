"""What --speculative-config holds, and the flags that stand for its keys."""

import json
from dataclasses import asdict, dataclass, fields, replace

from .errors import Diagnosis, quoted

MAX_GUESSES = 64
NGRAM, DRAFT_MODEL = METHODS = ("ngram", "draft_model")
_COUNTS = ("num_speculative_tokens", "prompt_lookup_min", "prompt_lookup_max", "draft_tensor_parallel_size")


@dataclass(frozen=True)
class SpeculationOptions:
    """As they were given: None is a key that was left out."""

    method: str | None = None
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    draft_tensor_parallel_size: int | None = None

    def __str__(self) -> str:
        return json.dumps(asdict(self))

    @property
    def guesses(self) -> int:
        """The most for one sequence in one step."""
        return self.num_speculative_tokens or (4 if self.model else 8)

    @property
    def lookup_lengths(self) -> range:
        shortest = self.prompt_lookup_min or min(2, self.prompt_lookup_max or 2)
        return range(shortest, 1 + (self.prompt_lookup_max or max(5, shortest)))


def parse_speculation_options(text: str) -> SpeculationOptions:
    try:
        values = json.loads(text)
    except (ValueError, RecursionError):
        values = None
    if not isinstance(values, dict):
        raise ValueError('it must be a JSON object, such as {"method": "ngram", "num_speculative_tokens": 8}')
    known = [field.name for field in fields(SpeculationOptions)]
    given = {key: value for key, value in values.items() if value is not None}
    for key, value in given.items():
        if key not in known:
            raise ValueError(f"speculation has no option {quoted(key)}, only {', '.join(known)}")
        if key in _COUNTS and not (type(value) is int and 1 <= value <= MAX_GUESSES):
            raise ValueError(f"{key} must be a whole number from 1 to {MAX_GUESSES}")
        if key not in _COUNTS and not (isinstance(value, str) and value):
            raise ValueError(f"{key} must be a text that is not empty")
    return SpeculationOptions(**given)


def resolve_speculation(
    config: SpeculationOptions | None, method: str | None, model: str | None, tokens: int | None
) -> SpeculationOptions | None:
    """Join the flags, and check them. The result has a `model` exactly if a model drafts."""
    if not (config or method or model or tokens):
        return None
    options = config or SpeculationOptions()
    flags = ("method", "method", method), ("model", "model", model), ("tokens", "num_speculative_tokens", tokens)
    for flag, key, value in flags:
        if value and getattr(options, key) not in (None, value):
            raise refusal(f"--spec-{flag} differs from the {key} of --speculative-config", "give it once")
        options = replace(options, **{key: value}) if value else options  # type: ignore[arg-type]
    if options.model in (NGRAM, "[ngram]"):  # An older way to name the method.
        options = replace(options, method=options.method or NGRAM, model=None)
    method = options.method or (DRAFT_MODEL if options.model else None)
    if method not in METHODS:
        because = f"there is no method {quoted(method)}" if method else "it names no method and no model"
        raise refusal(because, f"give the method {NGRAM}, or {DRAFT_MODEL} and a model")
    if method == DRAFT_MODEL and not options.model:
        raise refusal(f"the method {DRAFT_MODEL} needs a model", "name a small one that has the same tokenizer")
    for key in ("model", "revision") if method == NGRAM else ("prompt_lookup_min", "prompt_lookup_max"):
        if getattr(options, key):
            raise refusal(f"the method {method} takes no {key}", "leave that out")
    if options.guesses > MAX_GUESSES:
        raise refusal(f"{options.guesses} tokens at once are too many", f"ask for at most {MAX_GUESSES}")
    if not options.lookup_lengths:
        raise refusal("prompt_lookup_min is above prompt_lookup_max", "lower it")
    if options.draft_tensor_parallel_size not in (None, 1):
        raise refusal("a draft model runs whole on the first rank", "leave out draft_tensor_parallel_size, or give 1")
    return replace(options, method=method)


def refusal(because: str, fix: str) -> Diagnosis:
    return Diagnosis("cannot decode speculatively", where="checking --speculative-config", because=because, fix=fix)
