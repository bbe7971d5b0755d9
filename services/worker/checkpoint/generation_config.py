"""Reads generation_config.json and its flags: the EOS tokens, and the defaults for sampling."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, cast

from ...common.errors import Diagnosis, RequestError
from ...common.requests.limits import check_sampling
from ...common.settings.worker import WorkerSettings
from ...common.sources import FolderSource, ModelSource
from ...protocol.common_pb2 import Sampling
from .config import Config

_FILE = "generation_config.json"
_DEFAULTS = {"top_k": int, "max_new_tokens": int} | dict.fromkeys(
    ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty"), float
)


@dataclass(frozen=True)
class GenerationConfig:
    eos_ids: list[int] = field(default_factory=list)
    default_sampling: Sampling = field(default_factory=Sampling)
    max_new_tokens: int = 0  # The cap on every answer's length, or 0 for none.


def read_generation(source: ModelSource, config: Config, vocab_size: int, settings: WorkerSettings) -> GenerationConfig:
    """As in vLLM, the model's own EOS tokens always count, and its own max_new_tokens is a default, not a cap."""
    own = Config(source.read_json(_FILE) or {}, _FILE)
    choice = settings.generation_config
    chosen = own if choice == "auto" else Config({}) if choice == "vllm" else _read_from(choice)
    overrides = Config(json.loads(settings.override_generation_config or "{}"), "--override-generation-config")
    if unknown := overrides.values.keys() - {*_DEFAULTS, "eos_token_id"}:
        fix = f"leave it out; the keys are {', '.join(_DEFAULTS)} and eos_token_id"
        raise overrides.wrong(min(unknown), "Tokenyard has no such default", fix)
    defaults = read_default_sampling(chosen)
    for key in overrides.values.keys() & _DEFAULTS:  # An override of null removes the default.
        defaults.ClearField(_field(key))
    defaults.MergeFrom(read_default_sampling(overrides))
    is_limit = chosen is not own or "max_new_tokens" in overrides.values
    eos_ids = read_eos_ids(vocab_size, config, own, chosen, overrides)
    return GenerationConfig(eos_ids, defaults, defaults.max_tokens if is_limit else 0)


def read_eos_ids(vocab_size: int, *configs: Config) -> list[int]:
    ids: set[int] = set()
    for config in configs:
        given: int | list[int] = config.get("eos_token_id", cast(Any, int | list[int]), [])
        ids.update(given if isinstance(given, list) else [given])
    return sorted(token for token in ids if 0 <= token < vocab_size)


def read_default_sampling(generation: Config) -> Sampling:
    defaults = Sampling()
    for key, kind in _DEFAULTS.items():
        if generation.values.get(key) is not None:
            value = generation.size(key) if key == "max_new_tokens" else generation.get(key, kind)
            try:
                setattr(defaults, _field(key), value)
                check_sampling(defaults, 1)
            except (RequestError, ValueError) as error:
                raise generation.wrong(key, getattr(error, "reason", str(error))) from None
    return defaults


def _field(key: str) -> str:
    return "max_tokens" if key == "max_new_tokens" else key


def _read_from(choice: str) -> Config:
    path = Path(os.path.expanduser(choice))
    folder, filename = (path.parent, path.name) if path.suffix == ".json" else (path, _FILE)
    if (values := FolderSource(choice, folder).read_json(filename)) is None:
        raise Diagnosis(
            "cannot use --generation-config",
            where="reading the sampling defaults",
            because=f"there is no {(folder / filename).absolute()}",
            fix=f"give auto, vllm, or a folder that holds a {_FILE}",
        )
    return Config(values, filename)
