"""The router's settings."""

from dataclasses import dataclass

from ..errors import Diagnosis
from ..units import parse_count
from .fields import setting
from .parsers import parse_address, parse_origins, parse_port, parse_seconds, parse_seed
from .shared import SharedSettings, host_setting


@dataclass(frozen=True)
class RouterSettings(SharedSettings):
    host: str = host_setting()
    port: int = setting(8000, "The HTTP port. 0 takes a free one, and prints it.", parse_port)
    grpc_port: int | None = setting(
        None, "The gRPC port. Default: 50051, or a free port, printed, when that one is taken.", parse_port
    )
    max_queued_requests: int = setting(
        4096, "How many requests may wait for each model's workers. Any more are refused at once.", parse_count
    )
    scheduling_policy: str = setting(
        "priority",
        "`priority` orders requests by their `priority`, and then by age. `fcfs` ignores that field.",
        choices=("priority", "fcfs"),
    )
    placement: str = setting(
        "cache",
        "How a worker is chosen: by cached prefix and load, or in turn.",
        choices=("cache", "round-robin"),
    )
    failover_timeout: float = setting(
        120, "Seconds that requests wait for a replacement, once no worker or tokenizer can serve them.", parse_seconds
    )
    shutdown_timeout: float = setting(25, "Seconds that answers under way get to finish after SIGTERM.", parse_seconds)
    ssl_certfile: str | None = setting(None, "Serve HTTP and gRPC over TLS, with this PEM certificate chain.")
    ssl_keyfile: str | None = setting(None, "Its private key. Default: the one in --ssl-certfile.")
    allowed_origins: str | None = setting(
        None, "Web origins whose pages may call the API (CORS), as a JSON list, or `*`. Default: none.", parse_origins
    )
    seed: int | None = setting(
        None, "Draw the seeds of requests that have none from this, so that a run repeats. Default: random.", parse_seed
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (), "Fetch images only from these hosts, whatever their addresses. Default: from any public address."
    )
    allowed_local_media_path: str | None = setting(None, "A folder whose images requests may name by file: URLs.")
    enable_log_requests: bool = setting(False, "Log a line for each request: its outcome, counts and times.")
    enable_request_id_headers: bool = setting(
        False, "Give every HTTP response an X-Request-Id header: the request's own, or else a new one."
    )
    skip_tokenizer_init: bool = setting(
        False, "Serve without a tokenizer. Prompts must be token ids, and answers have token ids and no text."
    )

    def check_tokenizer_flag(self, flag: str, is_given: bool) -> None:
        if self.skip_tokenizer_init and is_given:
            raise Diagnosis(
                f"--skip-tokenizer-init and {flag} cannot be used together",
                where="reading the command line",
                because="the first serves without a tokenizer, and the second names one",
                fix="leave one of them out",
            )


@dataclass(frozen=True)
class PeerSettings:
    """Where a router finds the other services."""

    tokenizer_address: tuple[str, ...] = setting(
        (), "A tokenizer's HOST:PORT. Repeat it for several. A name stands for all its addresses.", parse_address
    )
    worker_address: tuple[str, ...] = setting((), "A worker's HOST:PORT, likewise.", parse_address)
