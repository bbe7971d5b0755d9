"""Applies --hf-overrides to a config."""

import difflib
from collections.abc import Iterator
from typing import Any

_ROPE_SECTIONS = ("rope_scaling", "rope_parameters")  # Aliases. The second is newer, and also holds `_ROPE_KEYS`.
_ROPE_KEYS = ("rope_theta", "partial_rotary_factor")


def override(values: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """A key replaces the file's, but a nested model's config, such as text_config, is itself overridden."""
    if overrides.keys() & {*_ROPE_SECTIONS, *_ROPE_KEYS}:
        values = _flatten_rope(values, keeps_scaling=not overrides.keys() & _ROPE_SECTIONS)
    nested = {
        key: override(values[key], value)
        for key, value in overrides.items()
        if key.endswith("_config") and isinstance(value, dict) and isinstance(values.get(key), dict)
    }
    return values | overrides | nested


def likely_slips(values: dict[str, Any], overrides: dict[str, Any]) -> Iterator[str]:
    """Yield a notice for each likely typo. A new key may be meant, so only one that is close to a known key counts."""
    known = [*values, *_ROPE_SECTIONS, *_ROPE_KEYS]
    for key, value in overrides.items():
        if key not in known and (close := difflib.get_close_matches(key, known, 1, 0.9)):
            yield f"--hf-overrides adds the key `{key}`, which the config lacks. Did you mean `{close[0]}`?"
        elif isinstance(value, dict) and isinstance(values.get(key), dict):
            yield from likely_slips(values[key], value)


def _flatten_rope(values: dict[str, Any], keeps_scaling: bool) -> dict[str, Any]:
    """Move theta to the top level, so that new scaling keeps the file's theta, and a new theta replaces it."""
    values = dict(values)
    for name in _ROPE_SECTIONS:
        if isinstance(section := values.pop(name, None), dict):
            values |= {key: section[key] for key in _ROPE_KEYS if key in section}
            if keeps_scaling:
                values[name] = {key: value for key, value in section.items() if key not in _ROPE_KEYS}
    return values
