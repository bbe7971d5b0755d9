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
    port: int = setting(8000, "The HTTP port. 0 picks a free port and prints it.", parse_port)
    grpc_port: int | None = setting(
        None, "The gRPC port. Default: 50051, or a free port if that one is in use.", parse_port
    )
    max_queued_requests: int = setting(
        4096,
        "The maximum number of requests that wait for each model's workers. Further requests are refused at once.",
        parse_count,
    )
    scheduling_policy: str = setting(
        "priority",
        "`priority` orders requests by their `priority` field, and then by arrival. `fcfs` ignores that field.",
        choices=("priority", "fcfs"),
    )
    placement: str = setting(
        "cache",
        "How the router picks a worker: `cache` weighs cached prefixes against load, and `round-robin` takes turns.",
        choices=("cache", "round-robin"),
    )
    kv_transfer: str = setting(
        "auto",
        "When a worker fetches a prefix from another that has it. `auto` does so if that should be quicker than "
        "computing it. `never` also makes the router ignore the workers' roles.",
        choices=("auto", "always", "never"),
    )
    prefill_threshold: int = setting(
        256, "A prompt goes to a worker with --role prefill if it has at least this many uncached tokens.", parse_count
    )
    failover_timeout: float = setting(
        120,
        "How many seconds requests wait for a replacement when no worker or tokenizer is left to serve them.",
        parse_seconds,
    )
    shutdown_timeout: float = setting(
        25, "After SIGTERM, how many seconds the running requests get to finish.", parse_seconds
    )
    response_store_size: int = setting(
        256 * 1024 * 1024,
        "How many bytes of memory keep the responses of /v1/responses for later turns, as in 1GiB. When they are full, "
        "the least recently used response is forgotten.",
        parse_count,
    )
    ssl_certfile: str | None = setting(None, "Serve HTTP and gRPC over TLS, with this PEM certificate chain.")
    ssl_keyfile: str | None = setting(None, "The private key for --ssl-certfile. Default: the key in that file.")
    allowed_origins: str | None = setting(
        None, "Web origins whose pages may call the API (CORS), as a JSON list, or `*`. Default: none.", parse_origins
    )
    seed: int | None = setting(
        None,
        "Derive the seeds of requests that give none from this number, so that a run can be repeated. Default: random.",
        parse_seed,
    )
    allowed_media_domains: tuple[str, ...] = setting(
        (),
        "Fetch images only from these hosts, even if their addresses are private. Default: any host with a public "
        "address.",
    )
    allowed_local_media_path: str | None = setting(None, "A folder whose images requests may refer to with file: URLs.")
    enable_log_requests: bool = setting(
        False, "Log a line for each request, with its outcome, token counts and timings."
    )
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
        (),
        "A tokenizer's HOST:PORT. Repeat the flag for several. A DNS name counts as all of its addresses.",
        parse_address,
    )
    worker_address: tuple[str, ...] = setting(
        (),
        "A worker's HOST:PORT. Repeat the flag for several. A DNS name counts as all of its addresses.",
        parse_address,
    )
