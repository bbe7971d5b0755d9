"""The settings of the commands that talk to a running server."""

import math
from dataclasses import dataclass
from urllib.parse import urlsplit

from ....common.settings.fields import setting
from ....common.units import parse_count


def _parse_url(text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    parts = urlsplit(url)
    if parts.scheme not in ("http", "https", "grpc", "grpcs") or not parts.hostname or parts.port == 0:
        raise ValueError("give http://HOST:PORT, https://HOST, grpc://HOST:PORT or grpcs://HOST:PORT")
    return url


def _parse_rate(text: str) -> float:
    if not (rate := float(text)) > 0:
        raise ValueError("it must be above 0")
    return rate


@dataclass(frozen=True)
class ServerSettings:
    url: str = setting(
        "http://127.0.0.1:8000/v1",
        "The server's HTTP address, or grpc://HOST:PORT for Tokenyard's gRPC. https and grpcs use TLS.",
        _parse_url,
    )
    api_key: str | None = setting(
        None, "Sent as a bearer token. Default: VLLM_API_KEY.", secret_variable="VLLM_API_KEY"
    )
    ssl_ca_certs: str | None = setting(None, "The authorities to trust for TLS, in PEM. Default: the usual ones.")


@dataclass(frozen=True)
class TargetSettings(ServerSettings):
    model_name: str | None = setting(None, "The model to ask for. Default: the first that the server lists.")


@dataclass(frozen=True)
class StatusSettings:
    watch: bool = setting(False, "Refresh every second, until Ctrl-C.")
    json: bool = setting(False, "Print JSON, one object for each refresh.")


@dataclass(frozen=True)
class PromptSettings:
    quick: str | None = setting(
        None, "Send this, print the answer and exit. Default: read a line at a time.", short="-q"
    )
    max_tokens: int | None = setting(None, "The longest answer. Default: the server's.", parse_count)
    temperature: float | None = setting(None, "0 always takes the likeliest token. Default: the server's.", float)
    seed: int | None = setting(None, "Makes answers repeatable.", int)


@dataclass(frozen=True)
class ChatSettings:
    system_prompt: str | None = setting(None, "The conversation's first message.")


@dataclass(frozen=True)
class BenchSettings:
    num_prompts: int = setting(32, "How many requests to send.", parse_count)
    max_concurrency: int = setting(16, "The most requests under way at once.", parse_count)
    request_rate: float = setting(math.inf, "Requests a second, at random times.", _parse_rate)
    random_input_len: int = setting(128, "Words in each prompt, or tokens with --vocab-size.", parse_count)
    random_output_len: int = setting(128, "Tokens in each answer.", parse_count)
    vocab_size: int | None = setting(None, "Send random token ids below this, instead of words.", parse_count)
    ignore_eos: bool = setting(True, "Ask for full-length answers. Turn it off for a server that lacks the field.")
    seed: int | None = setting(None, "For the prompts. Default: new ones, which no prefix cache has seen.", int)
    json: bool = setting(False, "Print the figures as JSON.")
