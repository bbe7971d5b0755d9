"""The worker's settings. Those for tensor, pipeline and data parallelism are in parallel.py."""

from dataclasses import dataclass

from ..requests.limits import DEFAULT_MAX_LOGPROBS, MAX_LOGPROBS
from ..units import parse_count
from .fields import setting
from .loader import LoaderOptions, parse_loader_options
from .parsers import parse_max_logprobs, parse_object, parse_seconds, parse_share
from .shared import DEFAULT_SERVED_NAMES, HubSettings, ServiceSettings
from .speculation import SpeculationOptions, parse_speculation_options, resolve_speculation


@dataclass(frozen=True)
class WorkerServiceSettings(ServiceSettings):
    shutdown_timeout: float = setting(
        600, "Seconds that a worker gets, after SIGTERM, to finish the answers that no other can take.", parse_seconds
    )


@dataclass(frozen=True)
class WorkerSettings(HubSettings):
    served_model_name: tuple[str, ...] = setting(
        DEFAULT_SERVED_NAMES,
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
