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
    """The settings of every service. `serve` passes them on to all three."""

    api_key: tuple[str, ...] = setting(
        (),
        "Require one of these bearer tokens on every route and RPC, except health checks and metrics. Default: "
        "VLLM_API_KEY.",
        parse_key,
        secret_variable="VLLM_API_KEY",
    )
    mtls_certfile: str | None = setting(None, "This service's certificate, for mutual TLS between the services.")
    mtls_keyfile: str | None = setting(None, "The private key for --mtls-certfile. Default: the key in that file.")
    mtls_ca_certs: str | None = setting(
        None, "The CA certificates against which the other services' certificates are checked."
    )
    hang_timeout: float = setting(
        30,
        "A service counts as hung after this many seconds without progress, during start-up or later.",
        lambda text: parse_seconds(text, least=1),
    )
    otlp_traces_endpoint: str | None = setting(
        None,
        "Send OpenTelemetry traces to this endpoint, such as http://127.0.0.1:4317. Default: "
        "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT or OTEL_EXPORTER_OTLP_ENDPOINT, or else no tracing.",
    )
    log_format: str = setting("text", "The log's format. `json` prints one object per line.", choices=("text", "json"))
    log_level: str = setting(
        "info", "The lowest level that is logged: debug, info, warning, error or critical.", parse_log_level
    )

    def for_service(self, port: int = 0) -> "ServiceSettings":
        shared = {field.name: getattr(self, field.name) for field in dataclasses.fields(SharedSettings)}
        return ServiceSettings(port=port, **shared)


@dataclass(frozen=True)
class ServiceSettings(SharedSettings):
    """Where a tokenizer or a worker listens."""

    host: str = host_setting()
    port: int = setting(0, "The gRPC port. 0 picks a free port and prints it.", parse_port)
    health_port: int | None = setting(
        None,
        "A second port that serves only gRPC health checks, without TLS, for probes that have no client certificate.",
        parse_port,
    )


@dataclass(frozen=True, kw_only=True)
class HubSettings:
    revision: str | None = setting(None, "A hub model's branch, tag or commit. Default: main.")
    download_dir: str | None = setting(None, "The folder that caches hub models. Default: Hugging Face's own cache.")
    hf_token: str | None = setting(
        None, "The token for private and gated hub models. Default: HF_TOKEN.", parse_key, secret_variable="HF_TOKEN"
    )
    trust_remote_code: bool = setting(
        False, "Run the Python files that come with a model, if neither Tokenyard nor transformers implements it."
    )
    language_model_only: bool = setting(
        False, "Serve only text: the workers do not load a vision tower, and a prompt may have no image."
    )
    mm_processor_kwargs: str | None = setting(
        None,
        "A JSON object of settings for the image processor, which resizes and slices images. Workers keep room for the "
        "largest image that it allows.",
        parse_object,
    )
    hf_overrides: str | None = setting(
        None,
        "A JSON object whose keys replace those of config.json. A nested config, such as text_config, is merged.",
        parse_object,
    )
