"""Reads `LLM`'s keyword arguments, each of which is a flag of `tokenyard serve`."""

import dataclasses
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any

from ...cli.commands.serve import Services
from ...cli.main import parse
from ...common.errors import Diagnosis
from .adapters import ANYWHERE


def read_engine_args(model: str | os.PathLike[str], options: Mapping[str, Any]) -> tuple[Services, list[str]]:
    """Also returns the notices about vLLM's arguments that have no effect here."""
    arguments = [f"--model={os.fspath(model)}", *(each for pair in options.items() for each in _arguments(*pair))]
    try:
        (name, router, worker, parallel, tokenizer), _, notices = parse("serve", arguments)
        if worker.enable_lora and not worker.allowed_lora_sources:
            worker = dataclasses.replace(worker, allowed_lora_sources=ANYWHERE)
        return Services(name, router, worker, parallel.resolved(), tokenizer), notices
    except Diagnosis as diagnosis:
        raise ValueError(f"LLM's arguments are the flags of `tokenyard serve`, with _ for -.\n{diagnosis}") from None


def _arguments(name: str, value: Any) -> Iterator[str]:
    flag = name.replace("_", "-")
    # These ask for the default in vLLM, where hf_token=True means the token that the hub's library has saved.
    if value is None or value in ("", {}) or (name == "hf_token" and isinstance(value, bool)):
        return
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    elif isinstance(value, Mapping):
        yield f"--{flag}={json.dumps(dict(value))}"
    else:
        yield from (f"--{flag}={each}" for each in (value if isinstance(value, list | tuple) else [value]))
