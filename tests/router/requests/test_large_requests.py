"""What a large request may cost the services that everyone shares."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from tests.support.servers import Processes
from tokenyard.protocol import inference_pb2 as api
from tokenyard.protocol import tokenizer_pb2, tokenizer_pb2_grpc
from tokenyard.protocol.inference_pb2 import GenerateRequest
from tokenyard.router.requests.size import size_of

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def services(smol):
    with Processes() as processes:
        tokenizer = processes.service("tokenizer", smol)
        router = processes.router(tokenizer.address, processes.service("worker", smol).address)
        router.await_health(200)
        yield SimpleNamespace(tokenizer=tokenizer, router=router)


def test_long_prompts_are_refused_in_little_memory(services):
    before = services.tokenizer.peak_memory()
    with ThreadPoolExecutor(32) as pool:
        replies = pool.map(lambda _: services.router.call("/v1/completions", {"prompt": "1 " * 325_000}), range(32))
    assert all(status == 400 and "context length is 8192" in reply["error"]["message"] for status, reply in replies)
    with pytest.raises(grpc.RpcError, match="the limit of Tokenize is 131072"):
        services.router.grpc.Tokenize(api.TokenizeRequest(prompt="1 " * 4_000_000))
    assert services.tokenizer.peak_memory() - before < 150


def test_a_tokenizer_bounds_its_memory_however_many_routers_call(services):
    before = services.tokenizer.peak_memory()
    with grpc.insecure_channel(services.tokenizer.address) as channel:
        request = tokenizer_pb2.EncodeRequest(input={"prompt": "1 " * 65_536})
        calls = [tokenizer_pb2_grpc.TokenizerStub(channel).Encode.future(request) for _ in range(16)]
        assert all(len(call.result().token_ids) == 131_072 for call in calls)
    assert services.tokenizer.peak_memory() - before < 250


def test_a_short_prompt_passes_more_long_ones_than_the_tokenizer_has_threads(services):
    tokenize = services.router.grpc.Tokenize
    calls = [tokenize.future(api.TokenizeRequest(prompt="1 " * 60_000)) for _ in range(300)]
    calls[0].result()
    assert tokenize(api.TokenizeRequest(prompt="red")).token_ids
    assert sum(call.cancel() for call in calls) > 200
    assert tokenize(api.TokenizeRequest(prompt="1 " * 60_000)).token_ids
    assert "Traceback" not in services.tokenizer.output


@pytest.mark.parametrize("entry", [b"[]", b"{}", b'"ab"', b"1.5", b'{"role":"user","content":""}'])
def test_a_body_of_countless_small_values_is_refused_unparsed(services, entry):
    before = services.router.process.peak_memory()
    body = b'{"prompt":"\\\\","metadata":[' + b",".join([entry] * (15_000_000 // (len(entry) + 1))) + b"]}"
    status, reply = services.router.call("/v1/completions", body)
    assert status == 400 and "more than" in reply["error"]["message"]
    assert services.router.process.peak_memory() - before < 100


def test_punctuation_inside_a_string_is_not_counted(services):
    assert services.router.complete(prompt="a", max_tokens=1, metadata={"note": '\\"[{,' * 200_000})["choices"]


@pytest.mark.parametrize(
    "wire",
    [b"\x1a\x00" * 7_000_000, b"\x2a\x80\x80\x80\x04" + b"\x62\x00" * (1 << 22)],
    ids=["messages", "stop strings"],
)
def test_a_call_of_countless_small_fields_is_refused_unparsed(services, wire):
    before = services.router.process.peak_memory()
    with pytest.raises(grpc.RpcError, match="more than 131072 fields"):
        list(services.router.channel.unary_stream("/tokenyard.v1.Inference/Generate")(wire))
    assert services.router.process.peak_memory() - before < 100


@pytest.mark.parametrize("unknown", [b"", b"\xfa\x7f\xe8\x07" + b"x" * 1000])
def test_a_requests_size_is_that_of_its_bytes_with_its_images_apart(unknown):
    parts = [{"text": "t" * 5000}, {"image": b"i" * (2 << 20)}, {"image_url": "u" * 300}]
    messages = [{"role": "system", "content": "s" * 7000}, {"role": "user", "parts": parts}]
    request = GenerateRequest(messages=messages, sampling={"stop": ["z" * 900]}, model="m" * 800)
    request.MergeFromString(unknown)
    size = size_of(request)
    assert size.images == (2 << 20) + 300
    assert sum(size) == pytest.approx(len(request.SerializeToString()), abs=20)
