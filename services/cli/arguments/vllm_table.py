"""Every flag of `vllm serve`, with what it does here. docs/vllm-flags.md is written from this table.

A flag is given as NAME for a switch, NAME= if it takes a value, and NAME=* if it takes several. Values after the =,
split by |, ask for what Tokenyard does anyway. A short name follows a comma.
"""

from typing import NamedTuple


class Group(NamedTuple):
    flags: str
    why: str
    fix: str = "leave it out"


# Each is a setting here too, so its meaning is in docs/settings.md.
WORKS = """
    allowed-local-media-path allowed-media-domains allowed-origins api-key chat-template config config-format
    data-parallel-rank data-parallel-size default-chat-template-kwargs device distributed-timeout-seconds download-dir
    dtype enable-auto-tool-choice enable-expert-parallel enable-log-requests enable-prefix-caching
    enable-request-id-headers enforce-eager generation-config gpu-memory-utilization grpc-port headless hf-overrides
    hf-token host kv-cache-dtype kv-cache-dtype-skip-layers kv-cache-memory-bytes language-model-only
    limit-mm-per-prompt load-format master-addr master-port max-logprobs
    max-model-len max-num-batched-tokens max-num-seqs mm-processor-kwargs model model-impl model-loader-extra-config
    nnodes node-rank num-gpu-blocks-override otlp-traces-endpoint override-generation-config pipeline-parallel-size port
    quantization reasoning-parser revision scheduling-policy seed served-model-name shutdown-timeout skip-tokenizer-init
    spec-method spec-model spec-tokens speculative-config ssl-certfile ssl-keyfile tensor-parallel-size tokenizer
    tokenizer-mode tokenizer-revision tool-call-parser trust-remote-code
    runner convert task pooler-config enable-lora lora-modules max-loras max-lora-rank enable-lora-embedding-modules
"""
RENAMED = {
    "--disable-log-requests": "--no-enable-log-requests",
    "--no-disable-log-requests": "--enable-log-requests",
    "--max-num-queued-reqs": "--max-queued-requests",
    "--device-memory-utilization": "--gpu-memory-utilization",
    "--override-pooler-config": "--pooler-config",
    "--speculative-model": "--spec-model",
    "--num-speculative-tokens": "--spec-tokens",
    "--ngram-prompt-lookup-min": "--speculative-config.prompt_lookup_min",
    "--ngram-prompt-lookup-max": "--speculative-config.prompt_lookup_max",
}
# Switches that an older vLLM let `true` or `false` follow.
ONCE_TOOK_A_VALUE = ("--enable-chunked-prefill", "--multi-step-stream-outputs")

CHANGES_NOTHING = (
    Group(
        "preemption-mode= kv-offloading-backend=",
        "evicted and preempted blocks go to host memory if --kv-offloading-size or --swap-space gives them room",
    ),
    Group(
        "kv-events-config= kv-transfer-config= ec-transfer-config= ec-manager-config=",
        "workers behind one router fetch blocks from each other, and --role sets prefill apart from decode",
    ),
    Group(
        "cpu-offload-gb= cpu-offload-params=* offload-backend= offload-group-size= offload-num-in-group= "
        "offload-prefetch-step= offload-params=*",
        "all weights stay on the device, and the start is refused if they do not fit",
    ),
    Group(
        "block-size= prefix-caching-hash-algo= prefix-cache-retention-interval= prefix-match-unit= "
        "disable-hybrid-kv-cache-manager use-v2-block-manager "
        "enable-extensible-kv-cache swa-bounded-replay",
        "the KV cache has one layout, in blocks of 16 tokens",
    ),
    Group(
        "calculate-kv-scales quantization-param-path=",
        "an FP8 cache takes its scales from the checkpoint, or else they are 1, so that answers repeat",
    ),
    Group(
        "num-scheduler-steps= multi-step-stream-outputs async-scheduling disable-async-output-proc "
        "num-lookahead-slots= scheduler-delay-factor= prefill-schedule-interval= watermark= scheduler-reserve-full-isl "
        "max-num-scheduled-tokens= performance-mode=",
        "the scheduler plans every step, and on a GPU does so while the last one runs",
    ),
    Group("stream-interval=", "tokens are sent together by time, as --stream-delay sets it, and not by count"),
    Group(
        "enable-chunked-prefill disable-chunked-mm-input long-prefill-token-threshold= max-num-partial-prefills= "
        "max-long-partial-prefills= long-prefill-token-threshold-adaptive",
        "chunked prefill is always on, with chunks of up to --max-num-batched-tokens",
    ),
    Group("max-num-active-seqs=", "--max-num-seqs alone bounds the sequences that run"),
    Group("max-num-queued-tokens=", "the queue is bounded by --max-queued-requests"),
    Group(
        "speculative-disable-by-batch-size= speculative-max-model-len=",
        "speculation stops by itself where it does not pay, and accepts a draft token only if it is the one sampled",
    ),
    Group(
        "compilation-config=,-cc optimization-level=,-O cudagraph-capture-sizes=* max-cudagraph-capture-size= "
        "cuda-graph-sizes=* max-seq-len-to-capture= kernel-config= ir-op-priority= attention-backend= "
        "attention-config=,-ac moe-backend= linear-backend= enable-flashinfer-autotune enable-bf16x3-router-gemm "
        "disable-cascade-attn gdn-prefill-backend= kda-prefill-backend= use-fp64-gumbel enable-cumem-allocator "
        "enable-batch-sharded-sampling allow-deprecated-quantization additional-config= "
        "kda-decode-backend= sparse-indexer-topk-backend= monokernel max-context-len-to-capture= "
        "override-attention-dtype=",
        "Tokenyard has its own kernels, and tunes them as it starts",
    ),
    Group(
        "distributed-executor-backend= data-parallel-backend=,-dpb worker-use-ray ray-workers-use-nsight "
        "cpu-distributed-timeout-seconds=",
        "ranks are plain processes, and several machines need --nnodes",
    ),
    Group(
        "all2all-backend= enable-dbo ubatch-size= dbo-decode-token-threshold= "
        "dbo-prefill-token-threshold= dp-sync-interval= disable-nccl-for-dp-synchronization enable-nccl-comm-suspend "
        "dcp-comm-backend= dcp-q-replicate dcp-kv-cache-interleave-size= cp-kv-cache-interleave-size= "
        "decode-context-parallel-size=,-dcp enable-hc-sp enable-shm-tensor-arena shm-tensor-arena-slots= "
        "shm-tensor-arena-slot-mb=",
        "ranks always use the same collectives, over the library that --collectives names",
    ),
    Group("prefill-context-parallel-size=,-pcp", "a prompt is not split over ranks; -tp or -pp can use those GPUs"),
    Group(
        "data-parallel-address=,-dpa data-parallel-rpc-port=,-dpp data-parallel-supervisor-port= "
        "dp-supervisor-probe-interval-s= dp-supervisor-probe-timeout-s= dp-supervisor-probe-failure-threshold=",
        "replicas never talk to each other",
    ),
    Group(
        "enable-eplb eplb-config= expert-placement-strategy= enable-ep-weight-filter",
        "each rank reads and keeps its own experts",
    ),
    Group(
        "numa-bind numa-bind-nodes=* numa-bind-cpus=*", "the operating system places the ranks; numactl can bind them"
    ),
    Group(
        "enable-fault-tolerance fault-tolerance-config= watchdog-config=", "`serve` always starts a dead service again"
    ),
    Group(
        "safetensors-load-strategy= safetensors-prefetch-num-threads= safetensors-prefetch-block-size= "
        "ignore-patterns=* use-tqdm-on-load pt-load-map-location= max-parallel-loading-workers=",
        "each rank reads only its share of the safetensors files; see --model-loader-extra-config",
    ),
    Group(
        "disable-frontend-multiprocessing api-server-count=,-asc renderer-num-workers= tokenizer-pool-size= "
        "tokenizer-pool-type= tokenizer-pool-extra-config=",
        "the router and the tokenizer are always processes of their own",
    ),
    Group(
        "uvicorn-log-level= disable-uvicorn-access-log disable-access-log-for-endpoints= disable-log-stats "
        "aggregate-engine-logging max-log-len= enable-log-outputs enable-log-deltas log-error-stack log-config-file= "
        "enable-logging-iteration-details fail-on-environ-validation jit-monitor-mode= jit-monitor-verbose "
        "logging-config=",
        "only --enable-log-requests logs requests, and never their text",
    ),
    Group(
        "show-hidden-metrics-for-version= collect-detailed-traces=* kv-cache-metrics kv-cache-metrics-sample= "
        "cudagraph-metrics enable-mfu-metrics enable-layerwise-nvtx-tracing profiler-config= "
        "enable-server-load-tracking custom-histogram-buckets=",
        "the contents of /metrics and the traces are fixed",
    ),
    Group("enable-prompt-tokens-details", "usage always counts cached tokens"),
    Group(
        "disable-fastapi-docs enable-offline-docs h11-max-incomplete-event-size= h11-max-header-count= "
        "sse-keep-alive-interval= max-tokenize-tokens=",
        "the HTTP server has its own headers, limits and /openapi.json",
    ),
    Group(
        "guided-decoding-disable-fallback enable-reasoning",
        "llguidance does all structured output, and --reasoning-parser alone turns reasoning on",
    ),
    Group(
        "trust-request-chat-template trust-request-mm-kwargs enable-prompt-embeds enable-mm-embeds",
        "a request that brings its own template, processor options or embeddings gets a 400",
    ),
    Group(
        "lora-dtype= max-cpu-loras= fully-sharded-loras specialize-active-lora",
        "every adapter is held in host memory in the model's type, and is split over the ranks as the model is",
    ),
    Group(
        "lora-target-modules=* lora-extra-vocab-size= enable-tower-connector-lora enable-mixed-moe-lora-format "
        "enable-moe-shared-loras max-lora-cls-labels= enable-prompt-adapter",
        "an adapter is applied whole, or is refused with the name of the part that cannot be",
    ),
    Group(
        "mm-processor-cache-gb= mm-processor-cache-type= disable-mm-preprocessor-cache mm-hasher-algorithm= "
        "mm-shm-cache-max-object-size-mb= mm-encoder-tp-mode= mm-encoder-attn-backend= skip-mm-profiling "
        "mm-tensor-ipc= mm-processor-device= mm-ipc-gpu-memory-gb= mm-device-do-normalize interleave-mm-strings",
        "images keep their place in the text, are encoded on rank 0, and are cached by content",
    ),
    Group("video-pruning-rate= video-pruning-method=", "no video is taken"),
    Group(
        "mamba-backend= mamba-ssu-algorithm= enable-mamba-cache-stochastic-rounding mamba-cache-philox-rounds= "
        "mamba-cache-dtype= mamba-ssm-cache-dtype= mamba-block-size= mamba-cache-mode= replayssm-buffer-len= "
        "use-replayssm enable-mamba-shared-prefix-checkpoint",
        "a recurrent state is always float32, and its snapshots are always in the prefix cache",
    ),
    Group("kv-sharing-fast-prefill", "every layer runs on every token of a prompt"),
    Group(
        "diffusion-config=,-dc engram-config=",
        "the kinds of model that it is for are not served",
    ),
    Group(
        "cohere-is-reasoning-model cohere-format= enable-flash-late-interaction "
        "enable-sleep-mode sleep-mode-backend= sleep-mode-offload-cudagraph sleep-preserve-parameter-names=* "
        "checkpoint-prepare-on-startup weight-transfer-config= enable-tokenizer-info-endpoint enable-scale-out "
        "enable-elastic-ep elastic-ep-max-dp-size=",
        "the routes that it is for are not served",
    ),
)

# In vLLM these may change an answer. A released Tokenyard starts with them, so their notice says that.
NOT_APPLIED = (
    Group(
        "structured-outputs-config= guided-decoding-backend=auto|guidance",
        "llguidance does all structured output, with its own rules for blanks and extra properties",
        "name a reasoning parser with --reasoning-parser, and put other rules in the schema",
    ),
    Group(
        "chat-template-content-format=auto",
        "Tokenyard chooses whether a template gets a message's content as a text or as parts",
        "see the prompt with /tokenize",
    ),
    Group(
        "spec-decoding-acceptance-method=rejection_sampler",
        "a draft token is accepted only if it is the one sampled",
    ),
    Group(
        "fingerprint-mode= fingerprint-value= per-request-spec-decode-metrics=none",
        "no flag adds a field to a response, or sets its `system_fingerprint`",
    ),
    Group("anthropic-disabled-thinking-effort=", "disabled thinking sets only the template's enable_thinking"),
)

# Settings of the router that a worker alone takes with a notice, where it refuses the router's others.
FOR_THE_ROUTER = Group("scheduling-policy= enable-request-id-headers", "the router does that, so give it there")

REFUSED = (
    Group(
        "default-mm-loras= prompt-adapters=*",
        "the only adapters are LoRAs, which a request chooses by its `model`",
        "use --lora-modules",
    ),
    Group(
        "quantization-config= mm-encoder-attn-dtype= mm-encoder-fp8-scale-path= "
        "mm-encoder-fp8-scale-save-path= mm-encoder-fp8-scale-save-margin=",
        "only the KV cache and the language model's weights are quantized here, in the ways that --quantization names",
        "leave it out; tokenyard check shows what then fits",
    ),
    Group("mm-encoder-only", "a vision tower runs only as a part of its model"),
    Group(
        "rope-scaling= rope-theta= disable-sliding-window hf-config-path=",
        "the config comes with the model",
        "change its keys with --hf-overrides",
    ),
    Group("code-revision=", "a model's code comes from the revision of its weights", "use --revision"),
    Group("media-io-kwargs=", "there are no options for decoding media", "see --mm-processor-kwargs"),
    Group("logprobs-mode=raw_logprobs", "logprobs are always the model's own, from before any sampling setting"),
    Group(
        "logits-processors=* logits-processor-pattern= io-processor-plugin= tool-parser-plugin= "
        "reasoning-parser-plugin= middleware= scheduler-cls= worker-cls=auto worker-extension-cls= "
        "model-class-overrides= tool-server=",
        "there are no plug-ins",
    ),
    Group("reasoning-config=", "the reasoning parser's own markers decide what is reasoning", "use --reasoning-parser"),
    Group("reasoning-effort-map=", "a request's effort reaches the template as it is", "map it in --chat-template"),
    Group("watermark-config=", "answers are not watermarked"),
    Group(
        "response-role=assistant return-tokens-as-token-ids enable-force-include-usage enable-per-request-metrics "
        "enable-return-routed-experts return-sampling-mask exclude-tools-when-tool-choice-none tool-strict-level=auto "
        "aux-output-config=",
        "no flag changes the shape of requests or answers",
        "leave it out, and ask in each request where the API has a field for it",
    ),
    Group("enable-trace-replay", "a request cannot dictate its answer's tokens"),
    Group("tokens-only", "vLLM's route for token ids is not served", "use --skip-tokenizer-init and /v1/completions"),
    Group("grpc", "vLLM's gRPC service is not served", "leave it out, and use Tokenyard's own on --grpc-port"),
    Group("uds= root-path=", "the router listens on a TCP port, at its root", "put a reverse proxy in front of it"),
    Group(
        "ssl-ca-certs= ssl-cert-reqs=0 ssl-ciphers= enable-ssl-refresh",
        "the router asks clients for no certificate, and reads its own once",
        "use --api-key, or end TLS at a proxy",
    ),
    Group(
        'allow-credentials allowed-methods=["*"] allowed-headers=["*"]',
        "CORS is set by origin alone, and without cookies",
        "use --allowed-origins",
    ),
    Group("device-ids=", "ranks take the visible GPUs in order", "set CUDA_VISIBLE_DEVICES"),
    Group(
        "data-parallel-size-local=,-dpl data-parallel-start-rank=,-dpr data-parallel-hybrid-lb,-dph "
        "data-parallel-external-lb,-dpe data-parallel-multi-port-external-lb,-dpm",
        "-dp divides one machine, and replicas never talk to each other",
        "start each replica with tokenyard worker, and give them all to one tokenyard router",
    ),
)

FOREIGN = (*CHANGES_NOTHING, *NOT_APPLIED, FOR_THE_ROUTER, *REFUSED)
