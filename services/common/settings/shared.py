"""The settings that more than one service takes."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from .fields import setting
from .parsers import (
    parse_key,
    parse_log_level,
    parse_object,
    parse_port,
    parse_seconds,
)

DEFAULT_SERVED_NAMES = tuple(os.environ.get("TOKENYARD_SERVED_MODEL_NAME", "").split())


def host_setting() -> Any:
    return setting("127.0.0.1", "The address to listen on. Use 0.0.0.0 to accept other machines.")


@dataclass(frozen=True, kw_only=True)
class SharedSettings:
    """What every service takes. `serve` hands them on to all three."""

    api_key: tuple[str, ...] = setting(
        (),
        "Ask for one of these bearer tokens on every route and RPC but health and metrics. Default: VLLM_API_KEY.",
        parse_key,
        secret_variable="VLLM_API_KEY",
    )
    mtls_certfile: str | None = setting(None, "This service's certificate, for mutual TLS between the services.")
    mtls_keyfile: str | None = setting(None, "Its private key. Default: the one in --mtls-certfile.")
    mtls_ca_certs: str | None = setting(None, "The authorities that may sign the other services' certificates.")
    hang_timeout: float = setting(
        30,
        "Seconds without progress after which a service counts as hung, while it starts or later.",
        lambda text: parse_seconds(text, least=1),
    )
    otlp_traces_endpoint: str | None = setting(
        None,
        "Send OpenTelemetry traces there, such as http://127.0.0.1:4317. Default: OTEL_EXPORTER_OTLP_TRACES_ENDPOINT "
        "or OTEL_EXPORTER_OTLP_ENDPOINT, or else no tracing.",
    )
    log_format: str = setting("text", "`json` prints one object a line.", choices=("text", "json"))
    log_level: str = setting(
        "info", "Leave out the lines below this level: debug, info, warning, error or critical.", parse_log_level
    )

    def for_service(self, port: int = 0) -> "ServiceSettings":
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(SharedSettings)}
        return ServiceSettings(port=port, **shared)


@dataclass(frozen=True)
class ServiceSettings(SharedSettings):
    """Where a tokenizer or a worker listens."""

    host: str = host_setting()
    port: int = setting(0, "The gRPC port. 0 takes a free one, and prints it.", parse_port)
    health_port: int | None = setting(
        None, "A second port, with only gRPC health and no TLS, for probes that cannot show a certificate.", parse_port
    )


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    revision: str | None = setting(None, "A hub model's branch, tag or commit. Default: main.")
    download_dir: str | None = setting(None, "The folder that caches hub models. Default: Hugging Face's own cache.")
    hf_token: str | None = setting(
        None, "The token for private and gated hub models. Default: HF_TOKEN.", parse_key, secret_variable="HF_TOKEN"
    )
    trust_remote_code: bool = setting(
        False, "Run the Python files that come with a model, where neither Tokenyard nor transformers has its code."
    )
    hf_overrides: str | None = setting(
        None, "A JSON object, whose keys replace those of config.json. One such as text_config is merged.", parse_object
    )
