"""A real S3 server on loopback, SeaweedFS, and a proxy in front of it that misbehaves on request."""

import contextlib
import http.client
import json
import os
import subprocess
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

from tests.support.programs import need
from tests.support.servers import free_port, wait_for

KEY, SECRET = "TESTKEY", "a-secret-that-is-never-shown"
STRANGER = "NOACCESSKEY"  # Known to the server, with the same secret, and allowed nothing here.
BUCKET = "llama"


def aws_environment(endpoint, **changes):
    """Everything that decides where a client goes, so that nothing of the user's own is used."""
    return {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": "",
        "AWS_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "no_proxy": "127.0.0.1,localhost",
    } | changes


def use_endpoint(monkeypatch, endpoint, **changes):
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    for name, value in aws_environment(endpoint, **changes).items():
        monkeypatch.setenv(name, value)


class Store:
    def __init__(self, port):
        self.port, self.endpoint = port, f"http://127.0.0.1:{port}"
        config = botocore.config.Config(retries={"total_max_attempts": 1}, max_pool_connections=32)
        self.client = boto3.Session(KEY, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, config=config
        )

    def put(self, key, body, bucket=BUCKET):
        self.client.put_object(Bucket=bucket, Key=key, Body=body)

    def upload(self, folder, prefix, bucket=BUCKET):
        for path in filter(Path.is_file, folder.rglob("*")):
            key = f"{prefix}/{path.relative_to(folder)}".lstrip("/")
            with path.open("rb") as file:
                self.put(key, file, bucket)
        return f"s3://{bucket}/{prefix}".rstrip("/")


@contextlib.contextmanager
def seaweedfs():
    """A `Store` with one bucket. Until the server is 15 s old, uploads wait."""
    weed, names = need("weed"), [f"{part}.port{kind}" for part in _PARTS for kind in ("", ".grpc")]
    ports = {name: free_port() for name in names}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        identities = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": actions}
            for key, actions in ((KEY, ["Admin", "Read", "Write", "List"]), (STRANGER, ["Read:elsewhere"]))
        ]
        identities.append({"name": "anonymous", "actions": ["Read:public", "List:public"]})
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        flags = [f"-{name}={port}" for name, port in ports.items()] + _FLAGS.format(folder=folder).split()
        log = stack.enter_context(Path(folder, "log").open("wb"))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
        for part in _PARTS:  # It has no flag to put these elsewhere.
            left_behind = Path(f"/tmp/seaweedfs-{part}-grpc-{ports[f'{part}.port.grpc']}.sock")
            stack.callback(left_behind.unlink, missing_ok=True)
        server = stack.enter_context(
            subprocess.Popen([weed, "server", *flags], cwd=folder, env=environment, stdout=log, stderr=log)
        )
        stack.callback(server.kill)
        store = Store(ports["s3.port"])

        def takes_objects():
            assert server.poll() is None, Path(folder, "log").read_text()
            with contextlib.suppress(botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
                if not store.client.list_buckets()["Buckets"]:
                    store.client.create_bucket(Bucket=BUCKET)
                store.put("ready/probe", bytes(4096))
                return True

        wait_for(takes_objects, "SeaweedFS")
        yield store


_PARTS = ("master", "volume", "filer", "s3")
_FLAGS = """
    -dir={folder} -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none
    -master.volumeSizeLimitMB=1024 -volume.max=32 -volume.minFreeSpace=0 -filer.localSocket={folder}/filer.sock
    -s3 -s3.config=s3.json -s3.port.iceberg=0 -s3.iam=false -s3.localSocket={folder}/s3.sock
"""


class Proxy(ThreadingHTTPServer):
    """`fault(number, path)` names what happens to each request.

    It is None, "cut", "drop", "throttle", "web page", "no range" or "other version".
    """

    def __init__(self, store, fault=lambda number, path: None):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.store, self.fault, self.endpoint = store, fault, f"http://127.0.0.1:{self.server_port}"
        self.lock, self.requests, self.faults, self.bytes_sent = threading.Lock(), [], [], 0
        self.under_way = self.most_under_way = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.socket.close()

    def handle_error(self, *_):
        """A client that has failed leaves its other requests unread."""


class _Relay(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def do_GET(self):
        proxy = self.server
        with proxy.lock:
            proxy.requests.append(self.path)
            fault = proxy.fault(len(proxy.requests), self.path)
            proxy.faults += [fault] * bool(fault)
            proxy.under_way += 1
            proxy.most_under_way = max(proxy.most_under_way, proxy.under_way)
        status, headers, body = self._answer(fault)
        sent = {"cut": body[: len(body) // 2], "drop": b""}.get(fault, body)
        with proxy.lock:
            proxy.under_way, proxy.bytes_sent = proxy.under_way - 1, proxy.bytes_sent + len(sent)
        self.close_connection = fault in ("cut", "drop")
        if fault != "drop":
            self.send_response_only(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(sent)

    def _answer(self, fault):
        if fault == "throttle":
            return 503, {}, b"<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"
        if fault == "web page":
            return 200, {}, b"<html><body>Sign in</body></html>"
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.server.store.port)) as upstream:
            upstream.request("GET", self.path, headers=dict(self.headers))  # The signature covers Host.
            reply = upstream.getresponse()
            kept = {name: reply.headers[name] for name in ("ETag", "Content-Range") if name in reply.headers}
            if fault == "no range":
                return 200, {}, reply.read()
            return reply.status, kept | ({"ETag": '"other"'} if fault == "other version" else {}), reply.read()
