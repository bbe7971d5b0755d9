"""API keys, TLS, mutual TLS and CORS."""

import json
import re
import ssl
import subprocess
import urllib.error
import urllib.request
from types import SimpleNamespace

import grpc
import openai
import pytest
import trustme
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.programs import need
from tests.support.servers import PATIENCE, Processes, free_port, health
from tokenyard.common.net.api_keys import peer_token
from tokenyard.protocol import inference_pb2, tokenizer_pb2, worker_pb2

KEY, SECOND_KEY, ORIGIN = "first-secret", "second-secret", "https://app.example.com"


@pytest.fixture(scope="module")
def pki(tmp_path_factory):
    folder, authority = tmp_path_factory.mktemp("pki"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    for name, issued in {
        "ours": authority.issue_cert("127.0.0.1", "localhost"),
        "elsewhere": authority.issue_cert("other.example.com"),
        "stranger": trustme.CA().issue_cert("127.0.0.1"),
    }.items():
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.pem")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    key = serialization.load_pem_private_key((folder / "ours.key").read_bytes(), None)
    encryption = serialization.BestAvailableEncryption(b"password")
    locked = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, encryption)
    (folder / "locked.key").write_bytes(locked)
    return folder


def mutual(pki, name="ours"):
    return [f"--mtls-certfile={pki}/{name}.pem", f"--mtls-keyfile={pki}/{name}.key", f"--mtls-ca-certs={pki}/ca.pem"]


def secure_channel(pki, address, name=None):
    own = [(pki / f"{name}.{part}").read_bytes() for part in ("key", "pem") if name]
    return grpc.secure_channel(address, grpc.ssl_channel_credentials((pki / "ca.pem").read_bytes(), *own))


@pytest.fixture(scope="module")
def locked(tiny, pki):
    """`serve`, with everything on."""
    flags = [f"--ssl-certfile={pki}/ours.pem", f"--ssl-keyfile={pki}/ours.key", f'--allowed-origins=["{ORIGIN}"]']
    with Processes() as processes:
        front = processes.serve(tiny, "--api-key", KEY, SECOND_KEY, *flags, *mutual(pki), "--enable-log-requests")
        context = ssl.create_default_context(cafile=pki / "ca.pem")

        def fetch(path, method="GET", **headers):
            request = urllib.request.Request(f"https://127.0.0.1:{front.http_port}{path}", None, headers, method=method)
            try:
                return urllib.request.urlopen(request, timeout=PATIENCE, context=context)
            except urllib.error.HTTPError as error:
                return error

        def client(key):
            url, http = front.url.replace("http", "https"), openai.DefaultHttpxClient(verify=context)
            return openai.OpenAI(base_url=url, api_key=key, http_client=http, max_retries=0)

        yield SimpleNamespace(front=front, fetch=fetch, client=client, model=str(tiny))


def test_the_openai_client_needs_one_of_the_keys(locked):
    for key in (KEY, SECOND_KEY):
        assert locked.client(key).completions.create(model=locked.model, prompt="a", max_tokens=2).choices
    for key in (KEY[:-1], KEY + "x", KEY.upper(), peer_token(KEY)):
        with pytest.raises(openai.AuthenticationError, match="not valid"):
            locked.client(key).models.list()


def test_every_route_but_health_metrics_and_the_page_needs_the_key(locked):
    for path in ("/health", "/health/live", "/metrics", "/"):
        assert locked.fetch(path).status == 200
    for path in (
        "/v1/models",
        "/v1/models/a",
        "/status",
        "/version",
        "/openapi.json",
        "/health/../status",
        "//health",
        "/metrics/x",
    ):
        response = locked.fetch(path)
        assert (response.status, response.headers["WWW-Authenticate"]) == (401, "Bearer")
    for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"):
        assert locked.fetch(path, "POST").status == 401
    headers = [KEY, f"Basic {KEY}", "Bearer", "Bearer caf\xe9", f"bearer  {KEY}"]
    assert [locked.fetch("/status", Authorization=each).status for each in headers] == [401] * 4 + [200]


def test_every_rpc_of_every_service_but_health_needs_the_key(locked, pki):
    peers = json.load(locked.fetch("/status", Authorization=f"Bearer {KEY}"))
    addresses = [locked.front.grpc_address, peers["tokenizers"][0]["address"], peers["workers"][0]["address"]]
    for module, address in zip((inference_pb2, tokenizer_pb2, worker_pb2), addresses, strict=True):
        (service,) = module.DESCRIPTOR.services_by_name.values()
        methods = [f"/{service.full_name}/{method.name}" for method in service.methods]
        with secure_channel(pki, address, "ours") as channel:
            for method in (*methods, "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"):
                for metadata in ((), [("authorization", "Bearer wrong")]):
                    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                        next(channel.stream_stream(method)(iter([b""]), metadata=metadata))
            for name in ("", "liveness"):
                reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(service=name))
                assert reply.status == reply.SERVING


def test_grpcurl_gets_an_answer_with_the_authority_and_the_key(locked, pki):
    command = [need("grpcurl"), f"-cacert={pki}/ca.pem", f"-H=authorization: Bearer {SECOND_KEY}"]
    call = [
        '-d={"prompt":"a","sampling":{"max_tokens":2}}',
        locked.front.grpc_address,
        "tokenyard.v1.Inference/Generate",
    ]
    assert "finish_reason" in subprocess.run([*command, *call], capture_output=True, text=True).stdout


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["https", "grpcs"])
def test_our_own_commands_speak_tls_and_check_the_certificate(locked, pki, processes, scheme):
    address = locked.front.grpc_address if scheme == "grpcs" else f"127.0.0.1:{locked.front.http_port}"
    command, env = ("complete", f"--url={scheme}://{address}", "-q", "a", "--max-tokens=1"), {"VLLM_API_KEY": KEY}
    assert processes.start(*command, f"--ssl-ca-certs={pki}/ca.pem", env=env).wait() == 0
    assert "CERTIFICATE_VERIFY_FAILED" in processes.diagnosis(*command, env=env)


def test_the_apis_take_nothing_in_the_clear(locked):
    with pytest.raises(ConnectionError):
        locked.front.call("/health")
    with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
        health(locked.front.grpc_address)


def test_no_key_is_on_a_childs_command_line_or_in_the_log(locked):
    locked.client(KEY).completions.create(model=locked.model, prompt="a", max_tokens=1)
    locked.fetch("/status", Authorization="Bearer guessed-secret")
    process = locked.front.process
    process.expect("length after 2 \\+ 1 tokens")
    assert "secret" not in process.output + str([child.cmdline() for child in process.children().values()])
    assert re.search(r'(?s)HTTP  https://.*\(TLS\).*-H "Authorization: Bearer \$VLLM_API_KEY"', process.output)


def test_cors_is_off_unless_the_origin_is_allowed(locked, tiny_server):
    asks = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = locked.fetch("/v1/completions", "OPTIONS", Origin=ORIGIN, **asks)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (204, "authorization")
    for response in (preflight, locked.fetch("/status", Origin=ORIGIN), locked.fetch("/health", Origin=ORIGIN)):
        assert response.headers["Access-Control-Allow-Origin"] == ORIGIN
    for response in (
        locked.fetch("/v1/completions", "OPTIONS", Origin=ORIGIN + ".example.org", **asks),
        locked.fetch("/health", Origin="null"),
        tiny_server.send("/health", headers={"Origin": ORIGIN}).getresponse(),
    ):
        assert "Access-Control-Allow-Origin" not in response.headers


@pytest.mark.slow
def test_mutual_tls_checks_both_sides_and_leaves_a_port_for_probes(processes, tiny, pki):
    probes = free_port()
    good = processes.service("worker", tiny, *mutual(pki), f"--health-port={probes}")
    impostors = [
        processes.service("worker", tiny, *flags) for flags in ([], mutual(pki, "stranger"), mutual(pki, "elsewhere"))
    ]
    named = good.address.replace("127.0.0.1", "localhost")
    front = processes.router(None, named, *(each.address for each in impostors), flags=mutual(pki))
    for impostor in impostors:
        front.process.expect(f"Cannot use the worker at {impostor.address}: .*its certificate and ours")
    front.await_health(200)
    assert front.peers().keys() == {good.address} and front.complete(prompt=[1])
    for name in (None, "stranger"):
        with secure_channel(pki, good.address, name) as channel, pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert health(f"127.0.0.1:{probes}") and health(f"127.0.0.1:{probes}", "liveness")
    with grpc.insecure_channel(f"127.0.0.1:{probes}") as channel, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        next(channel.stream_stream("/tokenyard.v1.Worker/Stream")(iter([b""])))


@pytest.mark.slow
def test_a_router_without_the_workers_key_says_so(processes, tiny):
    worker = processes.service("worker", tiny, env={"VLLM_API_KEY": KEY + "\n"})
    processes.router(None, worker.address).process.expect("it has an --api-key")
    processes.router(None, worker.address, flags=[f"--api-key={KEY}"]).await_health(200)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        ("--ssl-keyfile=ours.key", "--ssl-certfile is missing"),
        ("--ssl-certfile=absent.pem", "No such file"),
        ("--ssl-certfile=ours.pem", "not a PEM certificate and its key"),
        ("--ssl-certfile=ours.pem --ssl-keyfile=stranger.key", "not this certificate's"),
        ("--ssl-certfile=ours.pem --ssl-keyfile=locked.key", "encrypted"),
        ("--mtls-certfile=ours.pem --mtls-keyfile=ours.key", "--mtls-ca-certs is missing"),
        ("--mtls-ca-certs=ours.key", "holds no PEM certificate"),
        ("--api-key=secret\x7f", "printable ASCII"),
        ("--allowed-origins=https://example.com/app", "with no path"),
    ],
)
def test_a_bad_security_setting_stops_the_start(processes, tiny, pki, flags, said):
    diagnosis = processes.diagnosis("serve", tiny, "--port=0", *flags.split(), cwd=pki)
    assert said in diagnosis and "secret" not in diagnosis
