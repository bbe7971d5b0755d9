"""Traces, metrics, logs and `tokenyard status`."""

import contextlib
import json
import re
import secrets
import signal
import urllib.parse
import urllib.request

import pytest

from tests.support import rigged
from tests.support.otlp import Receiver
from tests.support.programs import need
from tests.support.servers import Front, Processes, free_port, wait_for
from tokenyard.protocol import inference_pb2 as api

NAME = 'a "model" [red]\\ é\n'  # Every format must keep it as text.
PRIVATE = "confidential"
CHAT = {"messages": [{"role": "user", "content": PRIVATE}], "max_tokens": 9, "ignore_eos": True, "seed": 4}
ENDLESS = {"prompt": [1], "max_tokens": 1_000_000, "ignore_eos": True}


@pytest.fixture(scope="module")
def receiver():
    with Receiver() as receiver:
        yield receiver


@pytest.fixture(scope="module")
def front(long_model, receiver):
    flags = [f"--otlp-traces-endpoint={receiver.grpc_url}", "--log-format=json", "--enable-log-requests"]
    flags += ["--port=0", "--grpc-port=0", f"--served-model-name={NAME}", "--max-num-seqs=1", "--cpu-threads=1"]
    with Processes() as processes:
        process = processes.start("serve", long_model, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": "50"})
        yield Front(process, *process.expect(r'"http_port": (\d+), "grpc_port": (\d+)').groups())


def new_trace(sampled=True):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{'ab' * 8}-0{int(sampled)}"}


def await_spans(receiver, trace_id, count):
    wait_for(lambda: len(receiver.spans(trace_id)) >= count, f"{count} spans")
    return {span.proto.name: span for span in receiver.spans(trace_id)}


@pytest.mark.parametrize("protocol", ["http", "grpc"])
def test_a_request_is_one_trace_across_the_three_services(front, receiver, protocol):
    trace_id, headers = new_trace()
    if protocol == "http":
        front.call("/v1/chat/completions", CHAT, headers)
    else:
        request = api.GenerateRequest(
            messages=CHAT["messages"], sampling={"max_tokens": 9, "ignore_eos": True, "seed": 4}
        )
        list(front.grpc.Generate(request, metadata=list(headers.items())))
    spans = await_spans(receiver, trace_id, 4)
    root = spans.pop(f"chat {NAME}".strip())
    assert (root.service, root.proto.parent_span_id.hex()) == ("tokenyard-router", "ab" * 8)
    assert {name: (span.service, span.proto.parent_span_id) for name, span in spans.items()} == {
        "encode": ("tokenyard-tokenizer", root.proto.span_id),
        "generate": ("tokenyard-worker", root.proto.span_id),
        "detokenize": ("tokenyard-tokenizer", root.proto.span_id),
    }
    assert (
        root.values.items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": NAME,
            "gen_ai.request.seed": 4,
            "gen_ai.request.max_tokens": 9,
            "gen_ai.response.finish_reasons": ["length"],
            "gen_ai.usage.input_tokens": spans["encode"].values["tokenyard.tokens"],
            "gen_ai.usage.output_tokens": 9,
        }.items()
    )
    assert [event.name for event in root.proto.events] == ["queued", "placed", "first token"]


def test_a_trace_that_its_caller_does_not_sample_is_not_sent_and_a_bad_header_starts_a_new_one(front, receiver):
    trace_id, headers = new_trace(sampled=False)
    front.call("/v1/chat/completions", CHAT, headers)
    answer = front.call("/v1/chat/completions", CHAT, {"traceparent": "nonsense"})[1]["id"]
    (root,) = wait_for(lambda: [s for s in receiver.spans() if s.values.get("gen_ai.response.id") == answer], "a span")
    assert len(await_spans(receiver, root.proto.trace_id.hex(), 4)) == 4 and not receiver.spans(trace_id)


def test_nothing_that_a_client_wrote_reaches_a_trace_a_log_or_a_metric(front, receiver):
    labelled = CHAT | dict.fromkeys(("user", "stop", "cache_salt"), PRIVATE)
    bodies = [labelled, CHAT | {"model": PRIVATE}, CHAT | {"messages": [{"role": f"<{PRIVATE}'s>", "content": "a"}]}]
    bodies += [CHAT | {"guided_regex": f"({PRIVATE}"}, CHAT | {"guided_json": {"$ref": f"#/{PRIVATE}"}}]
    for body, spans, error in zip(bodies[:3], (4, 1, 2), (None, "not_found", "invalid"), strict=True):
        trace_id, headers = new_trace()
        front.call("/v1/chat/completions", body, headers | {"Authorization": f"Bearer {PRIVATE}"})
        assert {span.values.get("error.type") for span in await_spans(receiver, trace_id, spans).values()} == {error}
        front.process.expect(trace_id)
    for number, body in enumerate(bodies[3:]):
        assert front.call("/v1/chat/completions", body | {"request_id": f"refused{number}"})[0] == 400
        front.process.expect(f"refused{number}: invalid")
    metrics = front.send("/metrics").getresponse().read().decode()
    assert PRIVATE not in str(receiver.exports) + front.process.output + metrics


def test_json_logs_are_one_object_a_line_and_name_each_request(front, processes):
    reply = front.call("/v1/chat/completions", CHAT)[1]
    front.process.expect(reply["id"])
    failed = processes.start("serve", "./absent", "--port=0", "--log-format=json")
    assert failed.wait() == 1
    lines = [json.loads(line) for line in (front.process.output + failed.output).splitlines()]
    assert all(line.keys() >= {"time", "level", "service", "message"} for line in lines)
    (entry,) = [line for line in lines if line.get("id") == reply["id"]]
    assert (entry["service"], entry["model"], entry["outcome"], entry["completion_tokens"]) == (
        "router",
        NAME,
        "length",
        9,
    )
    assert lines[-1]["level"] == "error" and "no folder" in lines[-1]["because"]


@pytest.mark.slow
def test_the_standard_variables_turn_tracing_on_and_a_drain_stays_in_the_trace(processes, long_model, receiver):
    env = {"OTEL_EXPORTER_OTLP_ENDPOINT": receiver.http_url, "OTEL_EXPORTER_OTLP_PROTOCOL": "http/protobuf"}
    workers = [processes.service("worker", long_model, env=env, program=rigged.PROGRAM) for _ in range(2)]
    front = processes.router(None, *(each.address for each in workers), env=env | {"OTEL_SERVICE_NAME": "edge"})
    front.await_peers(2)
    stream = front.stream(**ENDLESS).read(1)
    for worker in sorted(workers, key=lambda each: -front.peers()[each.address]["answers"]):
        stream.read(front.metric("vllm:generation_tokens_total") + 1)
        if len(front.peers()) == 1:
            stream.close()
        worker.popen.terminate()
        assert worker.wait() == 0
    front.process.popen.terminate()
    assert front.process.wait() == 0  # Each has sent its spans before it ended.
    (root,) = [span for span in receiver.spans() if span.service == "edge"]
    attempts = [span.values for span in receiver.spans(root.proto.trace_id.hex()) if span.proto.name == "generate"]
    assert [(each["tokenyard.attempt"], each["tokenyard.resumed_at"] > 0) for each in attempts] == [
        (0, False),
        (1, True),
    ]
    assert "moved" in [event.name for event in root.proto.events]


def test_opentelemetry_is_not_imported_while_tracing_is_off(processes, tiny):
    env = {"PYTHONPROFILEIMPORTTIME": "1"}
    front = processes.router(None, (worker := processes.service("worker", tiny, env=env)).address, env=env)
    front.await_health(200)
    front.complete(prompt=[1])
    imported = front.process.output + worker.output
    assert "prometheus_client" in imported and "opentelemetry" not in imported


@contextlib.contextmanager
def busy(front):
    """One request runs, one waits in the worker, and one in the router."""
    with contextlib.ExitStack() as streams:
        for _ in range(3):
            streams.callback(front.stream(**ENDLESS).close)
        wait_for(
            lambda: front.metric("tokenyard_worker_requests_waiting") == front.metric("vllm:num_requests_running") == 1,
            "load",
        )
        yield
    wait_for(lambda: not front.metric("vllm:num_requests_running") + front.metric("vllm:num_requests_waiting"), "calm")


def test_the_counters_add_up_to_what_clients_were_told(front):
    names = ["prompt_tokens_total", "prefix_cache_hits_total", "generation_tokens_total", "request_success_total"]
    names += [f"{name}_seconds_count" for name in ("time_to_first_token", "e2e_request_latency", "inter_token_latency")]
    before = [front.metric(f"vllm:{name}", model_name=NAME) for name in names]
    usages = [front.complete(prompt=[7] * 40, max_tokens=5, ignore_eos=True)["usage"] for _ in range(3)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 32, 32]
    grown = [front.metric(f"vllm:{name}", model_name=NAME) - old for name, old in zip(names, before, strict=True)]
    assert grown == [120, 64, 15, 3, 3, 3, 12]


@pytest.mark.slow
def test_a_real_prometheus_scrapes_the_queue_the_cache_and_the_latency(front, processes, tmp_path):
    port, job = (
        free_port(),
        {"job_name": "tokenyard", "static_configs": [{"targets": [f"127.0.0.1:{front.http_port}"]}]},
    )
    (tmp_path / "config.yml").write_text(json.dumps({"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}))
    flags = ["--config.file=config.yml", f"--web.listen-address=127.0.0.1:{port}"]
    processes.start(*flags, program=[need("prometheus")], cwd=tmp_path).expect("ready to receive web requests")
    wait_for(lambda: query(port, "up == 1"), "a scrape")
    with busy(front):
        (waiting,) = wait_for(
            lambda: query(port, "vllm:num_requests_waiting == 2 and vllm:num_requests_running == 1"), "the queue"
        )
    assert waiting["metric"]["model_name"] == NAME
    assert query(port, "max_over_time(vllm:kv_cache_usage_perc[1m]) > 0 < 1")
    assert query(port, 'vllm:cache_config_info{block_size="16"}')
    assert query(port, "histogram_quantile(0.5, vllm:time_to_first_token_seconds_bucket) > 0")


def query(port, expression):
    with urllib.request.urlopen(
        f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(expression)}"
    ) as reply:
        return json.load(reply)["data"]["result"]


@pytest.mark.slow
def test_status_shows_workers_load_and_cache_once_or_live(front, processes):
    with busy(front):
        table = processes.start("status", f"--url={front.url}")
        as_json = processes.start("status", f"--url=grpc://{front.grpc_address}", "--json")
        watch = processes.start("status", f"--url={front.url}", "--watch")
        assert table.wait() == as_json.wait() == 0
        watch.expect(r"Tokens/s *\n.* [1-9][\d,]* *\n")
    fleet, shown = json.loads(as_json.output), re.escape(NAME.replace("\n", "\\n"))
    (worker,) = fleet["workers"]
    assert (fleet["models"][0]["queued"], worker["load"]["running"], worker["answers"]) == (1, 1, 2)
    assert re.search(
        rf"{worker['address']} +ready +{shown} +{worker['weights'][:8]} \S+ +1 +1 +\d+% +\d+%", table.output
    ), table.output
    watch.expect(rf"(?s)Tokens/s.*{worker['address']} +ready +{shown} +{worker['weights'][:8]} \S+ +0 +0 ")
    watch.popen.send_signal(signal.SIGINT)
    assert watch.wait() == 130 and "Traceback" not in watch.output
    assert "tokenyard serve" in processes.diagnosis("status", f"--url=127.0.0.1:{free_port()}")
