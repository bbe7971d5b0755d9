"""Published pooling models through all three services, against the libraries that they were published for."""

import json

import numpy as np
import pytest
import torch
import transformers

from tests.client.test_other_clients import run
from tests.support.adapters import finetunes
from tests.support.pooling import write_encoder
from tests.support.published import published

pytestmark = pytest.mark.slow

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
EMBEDDERS = [
    MINILM,
    "sentence-transformers/all-mpnet-base-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
]
RERANKER, CLASSIFIER = (
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
)
FACTS = ["Paris is the capital of France.", "Cats purr when they are content.", "The oak sheds acorns in autumn."]
QUESTIONS = ["Which city governs the French?", "Why does my kitten make that sound?", "What falls from that tree?"]
TEXTS = [*FACTS, "", " Größe:  naïve CAFÉ 東京 😀\n\tнет ", " ".join(FACTS * 40)]
PAIRS = [[QUESTIONS[0], text] for text in TEXTS if text]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    """By model: its folder, and what sentence-transformers gives."""
    folders = {
        name: published(name, ("modules.json", "1_Pooling/config.json", "model.safetensors")) for name in EMBEDDERS
    }
    jobs = [{"job": "embed", "model": folder, "texts": TEXTS} for folder in folders.values()]
    folders |= {RERANKER: published(RERANKER), "with a head": tmp_path_factory.mktemp("head")}
    base = write_encoder(tmp_path_factory.mktemp("base"), "Bert", pooling=None)
    jobs.append({"job": "rerank", "model": folders[RERANKER], "pairs": PAIRS})
    jobs.append({"job": "with_head", "base": base, "folder": folders["with a head"], "texts": TEXTS})
    return dict(zip(folders, zip(folders.values(), map(np.array, finetunes(*jobs)), strict=True), strict=True))


@pytest.mark.parametrize("name", [*EMBEDDERS, "with a head"])
def test_vectors_match_sentence_transformers(processes, expected, name):
    folder, theirs = expected[name]
    front = processes.serve(folder)
    reply = front.openai.embeddings.create(model=str(folder), input=TEXTS, extra_body={"truncate_prompt_tokens": -1})
    ours = np.array([each.embedding for each in reply.data])
    norms = np.linalg.norm(ours, axis=1), np.linalg.norm(theirs, axis=1)
    assert ((ours * theirs).sum(1) / norms[0] / norms[1]).min() > 0.99999 and norms[0] == pytest.approx(norms[1], 1e-4)
    assert "Warning" not in front.process.output
    if name == MINILM:
        assert run("retrieval_app.py", front.url, str(folder), json.dumps([FACTS, QUESTIONS])) == [FACTS, FACTS]


def test_a_rerankers_scores_match_its_cross_encoder(processes, expected):
    (folder, theirs), (queries, documents) = expected[RERANKER], zip(*PAIRS, strict=True)
    body = {"queries": queries, "documents": documents, "truncate_prompt_tokens": -1}
    assert [each["score"] for each in processes.serve(folder).call("/v1/score", body)[1]["data"]] == pytest.approx(
        theirs, abs=1e-3
    )


def test_a_classifier_with_only_a_vocab_txt_matches_transformers(processes):
    folder, texts = (
        published(CLASSIFIER, ("config.json", "model.safetensors", "vocab.txt")),
        ["I LOVE it!", "Dull, sadly.", *FACTS],
    )
    with torch.no_grad():
        theirs = transformers.pipeline("text-classification", str(folder), top_k=None)(texts)
    ours = processes.serve(folder).call("/classify", {"input": texts})[1]["data"]
    assert [each["label"] for each in ours] == [each[0]["label"] for each in theirs]
    assert [max(each["probs"]) for each in ours] == pytest.approx([each[0]["score"] for each in theirs], abs=1e-4)
