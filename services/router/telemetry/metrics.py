"""The Prometheus metrics, under vLLM's names where it has them. They are gathered when they are scraped."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Protocol

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from ...protocol.inference_pb2 import WorkerLoad
from ...protocol.worker_pb2 import WorkerInfo
from .model_stats import ModelStats
from .request_telemetry import Telemetry


class Worker(Protocol):
    """What the metrics read of a worker's link."""

    address: str
    load: WorkerLoad
    cached: set[int]

    @property
    def open(self) -> bool: ...

    @property
    def waiting(self) -> int: ...


class Model(Protocol):
    """What the metrics read of a model's dispatcher."""

    info: WorkerInfo
    stats: ModelStats

    @property
    def name(self) -> str: ...

    @property
    def workers(self) -> Sequence[Worker]: ...

    @property
    def ready_tokenizers(self) -> int: ...

    @property
    def waiting(self) -> int: ...

    @property
    def paused(self) -> Sized: ...


def _cache_usage(workers: Sequence[Worker]) -> float:
    return sum(each.load.used_blocks for each in workers) / max(1, sum(each.load.total_blocks for each in workers))


_GAUGES: dict[str, tuple[str, Callable[[Model], float]]] = {
    "vllm:num_requests_running": ("Requests that workers run.", lambda m: sum(w.load.running for w in m.workers)),
    "vllm:num_requests_waiting": (
        "Requests that wait, in this router or in a worker.",
        lambda m: m.waiting + sum(w.waiting for w in m.workers),
    ),
    "vllm:kv_cache_usage_perc": ("The share of KV cache in use, from 0 to 1.", lambda m: _cache_usage(m.workers)),
    "vllm:gpu_cache_usage_perc": ("The older name of kv_cache_usage_perc.", lambda m: _cache_usage(m.workers)),
    "tokenyard_requests_queued": ("Requests that wait in this router.", lambda m: m.waiting),
    "tokenyard_requests_paused": ("Answers that wait for slow clients.", lambda m: len(m.paused)),
    "tokenyard_workers": ("Workers that take requests.", lambda m: sum(w.open for w in m.workers)),
    "tokenyard_tokenizers": ("Tokenizers that take requests.", lambda m: m.ready_tokenizers),
}
_WORKER_GAUGES: dict[str, tuple[str, Callable[[Worker], float]]] = {
    "tokenyard_worker_requests_running": ("Requests that a worker runs.", lambda w: w.load.running),
    "tokenyard_worker_requests_waiting": ("Requests that wait in a worker.", lambda w: w.waiting),
    "tokenyard_worker_kv_cache_usage_ratio": ("The share of a worker's KV cache in use.", lambda w: _cache_usage([w])),
    "tokenyard_worker_cached_blocks": ("Blocks in a worker's prefix cache.", lambda w: len(w.cached)),
    "tokenyard_worker_host_tier_usage_ratio": (
        "The share of a worker's host tier that is filled.",
        lambda w: w.load.host_used_blocks / max(1, w.load.host_total_blocks),
    ),
}
# These have their help text, and the attribute of ModelStats that holds them.
_COUNTERS = {
    "vllm:prompt_tokens": ("Tokens in prompts.", "prompt_tokens"),
    "vllm:generation_tokens": ("Tokens that workers have sent.", "generated_tokens"),
    "vllm:prefix_cache_queries": ("Prompt tokens looked up in the prefix cache.", "prompt_tokens"),
    "vllm:prefix_cache_hits": ("Prompt tokens found in the prefix cache.", "cached_tokens"),
    "vllm:num_preemptions": ("Times that a worker preempted a running request.", "preemptions"),
    "vllm:spec_decode_num_drafts": ("Drafts that workers have verified.", "drafts"),
    "vllm:spec_decode_num_draft_tokens": ("Draft tokens that were proposed.", "draft_tokens"),
    "vllm:spec_decode_num_accepted_tokens": ("Draft tokens that were accepted.", "accepted_tokens"),
    "tokenyard_kv_restored_bytes": ("Bytes of KV cache that came back from host tiers.", "restored_bytes"),
    "tokenyard_kv_fetched_bytes": ("Bytes of KV cache that workers fetched from each other.", "fetched_bytes"),
    "tokenyard_kv_fetches_failed": ("Fetches that failed, so that their prefixes were computed.", "failed_fetches"),
}
_LABELLED_COUNTERS = {
    "vllm:request_success": ("Requests that ended without an error.", "finished", "finished_reason"),
    "tokenyard_requests_moved": ("Times that a request was queued again.", "moved", "cause"),
}
_HISTOGRAMS = {
    "vllm:time_to_first_token_seconds": ("From a request's arrival to its first token.", "first_token"),
    "vllm:inter_token_latency_seconds": ("Between an answer's tokens.", "between_tokens"),
    "vllm:time_per_output_token_seconds": ("The older name of inter_token_latency_seconds.", "between_tokens"),
    "vllm:request_time_per_output_token_seconds": ("An answer's mean time between tokens.", "per_token"),
    "vllm:e2e_request_latency_seconds": ("From a request's arrival to its end.", "whole_request"),
    "vllm:request_queue_time_seconds": ("A request's wait in this router's queue.", "queue_time"),
    "vllm:request_prefill_time_seconds": ("From a request's first worker to its first token.", "prefill_time"),
    "vllm:request_inference_time_seconds": ("From a request's first worker to its end.", "inference_time"),
    "vllm:request_max_num_generation_tokens": ("Tokens in a request's longest answer.", "longest_answer"),
    "vllm:request_decode_time_seconds": ("From a request's first token to its end.", "decode_time"),
    "vllm:request_prompt_tokens": ("Tokens in a prompt.", "prompt_length"),
    "vllm:request_generation_tokens": ("Tokens in an answer.", "answer_length"),
}
_MODEL = "model_name"


def make_registry(models: Iterable[Model], telemetry: Telemetry) -> CollectorRegistry:
    """`models` is iterated at every scrape, so pass a live view such as a dict's values."""
    registry = CollectorRegistry()
    registry.register(_FleetCollector(models, telemetry))
    ProcessCollector(registry=registry)
    return registry


class _FleetCollector(Collector):
    def __init__(self, models: Iterable[Model], telemetry: Telemetry) -> None:
        self._models, self._telemetry = models, telemetry

    def collect(self) -> Iterator[Metric]:
        models = list(self._models)
        yield from _gauges(models)
        yield from _counters(models)
        yield from _histograms(models)
        failures = CounterMetricFamily("tokenyard_requests_failed", "Requests that got an error.", labels=["reason"])
        for reason, count in self._telemetry.failures.items():
            failures.add_metric([reason], count)
        yield failures


def _gauges(models: list[Model]) -> Iterator[Metric]:
    for name, (help_text, read) in _GAUGES.items():
        family = GaugeMetricFamily(name, help_text, labels=[_MODEL])
        for model in models:
            family.add_metric([model.name], read(model))
        yield family
    for name, (help_text, read_worker) in _WORKER_GAUGES.items():
        family = GaugeMetricFamily(name, help_text, labels=[_MODEL, "worker"])
        for model in models:
            for worker in model.workers:
                family.add_metric([model.name, worker.address], read_worker(worker))
        yield family
    labels = [_MODEL, "block_size", "num_gpu_blocks"]
    family = GaugeMetricFamily("vllm:cache_config_info", "The KV caches of all workers together.", labels=labels)
    for model in models:
        blocks = sum(worker.load.total_blocks for worker in model.workers)
        family.add_metric([model.name, str(model.info.block_size), str(blocks)], 1)
    yield family


def _counters(models: list[Model]) -> Iterator[Metric]:
    for name, (help_text, attribute) in _COUNTERS.items():
        family = CounterMetricFamily(name, help_text, labels=[_MODEL])
        for model in models:
            family.add_metric([model.name], getattr(model.stats, attribute))
        yield family
    for name, (help_text, attribute, label) in _LABELLED_COUNTERS.items():
        family = CounterMetricFamily(name, help_text, labels=[_MODEL, label])
        for model in models:
            for value, count in getattr(model.stats, attribute).items():
                family.add_metric([model.name, value], count)
        yield family


def _histograms(models: list[Model]) -> Iterator[Metric]:
    for name, (help_text, attribute) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(name, help_text, labels=[_MODEL])
        for model in models:
            histogram = getattr(model.stats, attribute)
            bounds = [*(str(float(bound)) for bound in histogram.bounds), "+Inf"]
            buckets = zip(bounds, itertools.accumulate(histogram.counts), strict=True)
            family.add_metric([model.name], list(buckets), histogram.sum)
        yield family
