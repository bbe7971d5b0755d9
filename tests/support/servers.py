"""Real `tokenyard` processes, on free loopback ports."""

import atexit
import contextlib
import functools
import http.client
import json
import math
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import grpc
import psutil

from tokenyard.protocol import inference_pb2_grpc

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PATIENCE = 120
_SPARE_PORTS = range(20000, 29000)  # Below those that the kernel gives to connections, and to listeners on port 0.


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    """A TCP port that stays free: no other call gives it, in any process, for as long as this one lives."""
    for port in _SPARE_PORTS:
        with contextlib.suppress(OSError), contextlib.ExitStack() as attempt:
            # The UDP port of the same number is the claim on it.
            attempt.enter_context(socket.socket(type=socket.SOCK_DGRAM)).bind(("127.0.0.1", port))
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
            atexit.register(attempt.pop_all().close)
            return port
    raise OSError(f"no port is free in {_SPARE_PORTS}")


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def health(address, service=""):
    """Whether the standard health service says that it is serving."""
    from grpc_health.v1 import health_pb2, health_pb2_grpc  # A GPU host may lack the package.

    with grpc.insecure_channel(address) as channel:
        request = health_pb2.HealthCheckRequest(service=service)
        reply = health_pb2_grpc.HealthStub(channel).Check(request, timeout=PATIENCE)
    return reply.status == health_pb2.HealthCheckResponse.SERVING


class Process:
    def __init__(self, arguments, program=(sys.executable, "-m", "tokenyard"), env=None, **options):
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        environment = os.environ | {"VLLM_API_KEY": "", "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""} | (env or {})
        streams = {"stdin": subprocess.DEVNULL, "stdout": self._log, "stderr": self._log}
        self.popen = subprocess.Popen([*program, *map(str, arguments)], env=environment, **streams | options)

    @property
    def output(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode()

    def expect(self, pattern):
        def found():
            ended = self.popen.poll() is not None
            match = re.search(pattern, self.output)
            assert match or not ended, self.output
            return match

        try:
            return wait_for(found, pattern)
        except AssertionError as error:
            error.add_note(self.output)
            raise

    def wait(self):
        return self.popen.wait(PATIENCE)

    def peak_memory(self):
        """In MiB, of the largest among it and its descendants."""
        family = [own := psutil.Process(self.popen.pid), *own.children(recursive=True)]
        statuses = "".join(Path(f"/proc/{each.pid}/status").read_text() for each in family)
        return max(map(int, re.findall(r"VmHWM:\s*(\d+)", statuses))) >> 10

    def children(self):
        return {child.cmdline()[4]: child for child in psutil.Process(self.popen.pid).children()}


class Front:
    """A router's two APIs."""

    def __init__(self, process, http_port, grpc_port):
        self.process, self.http_port = process, int(http_port)
        self.url, self.grpc_address = f"http://127.0.0.1:{http_port}/v1", f"127.0.0.1:{grpc_port}"
        self.channel = grpc.insecure_channel(self.grpc_address)
        self.grpc = inference_pb2_grpc.InferenceStub(self.channel)

    @functools.cached_property
    def openai(self):
        import openai  # Some hosts that start servers lack the package.

        return openai.OpenAI(base_url=self.url, api_key="unused", max_retries=0, timeout=PATIENCE)

    def send(self, path, body=None, headers=None):
        """Return the connection, with the response unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.http_port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def call(self, path, body=None, headers=None):
        """Return the status, and the JSON or the list of events."""
        return read_response(self.send(path, body, headers))

    def complete(self, **body):
        status, reply = self.call("/v1/completions", {"temperature": 0, "return_token_ids": True} | body)
        assert status == 200, reply
        return reply

    def await_health(self, status):
        wait_for(lambda: self.call("/health")[0] == status, f"/health to be {status}")

    def stream(self, **body):
        return Stream(self, body)

    def peers(self, kind="workers", state="ready"):
        """By address."""
        return {peer["address"]: peer for peer in self.call("/status")[1][kind] if peer["state"] == state}

    def await_peers(self, count, kind="workers"):
        wait_for(lambda: len(self.peers(kind)) == count, f"{count} {kind}")

    def metric(self, name, **labels):
        """Summed over the series that have these labels."""
        from prometheus_client.parser import text_string_to_metric_families

        with contextlib.closing(self.send("/metrics")) as connection:
            families = text_string_to_metric_families(connection.getresponse().read().decode())
        named = [sample for family in families for sample in family.samples if sample.name == name]
        assert named, f"there is no {name}"
        return sum(sample.value for sample in named if labels.items() <= sample.labels.items())


class Stream:
    """A completion that is read a little at a time."""

    def __init__(self, front, body):
        self.connection = front.send("/v1/completions", body | {"stream": True, "return_token_ids": True})
        self.response = self.connection.getresponse()
        assert self.response.status == 200, self.response.read()
        self.text, self.token_ids, self.logprobs, self.finish_reason, self.error = "", [], [], None, None

    def read(self, tokens=math.inf):
        """Until there are that many in all, or the end."""
        while len(self.token_ids) < tokens and (line := self.response.readline()):
            event = json.loads(line[6:]) if line.startswith(b"data: {") else {}
            self.error = event.get("error", self.error)
            for choice in event.get("choices", ()):
                self.text += choice["text"]
                self.token_ids += choice["token_ids"]
                self.logprobs += choice["logprobs"]["top_logprobs"] if choice["logprobs"] else []
                self.finish_reason = choice["finish_reason"]
        return self

    def whole(self):
        self.read()
        assert self.finish_reason and not self.error, self.error
        return self.text, self.token_ids, self.logprobs, self.finish_reason

    def close(self):
        self.connection.close()


def read_response(connection):
    response = connection.getresponse()
    text = response.read().decode()
    connection.close()
    if response.headers["Content-Type"] != "text/event-stream":
        return response.status, json.loads(text)
    *events, done, end = text.split("\n\n")
    assert (done, end) == ("data: [DONE]", "")
    return response.status, [json.loads(event.removeprefix("data: ")) for event in events]


class Processes:
    """Starts processes, and ends those that it started."""

    def __init__(self):
        self._started = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.popen.kill()
            process.wait()

    def start(self, *arguments, **options):
        self._started.append(Process(arguments, **options))
        return self._started[-1]

    def serve(self, model, *flags, **options):
        process = self.start("serve", model, "--port=0", "--grpc-port=0", *flags, **options)
        return Front(
            process,
            *process.expect(r"(?s)HTTP  \S+:(\d+)/v1\n  gRPC  \S+:(\d+).*    -d .*\n\n").groups(),
        )

    def service(self, name, model, *flags, **options):
        """A tokenizer or a worker, with its `address`. `again` starts another in its place."""
        process = self.start(name, model, *flags, **options)
        process.address = process.expect(r"listens on (\S+) ")[1]
        port = process.address.rpartition(":")[2]
        process.again = lambda *more: self.service(name, model, *flags, f"--port={port}", *more, **options)
        return process

    def router(self, tokenizer, *workers, flags=(), **options):
        """With None for `tokenizer`, a router that has none."""
        peers = [f"--worker-address={worker}" for worker in workers]
        peers.append(f"--tokenizer-address={tokenizer}" if tokenizer else "--skip-tokenizer-init")
        process = self.start("router", "--port=0", "--grpc-port=0", *peers, *flags, **options)
        grpc_port, http_port = process.expect(r":(\d+) \(gRPC\) and \S+:(\d+) ").groups()
        return Front(process, http_port, grpc_port)

    def diagnosis(self, *arguments, **options):
        """Run a command that must fail with one diagnosis, printed last. Return it."""
        process = self.start(*arguments, **options)
        return only_diagnosis(process)


def only_diagnosis(process):
    assert process.wait() == 1, process.output
    lines = process.output.splitlines()
    assert sum(line.startswith("error:") for line in lines) == 1 and "Traceback" not in process.output, process.output
    lines = lines[[line.startswith("error:") for line in lines].index(True) :]
    labels = [line.partition(":")[0] for line in (*lines[1:3], lines[-1])]
    assert labels == ["  where", "  because", "  fix"], process.output
    return "\n".join(lines)
