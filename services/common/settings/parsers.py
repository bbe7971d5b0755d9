"""Functions that turn a flag's text into its value. Each raises a ValueError that says what it expects."""

import contextlib
import json
import logging
import math
import re
from typing import Any

from ..requests.limits import MAX_LOGPROBS


def parse_port(text: str) -> int:
    if not text.strip().isdecimal() or int(text) > 65535:
        raise ValueError("a port is a number from 0 to 65535")
    return int(text)


def parse_address(text: str) -> str:
    host, _, port = text.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise ValueError("an address is HOST:PORT, such as 127.0.0.1:50052")
    return f"{host}:{port}"


def parse_share(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise ValueError("it must be above 0 and at most 1")


def parse_seconds(text: str, least: float = 0) -> float:
    with contextlib.suppress(ValueError):
        if least <= float(text) < math.inf:
            return float(text)
    raise ValueError(f"it must be a number of seconds, from {least} up")


def parse_key(text: str) -> str:
    if not (text.isascii() and text.isprintable() and text.strip()):
        raise ValueError("a key must be printable ASCII, to travel in a header")
    return text.strip()


def parse_origins(text: str) -> str:
    """vLLM takes a JSON list. The result is separated by commas, which no origin holds."""
    with contextlib.suppress(ValueError, TypeError):
        origins = json.loads(text) if text.startswith("[") else text.split(",")
        if all(re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[\w.:\[\]-]+", origin, re.ASCII) for origin in origins):
            return ",".join(origins) or "[]"
    raise ValueError("give * or origins such as https://app.example.com, with no path, as a JSON list or with commas")


def parse_media_limits(text: str) -> str:
    """vLLM takes a JSON object, and its older versions took pairs such as image=4."""
    with contextlib.suppress(ValueError):
        pairs = json.loads(text).items() if text.startswith("{") else (each.split("=") for each in text.split(","))
        limits = [f"{kind.strip()}={str(count).strip()}" for kind, count in pairs]
        if limits and all(re.fullmatch(r"(image|video|audio)=[0-9]+", limit) for limit in limits):
            return ",".join(limits)
    raise ValueError('give a count for image, video or audio, as image=4 or {"image": 4}')


def load_object(text: str, example: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(text), dict):
            return values
    raise ValueError(f"it must be a JSON object, such as {example}")


def parse_object(text: str) -> str:
    """The object stays JSON text, so that settings can be hashed and passed to child processes."""
    return json.dumps(load_object(text, '{"key": 1}'))


def parse_seed(text: str) -> int:
    if not re.fullmatch(r"\s*-?[0-9]{1,18}\s*", text):
        raise ValueError("it must be a whole number, of at most 18 digits")
    return int(text)


def parse_max_logprobs(text: str) -> int:
    if not re.fullmatch(r"\s*(-1|[0-9]{1,18})\s*", text):
        raise ValueError("it must be a whole number from 0 up, or -1")
    return MAX_LOGPROBS if int(text) == -1 else min(int(text), MAX_LOGPROBS)


def parse_log_level(text: str) -> str:
    if text.strip().upper() not in logging.getLevelNamesMapping():
        raise ValueError("it must be one of debug, info, warning, error and critical")
    return text.strip().lower()
