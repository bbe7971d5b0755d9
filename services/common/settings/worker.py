"""The worker's settings. Those for tensor, pipeline and data parallelism are in parallel.py."""

from dataclasses import dataclass

from ..requests.limits import DEFAULT_MAX_LOGPROBS, MAX_LOGPROBS
from ..units import parse_count
from .adapters import NamedAdapter, parse_adapter
from .fields import setting
from .loader import LoaderOptions, parse_loader_options
from .parsers import parse_max_logprobs, parse_object, parse_seconds, parse_share
from .pooling import PoolerOptions, parse_pooler_options
from .shared import DEFAULT_SERVED_NAMES, HubSettings, ServiceSettings
from .speculation import SpeculationOptions, parse_speculation_options, resolve_speculation


@dataclass(frozen=True)
class WorkerServiceSettings(ServiceSettings):
    shutdown_timeout: float = setting(
        600,
        "After SIGTERM, how many seconds a worker gets to finish the requests that no other worker can take over.",
        parse_seconds,
    )
    role: str = setting(
        "both",
        "Routers send long prompts to `prefill` workers, and have the others go on with the answers. If one role has "
        "no worker, the other does both.",
        choices=("both", "prefill", "decode"),
    )


@dataclass(frozen=True)
class WorkerSettings(HubSettings):
    served_model_name: tuple[str, ...] = setting(
        DEFAULT_SERVED_NAMES,
        "The names that requests may give as `model`. Responses carry the first. Default: "
        "TOKENYARD_SERVED_MODEL_NAME, or else MODEL as typed.",
    )
    device: str = setting(
        "auto", "Where the model runs. `auto` takes a GPU if there is one.", choices=("auto", "cpu", "cuda")
    )
    backend: str = setting(
        "auto",
        "The kernels that run the model. `cpu` and `cuda` are Tokenyard's own. `reference` is plain torch, which is "
        "slow and not batch invariant.",
        choices=("auto", "cpu", "cuda", "reference"),
    )
    dtype: str = setting(
        "auto",
        "The data type of the weights in memory; `auto` keeps the checkpoint's. On the CPU, accumulation is "
        "float32, and the KV cache is float16 unless the weights are float32.",
        choices=("auto", "bfloat16", "float16", "float32"),
        aliases={"half": "float16", "float": "float32"},
    )
    kv_cache_dtype: str = setting(
        "auto",
        "The data type of the KV cache. `fp8` (e4m3) holds twice the tokens, and uses the checkpoint's scales if it "
        "has any. `auto` follows --dtype, as do the names of the 16-bit types.",
        choices=("auto", "fp8"),
        aliases={"fp8_e4m3": "fp8", "bfloat16": "auto", "float16": "auto"},
    )
    kv_cache_dtype_skip_layers: tuple[str, ...] = setting(
        (), "The layers that --kv-cache-dtype leaves alone: their numbers, or `sliding_window` for all that have one."
    )
    quantization: str | None = setting(
        None,
        "`fp8`, `int8` or `int4` quantizes a plain checkpoint as it loads. A quantized checkpoint needs no flag, and "
        "this one may only name its method.",
        short="-q",
    )
    model_impl: str = setting(
        "auto",
        "The model implementation. `auto` uses Tokenyard's built-in one if it has the architecture, and otherwise the "
        "transformers implementation.",
        choices=("auto", "tokenyard", "transformers"),
        aliases={"vllm": "tokenyard"},
    )
    generation_config: str = setting(
        "auto",
        "Where the default sampling parameters come from: `auto` reads the model's generation_config.json, `vllm` "
        "reads no file, and any other value is a folder that holds such a file.",
    )
    override_generation_config: str | None = setting(
        None,
        "A JSON object whose keys replace those of generation_config.json. `max_new_tokens` caps the length of every "
        "answer.",
        parse_object,
    )
    max_logprobs: int = setting(
        DEFAULT_MAX_LOGPROBS,
        f"The maximum number of top logprobs that a request may ask for. -1, or anything above {MAX_LOGPROBS:,}, means "
        f"{MAX_LOGPROBS:,}.",
        parse_max_logprobs,
    )
    config_format: str = setting(
        "auto",
        "`hf` reads config.json, and `mistral` reads params.json. `auto` reads whichever exists. If both do, it reads "
        "config.json, unless --load-format is `mistral`.",
        choices=("auto", "hf", "mistral"),
    )
    load_format: str = setting(
        "auto",
        "`safetensors` reads model*.safetensors, `mistral` reads consolidated*.safetensors, and `pt` reads *.pt or "
        "pytorch_model*.bin. `hf` reads safetensors, or else PyTorch's files. `auto` and `runai_streamer` read "
        "whichever exists, and prefer the safetensors that match the config's format. `dummy` uses random weights, "
        "for benchmarks from a config alone.",
        choices=("auto", "hf", "safetensors", "mistral", "pt", "runai_streamer", "dummy"),
        aliases={"fastsafetensors": "safetensors"},
    )
    model_loader_extra_config: LoaderOptions | None = setting(  # noqa: RUF009
        None,
        "A JSON object of options for the weight loader. `concurrency` is each rank's number of parallel reads: by "
        "default 16 from S3 and 8 from disk. `memory_limit` is the size of its buffer in bytes: by default 8 MiB per "
        "read from S3, and 1 MiB per read from disk.",
        parse_loader_options,
    )
    max_model_len: int | None = setting(
        None,
        "The context length: the maximum number of tokens in a prompt and its answer together. Default, also given as "
        "`auto` or -1: the model's own limit, or as much of it as fits in the KV cache.",
        lambda text: None if text.strip() in ("auto", "-1") else parse_count(text),
    )
    max_num_seqs: int = setting(256, "The maximum number of sequences that run at once.", parse_count)
    max_num_batched_tokens: int | None = setting(
        None,
        "The maximum number of tokens in one step. Longer prompts are prefilled in chunks. Default: 512 on the CPU, "
        "2048 on a GPU, and 8192 on a GPU with 70 GiB or more.",
        parse_count,
    )
    enable_prefix_caching: bool = setting(True, "Reuse the KV cache for prompts that share a prefix.")
    gpu_memory_utilization: float | None = setting(
        None,
        "The fraction of the device's memory that the worker may use. The KV cache gets what is left after the "
        "weights and the largest step. Default on a GPU: 0.9 of the free memory. On the CPU it is a fraction of the "
        "machine's memory, and can only lower the cache's default size.",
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
    enforce_eager: bool = setting(False, "Do not use CUDA graphs. Answers stay the same, and decoding is slower.")
    reproducible: bool = setting(
        True,
        "Use batch-invariant kernels, so that an answer does not depend on the other requests in its batch. With "
        "--no-reproducible, cuBLAS does the matrix products wherever it is faster, whatever its order of sums, and "
        "NCCL or gloo does the all-reduce in its own order.",
    )
    cpu_threads: int | None = setting(
        None,
        "The number of threads for the CPU kernels. Default: one per core, within the container's CPU quota.",
        parse_count,
    )
    cpu_instructions: str = setting(
        "auto", "The instruction set of the CPU kernels.", choices=("auto", "avx2", "avx512", "neon")
    )
    cpu_activations: str = setting(
        "float32",
        "The type in which activations meet bfloat16 weights on the CPU. `bfloat16` rounds them first, as a GPU does, "
        "which changes answers slightly. It needs AVX512-BF16, and speeds up prefill and large batches on AMD's Zen 5.",
        choices=("float32", "bfloat16"),
    )
    stream_delay: float | None = setting(
        None,
        "How many seconds a token may wait so that it is sent with the next ones. At most 7 of an answer's tokens "
        "wait, and never its first, its last, or one with logprobs. Default: 0.03 on the CPU, where the services share "
        "the model's cores, and 0 on a GPU.",
        parse_seconds,
    )
    speculative_config: SpeculationOptions | None = setting(  # noqa: RUF009
        None,
        "Speculative decoding, which verifies several draft tokens in one step and changes no answer. A JSON object: "
        '{"method": "ngram"} drafts by prompt lookup, {"method": "mtp"} with the checkpoint\'s own MTP layer, and '
        '{"model": NAME} with a smaller model. '
        "`num_speculative_tokens` is the maximum per step: by default 8 for ngram, 3 for mtp, and 4 for a draft model.",
        parse_speculation_options,
        short="-sc",
    )
    spec_method: str | None = setting(None, "The `method` of --speculative-config: `ngram`, `mtp` or `draft_model`.")
    spec_model: str | None = setting(
        None, "The `model` of --speculative-config: the draft model's hub name, folder or S3 prefix."
    )
    spec_tokens: int | None = setting(None, "The `num_speculative_tokens` of --speculative-config.", parse_count)
    kv_offloading_size: str | None = setting(
        None,
        "How many GiB of host memory, for all of a worker's ranks together, keep the blocks that the KV cache evicts. "
        "It is taken only as it fills.",
    )
    swap_space: str | None = setting(None, "The same as --kv-offloading-size, which overrides it, but for each rank.")
    runner: str = setting(
        "auto",
        "`generate` serves text generation, and `pooling` serves embeddings, scores or classes. `auto` tells them "
        "apart by the checkpoint's files.",
        choices=("auto", "generate", "pooling"),
    )
    convert: str = setting(
        "auto",
        "`embed` serves any built-in model as an embedding model, and `classify` as a classifier, which needs a head.",
        choices=("auto", "embed", "classify"),
        aliases={"none": "auto"},
    )
    task: str = setting(
        "auto",
        "The older form of --runner and --convert.",
        choices=("auto", "generate", "embed", "classify"),
        aliases={"embedding": "embed", "score": "classify"},
    )
    pooler_config: PoolerOptions | None = setting(  # noqa: RUF009
        None,
        "A JSON object that replaces what a pooling model's files say: `pooling_type` (CLS, MEAN, LAST or MAX), "
        "`use_activation`, `dimensions`, `task`, `logit_mean` and `logit_sigma`.",
        parse_pooler_options,
    )
    enable_lora: bool = setting(False, "Serve LoRA adapters. --lora-modules and --allowed-lora-sources imply it.")
    lora_modules: tuple[NamedAdapter, ...] = setting(
        (), "Adapters to serve, each as NAME=PATH. PATH is a folder, a hub name or an S3 prefix.", parse_adapter
    )
    allowed_lora_sources: tuple[str, ...] = setting(
        (),
        "Let /v1/load_lora_adapter and /v1/unload_lora_adapter be used, with adapters from within these places: "
        "folders, s3://BUCKET/PREFIX, or hf://OWNER for the hub.",
    )
    max_loras: int | None = setting(
        None,
        "How many adapters the device holds, and so how many one step may have. The others wait in host memory. "
        "Default: all of them, up to 8.",
        parse_count,
    )
    max_lora_rank: int | None = setting(
        None,
        "The highest rank that an adapter may have. Default: the highest in --lora-modules, and at least 16 with "
        "--allowed-lora-sources.",
        parse_count,
    )
    enable_lora_embedding_modules: bool = setting(
        False, "Keep room for adapters that are loaded at run time to change the embedding and the output head."
    )
    lora_modules_to_save: tuple[str, ...] = setting(
        (),
        "Keep room for adapters that are loaded at run time to replace these modules whole, named as in PEFT's "
        "`modules_to_save`, such as lm_head.",
    )

    def stream_delay_on(self, on_gpu: bool) -> float:
        usual = 0 if on_gpu else 0.03
        return usual if self.stream_delay is None else self.stream_delay

    def caches_in_fp8(self, layer: int, window: int) -> bool:
        names = {str(layer), "sliding_window" if window else ""}
        return self.kv_cache_dtype == "fp8" and names.isdisjoint(self.kv_cache_dtype_skip_layers)

    @property
    def speculation(self) -> SpeculationOptions | None:
        """--speculative-config and the --spec-* flags together. Raises a diagnosis if they conflict."""
        return resolve_speculation(self.speculative_config, self.spec_method, self.spec_model, self.spec_tokens)
