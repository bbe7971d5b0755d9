"""Rewrites the other forms in which vLLM accepts a flag: underscores, older names and dotted keys."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from .vllm_table import ONCE_TOOK_A_VALUE, RENAMED

_DOTTED = re.compile(r"(--?[a-z][\w-]*)\.([\w.-]+?)(\+?)(?:=(.*))?", re.DOTALL)


def normalize(arguments: Sequence[str], long_names: Mapping[str, str]) -> list[str]:
    """`_` may stand for `-` in a flag's name, and `--flag.key value` for a key of the flag's JSON object."""

    def rename(match: re.Match[str]) -> str:
        name = match[0].replace("_", "-")
        return RENAMED.get(name, name)

    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    rest = [re.sub(r"^--[\w-]+(?=[=.]|$)", rename, argument) for argument in reversed(arguments)]
    while rest:
        if not (match := _DOTTED.fullmatch(argument := rest.pop())) or (match[4] is None and not rest):
            plain.append(_as_switch(argument, rest))
            continue
        flag, path, appends, text = match.groups()
        values = objects.setdefault(long_names.get(flag, flag), {})
        _put(values, path.split("."), rest.pop() if text is None else text, bool(appends))
    for flag, values in objects.items():
        if any(long_names.get(name := each.partition("=")[0], name) == flag for each in plain):
            raise ValueError(f"{flag} is given both whole and by its keys")
        plain.append(f"{flag}={json.dumps(values)}")
    return plain


def _as_switch(argument: str, rest: list[str]) -> str:
    """Turn `--switch true` or `--switch=false` into a plain switch. This may pop the value from `rest`."""
    flag, _, value = argument.partition("=")
    if flag in ONCE_TOOK_A_VALUE:
        if not value and rest and rest[-1].lower() in ("true", "false"):
            value = rest.pop()
        return {"true": flag, "false": f"--no-{flag[2:]}"}.get(value.lower(), argument)
    return flag if flag == "--help" else argument


def _put(values: dict[str, Any], path: list[str], text: str, appends: bool) -> None:
    *parents, key = path
    for parent in parents:
        if not isinstance(values := values.setdefault(parent, {}), dict):
            raise ValueError(f"{parent} is given both whole and by its keys")
    before = values.get(key)
    if appends:
        values[key] = [*(before if isinstance(before, list) else ()), *map(_value, text.split(","))]
    else:
        values[key] = _value(text)


def _value(text: str) -> Any:
    with contextlib.suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
