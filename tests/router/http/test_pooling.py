"""One router with a chat model, an embedder and a reranker: every route, gRPC, the clients, and a killed worker."""

import base64
import functools

import numpy as np
import pytest
import torch
import transformers

from tests.support import rigged
from tests.support.pooling import expected_vectors, write_encoder
from tests.support.servers import Processes, read_response, wait_for
from tokenyard import Client, ClientError

TEXTS = ["Oak and elm.", "", "A river, 12 stones and a very small green house?", "ash"]
QUERY, LONG = "which tree", "far too long " * 40


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("pooling")
    return {name: write_encoder(root / name, "Bert", labels) for name, labels in {"embedder": 0, "reranker": 1}.items()}


@pytest.fixture(scope="module")
def tokenizers(folders):
    with Processes() as processes:
        yield {
            name: processes.service("tokenizer", folder, f"--served-model-name={name}").address
            for name, folder in folders.items()
        }


@pytest.fixture(scope="module")
def front(folders, tokenizers, tiny, tiny_tokenizer):
    with Processes() as processes:
        flags = "--cpu-threads=1", "--max-model-len=64"
        models = {**folders, "tiny": tiny}.items()
        workers = [
            processes.service("worker", folder, f"--served-model-name={name}", *flags) for name, folder in models
        ]
        more = [f"--tokenizer-address={address}" for address in tokenizers.values()]
        front = processes.router(tiny_tokenizer, *(each.address for each in workers), flags=more)
        wait_for(lambda: sum(model["ready"] for model in front.call("/status")[1]["models"]) == 3, "three models")
        yield front


@pytest.fixture(scope="module")
def tokenizer(folders):
    return transformers.AutoTokenizer.from_pretrained(folders["embedder"])


@pytest.fixture(scope="module")
def relevance(folders, tokenizer):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(folders["reranker"])
    return torch.no_grad()(
        lambda *texts, **options: float(
            model(**tokenizer(*([each] for each in texts), return_tensors="pt", **options)).logits.sigmoid()
        )
    )


def reply_to(front, path, **body):
    status, reply = front.call(path, body)
    assert status == 200, reply
    return reply


def embed(front, given, **options):
    return np.array(
        [each["embedding"] for each in reply_to(front, "/v1/embeddings", input=given, **options)["data"]], np.float32
    )


def test_every_way_to_ask_gives_the_same_vectors_as_transformers(front, folders, tokenizer):
    ids, vectors = tokenizer(TEXTS).input_ids, embed(front, TEXTS)
    assert np.abs(vectors - expected_vectors(folders["embedder"], ids)).max() < 1e-5
    reply = front.openai.embeddings.create(model="embedder", input=TEXTS)  # It asks for base64.
    assert [each.embedding for each in reply.data] == vectors.tolist() and reply.model == "embedder"
    assert reply.usage.prompt_tokens == reply.usage.total_tokens == sum(map(len, ids))
    (encoded,) = reply_to(front, "/invocations", input=TEXTS[0], encoding_format="base64")["data"]
    assert base64.b64decode(encoded["embedding"]) == vectors[0].tobytes()
    assert (embed(front, ids) == vectors).all() and (embed(front, ids[2]) == vectors[2]).all()
    with Client(front.grpc_address, model="embedder", api_key="") as client:
        assert client.embed([TEXTS[0], ids[1], *TEXTS[2:]]) == vectors.tolist()
        assert client.embed(TEXTS[0], dimensions=5) == embed(front, TEXTS[0], dimensions=5).tolist()
    assert embed(front, TEXTS, dimensions=5) == pytest.approx(
        vectors[:, :5] / np.linalg.norm(vectors[:, :5], axis=1, keepdims=True), abs=1e-6
    )
    assert np.linalg.norm(embed(front, TEXTS[0], use_activation=False)) > 2
    cosines = reply_to(front, "/v1/score", model="embedder", text_1=TEXTS[0], text_2=TEXTS)["data"]
    assert [each["score"] for each in cosines] == pytest.approx(vectors @ vectors[0], abs=1e-6)


def test_a_reranker_gives_transformers_scores_on_each_of_its_routes(front, relevance):
    expected = [relevance(QUERY, text) for text in TEXTS]
    ask = functools.partial(reply_to, front, model="reranker")
    for path in ("/v1/rerank", "/v2/rerank", "/rerank", "/invocations"):
        results = ask(path, query=QUERY, documents=[{"text": TEXTS[0]}, *TEXTS[1:]], top_n=3)["results"]
        assert [each["index"] for each in results] == np.argsort(expected)[:0:-1].tolist()
        assert [each["relevance_score"] for each in results] == pytest.approx(sorted(expected)[:0:-1], abs=1e-5)
        assert all(each["document"]["text"] == TEXTS[each["index"]] for each in results)
    for first, second in ("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2"), ("queries", "items"):
        scores = [each["score"] for each in ask("/v1/score", **{first: [QUERY] * 4, second: TEXTS})["data"]]
        assert scores == pytest.approx(expected, abs=1e-5)
    (classified,) = ask("/classify", input=QUERY)["data"]
    assert classified == {
        "index": 0,
        "label": "LABEL_0",
        "probs": [pytest.approx(relevance(QUERY), abs=1e-5)],
        "num_classes": 1,
    }
    assert ask("/invocations", input=QUERY)["data"] == [classified]
    with Client(front.grpc_address, model="reranker", api_key="") as client:
        assert client.score(QUERY, TEXTS) == scores and list(client.classify(QUERY)[0].probs) == classified["probs"]
        with pytest.raises(ClientError, match="cannot make embeddings"):
            client.embed(QUERY)


def test_a_text_is_cut_only_if_that_is_asked_for_and_keeps_its_special_tokens(front, tokenizer, relevance):
    for kept, side in (-1, "right"), (10, "left"), (1000, "right"):
        tokenizer.truncation_side = side
        ids = tokenizer(LONG, truncation=True, max_length=10 if kept == 10 else 64).input_ids
        assert (embed(front, LONG, truncate_prompt_tokens=kept, truncation_side=side) == embed(front, ids)).all()
    assert (embed(front, LONG * 20_000, truncate_prompt_tokens=-1) == embed(front, ids)).all()
    score = functools.partial(reply_to, front, "/v1/score", model="reranker", queries=QUERY, documents=LONG)
    assert score(truncate_prompt_tokens=-1)["data"][0]["score"] == pytest.approx(
        relevance(QUERY, LONG, truncation=True, max_length=64), abs=1e-5
    )
    assert score(max_tokens_per_doc=6, max_tokens_per_query=5)["data"][0]["score"] == pytest.approx(
        relevance("which", "far too"), abs=1e-5
    )


@pytest.mark.parametrize(
    ("path", "body", "said"),
    [
        (
            "/v1/embeddings",
            {"input": ["a"] * 200 + [LONG]},
            "input[200]: this model's maximum context length is 64 tokens, and this input has 402",
        ),
        (
            "/v1/embeddings",
            {"input": LONG * 1000},
            "and this input has more; shorten it, or set truncate_prompt_tokens",
        ),
        ("/v1/embeddings", {"input": [[5] * 65]}, "input[0]: this model's maximum context length"),
        ("/v1/embeddings", {"input": " " * (2 << 20)}, "make almost no tokens"),
        ("/v1/embeddings", {"input": [5, 9906]}, "check_embedding_ctx_length=False"),
        ("/v1/embeddings", {"input": [2**40]}, "input[0]: it holds a number that is out of range"),
        ("/v1/embeddings", {"input": []}, "input: it is empty"),
        ("/v1/embeddings", {"input": [[5], []]}, "input[1]: it is empty"),
        ("/v1/embeddings", {"input": ["a"] * 2049}, "the limit is 2048"),
        ("/v1/embeddings", {}, "give exactly one of input, messages"),
        ("/v1/embeddings", {"input": "", "add_special_tokens": False}, "it has no tokens"),
        ("/v1/embeddings", {"input": "a", "dimensions": 61}, "dimensions: it must be from 1 to this model's 60"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 0}, "it must be at least 1, or -1"),
        ("/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "leaves no room for the text"),
        ("/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        (
            "/v1/embeddings",
            {"messages": [{"role": "user", "content": "a"}]},
            "messages: this model has no chat template",
        ),
        ("/v1/embeddings", {"model": "tiny", "input": "a"}, "cannot make embeddings; it serves /v1/chat/completions"),
        (
            "/v1/completions",
            {"model": "embedder", "prompt": "a"},
            "cannot generate text; it serves /v1/embeddings, /v1/rerank",
        ),
        ("/classify", {"model": "embedder", "input": "a"}, "cannot classify texts"),
        ("/v1/rerank", {"query": "a", "documents": ["b"]}, "model: it is missing"),
        (
            "/v1/rerank",
            {"model": "reranker", "query": "a", "documents": ["b", LONG]},
            "documents[1]: this model's maximum",
        ),
        ("/v1/rerank", {"model": "reranker", "query": "a", "documents": []}, "documents: it is empty"),
        ("/v1/rerank", {"model": "reranker", "query": "a", "texts": ["b"]}, "here, use documents"),
        ("/v1/rerank", {"model": "reranker", "query": "a", "documents": ["b"], "instruction": "c"}, "no place for it"),
        (
            "/v1/score",
            {"model": "reranker", "text_1": ["a", "b"], "text_2": ["c"] * 3},
            "text_1: give one, or one for each",
        ),
    ],
)
def test_a_bad_request_is_told_its_fault(front, path, body, said):
    status, reply = front.call(path, body)
    assert status == 400 and said in reply["error"]["message"]


def test_chat_clients_find_the_chat_model_among_the_others(front):
    cards = front.call("/v1/models")[1]["data"]
    assert cards[0]["id"] == "tiny" == front.complete(prompt="Oak", max_tokens=1)["model"]
    assert {card["id"]: card["tasks"] for card in cards[1:]} == {
        "embedder": ["embed", "score"],
        "reranker": ["classify", "score"],
    }


def test_a_large_request_lets_a_small_one_by_and_survives_a_killed_worker(processes, folders, tokenizers, brake):
    flags = "--served-model-name=embedder", "--cpu-threads=1", "--max-num-seqs=16"
    workers = [processes.service("worker", folders["embedder"], *flags, program=rigged.PROGRAM) for _ in range(2)]
    front = processes.router(tokenizers["embedder"], *(each.address for each in workers))
    front.await_peers(2)
    front.await_health(200)
    expected, before = (
        embed(front, texts := [f"text {number}" for number in range(2048)]),
        front.metric("vllm:prompt_tokens_total"),
    )
    brake.touch()
    large = front.send("/v1/embeddings", {"input": texts})
    wait_for(lambda: front.metric("vllm:prompt_tokens_total") > before, "its first vectors")
    assert (embed(front, texts[-1]) == expected[-1]).all() and front.metric("vllm:prompt_tokens_total") < 1.5 * before
    workers[0].popen.kill()
    brake.unlink()
    assert [each["embedding"] for each in read_response(large)[1]["data"]] == expected.tolist()
    assert front.metric("tokenyard_requests_moved_total") > 0
