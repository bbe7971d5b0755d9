"""Images through real services. However it is served, an answer equals the plain one."""

import functools
import json
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import grpc
import pytest

from tests.support import rigged
from tests.support.engines import load
from tests.support.image_models import write_llava_pixtral
from tests.support.image_prompts import answer, open_tokenizer
from tests.support.pictures import noise, openai_turn, saved, turn
from tests.support.servers import Processes, only_diagnosis, read_response, wait_for
from tests.support.vision_families import write_vision_family
from tokenyard.protocol.inference_pb2 import GenerateRequest

PARTS = ("Compare ", noise(90, 70), " with ", noise(33, 70, seed=1), ", and say at some length how they differ.")
OPTIONS = {"temperature": 0, "max_tokens": 12, "ignore_eos": True, "return_token_ids": True, "logprobs": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_llava_pixtral(tmp_path_factory.mktemp("pixtral"))


@pytest.fixture(scope="module")
def shared():
    with Processes() as processes:
        yield processes


@pytest.fixture(scope="module")
def tokenizer(shared, folder):
    return shared.service("tokenizer", folder, "--limit-mm-per-prompt", '{"image": 2}').address


def route(processes, tokenizer, *workers, flags=()):
    front = processes.router(tokenizer, *(worker.address for worker in workers), flags=flags)
    front.await_peers(len(workers))
    front.await_health(200)
    return front


@pytest.fixture(scope="module")
def plain(shared, folder, tokenizer):
    flags = ["--allowed-media-domains=127.0.0.1", f"--allowed-local-media-path={folder}"]
    return route(shared, tokenizer, shared.service("worker", folder, "--no-enable-prefix-caching"), flags=flags)


def send(front, parts=PARTS, **options):
    return front.send("/v1/chat/completions", OPTIONS | {"messages": [openai_turn(*parts)]} | options)


def read(connection):
    """The tokens with their logprobs, and how much of the prompt was cached."""
    status, reply = read_response(connection)
    assert status == 200, reply
    (choice,), details = reply["choices"], reply["usage"].get("prompt_tokens_details") or {}
    logprobs = [each["logprob"] for each in choice["logprobs"]["content"]]
    return list(zip(choice["token_ids"], logprobs, strict=True)), details.get("cached_tokens", 0)


def test_both_apis_give_what_the_engine_gives(folder, plain):
    tokens, logprobs = zip(*read(send(plain))[0], strict=True)
    request = GenerateRequest(
        messages=[turn(*PARTS)], sampling={"temperature": 0, "max_tokens": 12, "ignore_eos": True}
    )
    assert tuple(token for each in plain.grpc.Generate(request) for token in each.token_ids) == tokens
    expected = answer(load(folder), open_tokenizer(folder)(turn(*PARTS)), max_tokens=1)
    assert logprobs[0] == pytest.approx(expected.logprobs[0].chosen, abs=1e-6)


def test_an_image_by_url_gets_the_answer_of_its_bytes_through_both_apis(folder, plain):
    (folder / "picture.png").write_bytes(saved(PARTS[1]))
    expected = read(send(plain, PARTS[:2]))[0]
    with HTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as site:
        threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
        for url in (f"http://127.0.0.1:{site.server_port}/picture.png", (folder / "picture.png").as_uri()):
            content = [{"type": "text", "text": PARTS[0]}, {"type": "image_url", "image_url": {"url": url}}]
            assert read(send(plain, messages=[{"role": "user", "content": content}]))[0] == expected
            asked = [{"role": "user", "parts": [{"text": PARTS[0]}, {"image_url": url}]}]
            (piece,) = plain.grpc.Generate(
                GenerateRequest(messages=asked, sampling={"max_tokens": 1, "temperature": 0, "logprobs": 0})
            )
            assert (piece.token_ids[0], piece.logprobs[0].chosen.logprob) == expected[0]
        site.shutdown()


def test_chunks_and_the_prefix_cache_change_nothing_and_mix_no_images(processes, folder, tokenizer, plain):
    worker = processes.service("worker", folder, "--max-num-batched-tokens=7", "--max-num-seqs=4")
    front, expected = route(processes, tokenizer, worker), read(send(plain))[0]
    assert read(send(front)) == (expected, 0)
    again, cached = read(send(front))
    assert again == expected and cached >= 96
    others = [(*PARTS[:at], noise(*PARTS[at].size, seed=2), *PARTS[at + 1 :]) for at in (1, 3)]  # The same token ids.
    together = [send(front, parts) for parts in others]
    for parts, connection, before_it in zip(others, together, (0, 48), strict=True):
        other, cached = read(connection)
        assert other == read(send(plain, parts))[0] != expected and cached == before_it


@pytest.mark.slow
def test_tensor_and_pipeline_ranks_agree_with_one(processes, folder, tokenizer, plain):
    worker = processes.service(
        "worker", folder, "-tp", "2", "-pp", "2", "--max-num-batched-tokens=20", "--max-num-seqs=4"
    )
    ours, expected = read(send(route(processes, tokenizer, worker)))[0], read(send(plain))[0]
    # Tensor ranks sum in another order.
    assert ours == [(token, pytest.approx(logprob, abs=0.01)) for token, logprob in expected]


@pytest.mark.slow
def test_an_answer_outlives_its_worker(processes, folder, tokenizer, plain, brake):
    workers = [processes.service("worker", folder, program=rigged.PROGRAM) for _ in range(2)]
    front, expected = route(processes, tokenizer, *workers), read(send(plain, max_tokens=200))[0]
    brake.touch()
    response = send(front, max_tokens=200, stream=True).getresponse()
    choices = (choice for line in response if line.startswith(b"data: {") for choice in json.loads(line[6:])["choices"])
    tokens = (
        (token, each["logprob"])
        for choice in choices
        if choice.get("token_ids")
        for token, each in zip(choice["token_ids"], choice["logprobs"]["content"], strict=True)
    )
    first = next(tokens)
    busy = wait_for(lambda: [each for each in workers if front.peers()[each.address].get("answers")], "a busy worker")
    busy[0].popen.kill()
    brake.unlink()
    assert [first, *tokens] == expected


@pytest.mark.slow
def test_mrope_reaches_the_worker_and_holds_after_a_cached_image(processes, tmp_path):
    folder = write_vision_family(tmp_path, "qwen3-vl")
    front = route(processes, processes.service("tokenizer", folder).address, processes.service("worker", folder))
    (first, _), (again, cached) = read(send(front)), read(send(front))
    expected = answer(load(folder), open_tokenizer(folder)(turn(*PARTS)), max_tokens=1)
    assert first[0][1] == pytest.approx(expected.logprobs[0].chosen, abs=1e-6) and again == first and cached > 120


@pytest.mark.slow
def test_a_worker_refuses_a_whole_image_that_is_larger_than_it_has_room_for(processes, tmp_path):
    folder, larger = write_vision_family(tmp_path, "gemma4"), '--mm-processor-kwargs={"max_soft_tokens": 140}'
    tokenizer = processes.service("tokenizer", folder, larger).address
    status, reply = read_response(send(route(processes, tokenizer, processes.service("worker", folder))))
    assert status == 400 and "this worker takes 70" in reply["error"]["message"]
    assert len(read(send(route(processes, tokenizer, processes.service("worker", folder, larger))))[0]) == 12


HUGE = b"GIF89a\x28\x23\x28\x23\0\0\0,\0\0\0\0\1\0\1\0\0\2\0;"


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ([noise(8, 8), b"%PDF-1.7"], "image 2 cannot be used: it is not a PNG"),
        ([saved(noise(64, 64), "JPEG")[:1500]], "image 1 cannot be used: it is a damaged JPEG file"),
        ([HUGE], "image 1 cannot be used: it is 9,000 x 9,000 pixels"),
        ([noise(8, 8), bytes(21 << 20)], "the image is over the limit of 20 MiB"),
        ([noise(8, 8)] * 3, "at most 2"),
    ],
    ids=["not an image", "cut short", "huge", "large file", "too many"],
)
def test_a_bad_image_is_refused_by_name(plain, files, words):
    status, reply = read_response(send(plain, ["Look", *files]))
    assert status == 400 and words in reply["error"]["message"]
    assert reply["error"]["param"].startswith(f"messages[0].content[{len(files)}]")
    with pytest.raises(grpc.RpcError) as raised:
        list(plain.grpc.Generate(GenerateRequest(messages=[turn("Look", *files)])))
    assert raised.value.code() == grpc.StatusCode.INVALID_ARGUMENT and words in raised.value.details()


@pytest.mark.slow
def test_a_hung_tower_ends_its_worker_though_the_step_loop_is_idle(processes, folder, tokenizer):
    worker = processes.service("worker", folder, "--hang-timeout=1", program=rigged.PROGRAM, env={"HUNG_TOWER": "1"})
    waiting = route(processes, tokenizer, worker).send("/v1/chat/completions", {"messages": [openai_turn(*PARTS)]})
    assert "the worker hangs" in (said := only_diagnosis(worker)) and "in hung_download" in said
    waiting.close()
