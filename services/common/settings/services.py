"""Every setting, declared once. Its flag, its help and its row in docs/settings.md come from here."""

import contextlib
import dataclasses
import json
import logging
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import Diagnosis
from ..requests.limits import DEFAULT_MAX_LOGPROBS, MAX_LOGPROBS
from ..units import parse_count
from .loader import LoaderOptions, parse_loader_options
from .speculation import SpeculationOptions, parse_speculation_options, resolve_speculation

_SERVED_NAMES = tuple(os.environ.get("TOKENYARD_SERVED_MODEL_NAME", "").split())


@dataclass(frozen=True)
class Flag:
    help: str
    parse: Callable[[str], Any] = str  # Raises ValueError, saying what it wants.
    choices: tuple[str, ...] = ()
    aliases: Mapping[str, str] = dataclasses.field(default_factory=dict)  # Other names for choices.
    short: str = ""
    # For a secret: the variable that gives its default, and that carries it to child processes. It is never shown.
    secret_variable: str = ""


def setting(default: Any, help: str, parse: Callable[[str], Any] = str, **details: Any) -> Any:
    """A dataclass field. A boolean default makes a switch, and a tuple a flag that takes several values."""
    flag = Flag(help, parse, **details)
    return dataclasses.field(default=default, repr=not flag.secret_variable, metadata={"flag": flag})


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
    """vLLM takes a JSON object, and once took pairs."""
    with contextlib.suppress(ValueError):
        pairs = json.loads(text).items() if text.startswith("{") else (each.split("=") for each in text.split(","))
        limits = [f"{kind.strip()}={str(count).strip()}" for kind, count in pairs]
        if limits and all(re.fullmatch(r"(image|video|audio)=[0-9]+", limit) for limit in limits):
            return ",".join(limits)
    raise ValueError('give a count for image, video or audio, as image=4 or {"image": 4}')


def parse_object(text: str) -> str:
    """A JSON object stays text, so that settings can be hashed and handed on."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(values := json.loads(text), dict):
            return json.dumps(values)
    raise ValueError('it must be a JSON object, such as {"key": 1}')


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


def _host() -> Any:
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

    host: str = _host()
    port: int = setting(0, "The gRPC port. 0 takes a free one, and prints it.", parse_port)
    health_port: int | None = setting(
        None, "A second port, with only gRPC health and no TLS, for probes that cannot show a certificate.", parse_port
    )


@dataclass(frozen=True)
class WorkerServiceSettings(ServiceSettings):
    shutdown_timeout: float = setting(
        600, "Seconds that a worker gets, after SIGTERM, to finish the answers that no other can take.", parse_seconds
    )


@dataclass(frozen=True)
class PairingSettings:
    """Which workers a tokenizer serves."""

    served_model_name: tuple[str, ...] = setting(
        _SERVED_NAMES,
        "Serve the workers that have one of these names. Default: TOKENYARD_SERVED_MODEL_NAME, or else those that were "
        "given the same MODEL.",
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


@dataclass(frozen=True)
class TokenizerSettings(HubSettings):
    tokenizer: str | None = setting(None, "Where to take the tokenizer from, given like MODEL. Default: the model's.")
    tokenizer_revision: str | None = setting(
        None, "The tokenizer's revision on the hub. Default: --revision for the model's own, and main for another."
    )
    tokenizer_mode: str = setting(
        "auto",
        "`mistral` reads tekken.json or tokenizer.model.v* with mistral-common, and `hf` reads transformers' files. "
        "`auto` takes Mistral's if there are no others.",
        choices=("auto", "hf", "mistral"),
    )
    limit_mm_per_prompt: str | None = setting(
        None,
        'The most images in a prompt, as image=4 or {"image": 4}. Default: 32. Video and audio are never taken.',
        parse_media_limits,
    )
    mm_processor_kwargs: str | None = setting(
        None, "A JSON object that changes how images are resized and sliced.", parse_object
    )
    chat_template: str | None = setting(
        None, "A file that holds a Jinja chat template, or the template itself. Default: the tokenizer's."
    )
    default_chat_template_kwargs: str | None = setting(
        None, "A JSON object of variables for the chat template, under those that a request gives.", parse_object
    )
    enable_auto_tool_choice: bool = setting(False, "Let the model decide whether to call a tool. Needs the next flag.")
    tool_call_parser: str | None = setting(
        None, "How the model writes tool calls.", choices=("hermes", "llama3_json", "minimax_m2", "mistral")
    )
    reasoning_parser: str | None = setting(
        None,
        "How the model writes its reasoning.",
        choices=("deepseek_r1", "minimax_m2", "minimax_m2_append_think", "qwen3"),
    )


@dataclass(frozen=True)
class WorkerSettings(HubSettings):
    served_model_name: tuple[str, ...] = setting(
        _SERVED_NAMES,
        "The names that requests may give as `model`. Answers carry the first. Default: TOKENYARD_SERVED_MODEL_NAME, "
        "or else MODEL as typed.",
    )
    device: str = setting(
        "auto", "Where the model runs. `auto` takes a GPU if there is one.", choices=("auto", "cpu", "cuda")
    )
    backend: str = setting(
        "auto",
        "Whose kernels run the model: ours, or plain torch (`reference`), which is slow and whose answers may depend "
        "on the batch.",
        choices=("auto", "cpu", "cuda", "reference"),
    )
    dtype: str = setting(
        "auto",
        "The type of the weights in memory; `auto` keeps the checkpoint's. On the CPU, sums and activations are "
        "float32, and the KV cache is float16 unless the weights are float32.",
        choices=("auto", "bfloat16", "float16", "float32"),
        aliases={"half": "float16", "float": "float32"},
    )
    quantization: str | None = setting(
        None,
        "The format that the checkpoint must be in. Default: whichever it is in. Nothing is converted.",
        short="-q",
    )
    model_impl: str = setting(
        "auto",
        "Whose model code runs: `auto` takes Tokenyard's if it has the architecture, and else transformers'.",
        choices=("auto", "tokenyard", "transformers"),
        aliases={"vllm": "tokenyard"},
    )
    generation_config: str = setting(
        "auto",
        "Where requests' sampling defaults come from: `auto` is the model's generation_config.json, `vllm` is none, "
        "and anything else is a folder that holds such a file.",
    )
    override_generation_config: str | None = setting(
        None,
        "A JSON object, whose keys replace those of generation_config.json. `max_new_tokens` caps every answer.",
        parse_object,
    )
    max_logprobs: int = setting(
        DEFAULT_MAX_LOGPROBS,
        f"The most alternatives that a request may ask for with each logprob. -1, or anything above {MAX_LOGPROBS:,}, "
        "stands for that many.",
        parse_max_logprobs,
    )
    config_format: str = setting(
        "auto",
        "`hf` reads config.json, and `mistral` reads params.json. `auto` takes whichever there is; of both, "
        "config.json, unless --load-format is `mistral`.",
        choices=("auto", "hf", "mistral"),
    )
    load_format: str = setting(
        "auto",
        "`safetensors` reads model*.safetensors, `mistral` reads consolidated*.safetensors, and `pt` reads *.pt or "
        "pytorch_model*.bin. `hf` takes the first or the last. `auto` and `runai_streamer` take whichever there is; of "
        "several, the safetensors that go with the config. `dummy` reads no checkpoint and makes the weights random, "
        "for benchmarks from a config alone.",
        choices=("auto", "hf", "safetensors", "mistral", "pt", "runai_streamer", "dummy"),
        aliases={"fastsafetensors": "safetensors"},
    )
    model_loader_extra_config: LoaderOptions | None = setting(  # noqa: RUF009
        None,
        "A JSON object. `concurrency` is how many reads each rank has under way: by default 16 from S3, and 8 from "
        "disk. `memory_limit` is the size of its buffer in bytes: by default 8 MiB a read from S3, and 1 MiB a read "
        "from disk.",
        parse_loader_options,
    )
    max_model_len: int | None = setting(
        None,
        "The most tokens in a prompt and its answer together. Default: the model's own limit, or as much of it as "
        "fits in the KV cache. `auto` and -1 ask for that.",
        lambda text: None if text.strip() in ("auto", "-1") else parse_count(text),
    )
    max_num_seqs: int = setting(256, "The most sequences that run at once.", parse_count)
    max_num_batched_tokens: int | None = setting(
        None,
        "The most tokens in one step. Longer prompts are fed in chunks. Default: 512 on the CPU, 2048 on a GPU, and "
        "8192 on one with 70 GiB or more.",
        parse_count,
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache of prompts that start alike.")
    gpu_memory_utilization: float | None = setting(
        None,
        "The share of the device's memory that the worker may take. The KV cache gets what the weights and the largest "
        "step leave of it. Default on a GPU: 0.9 of what is free. On the CPU it is a share of the machine's memory, "
        "and only lowers the cache's default size.",
        parse_share,
    )
    kv_cache_memory_bytes: int | None = setting(
        None,
        "The size of the KV cache, such as 2G. On the CPU it takes memory only as it fills. Default there: 4 GiB or "
        "one full-length sequence, whichever is larger, within half of the memory that the weights leave free.",
        parse_count,
    )
    num_gpu_blocks_override: int | None = setting(
        None, "The size of the KV cache in blocks of 16 tokens, on any device. For testing preemption.", parse_count
    )
    enforce_eager: bool = setting(False, "Use no CUDA graphs. Answers stay the same, and decoding is slower.")
    reproducible: bool = setting(
        True,
        "Keep one order of sums, so that answers do not depend on the batch. With --no-reproducible, cuBLAS takes the "
        "products where it is faster, and NCCL or gloo sums over any number of tensor ranks in its own order.",
    )
    cpu_threads: int | None = setting(
        None, "Threads for the CPU kernels. Default: one a core, within the container's quota.", parse_count
    )
    cpu_instructions: str = setting(
        "auto", "The instruction set of the CPU kernels.", choices=("auto", "avx2", "avx512", "neon")
    )
    speculative_config: SpeculationOptions | None = setting(  # noqa: RUF009
        None,
        'Guess several tokens and check them in one step, which changes no answer. A JSON object: {"method": "ngram"} '
        'looks them up in the text so far, and {"model": NAME} asks a smaller model. `num_speculative_tokens` is the '
        "most at once: by default 8 and 4.",
        parse_speculation_options,
        short="-sc",
    )
    spec_method: str | None = setting(None, "The `method` of --speculative-config: `ngram` or `draft_model`.")
    spec_model: str | None = setting(None, "Its `model`, given like MODEL.")
    spec_tokens: int | None = setting(None, "Its `num_speculative_tokens`.", parse_count)

    @property
    def speculation(self) -> SpeculationOptions | None:
        """The last four together. Raises a diagnosis if they make no sense."""
        return resolve_speculation(self.speculative_config, self.spec_method, self.spec_model, self.spec_tokens)


@dataclass(frozen=True)
class RouterSettings(SharedSettings):
    host: str = _host()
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
