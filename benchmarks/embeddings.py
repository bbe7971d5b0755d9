"""Embeddings through HTTP, against sentence-transformers and ONNX Runtime: `python -m benchmarks.embeddings`.

All three take the same texts in float32, tokenize them, and give normalized vectors. The texts are paragraphs of the
help that comes with Python, cut to the model's 256 tokens. Both rivals run in this process, sort the texts by length to
pad less, and use their fastest batch size. Tokenyard gets them unsorted, from four clients with 64 in each request.
"""

import argparse
import base64
import functools
import http.client
import json
import os
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics
from urllib.parse import urlsplit

import huggingface_hub
import numpy as np
import tokenizers

from .downloads import download
from .local_server import local_server
from .table import HEADER, Row, at_least

MODEL, ONNX = "sentence-transformers/all-MiniLM-L6-v2", ("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
_LENGTH, _CLIENTS, _PER_REQUEST = 256, 4, 64
_BATCH_SIZES = (4, 8, 16, 32, 64)

Embed = Callable[[list[str]], np.ndarray]


def _through_http(url: str, texts: list[str]) -> np.ndarray:
    def post(first: int) -> list[bytes]:
        body = {"input": texts[first : first + _PER_REQUEST], "encoding_format": "base64", "truncate_prompt_tokens": -1}
        connection = http.client.HTTPConnection(urlsplit(url).netloc)
        connection.request("POST", "/v1/embeddings", json.dumps(body))
        return [base64.b64decode(each["embedding"]) for each in json.load(connection.getresponse())["data"]]

    with ThreadPoolExecutor(_CLIENTS) as pool:
        rows = [row for own in pool.map(post, range(0, len(texts), _PER_REQUEST)) for row in own]
    return np.frombuffer(b"".join(rows), np.float32).reshape(len(texts), -1)


def _sentence_transformers(folder: str) -> Callable[[int, list[str]], np.ndarray]:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(folder, device="cpu")
    return lambda size, texts: model.encode(texts, batch_size=size)


def _onnx_runtime(folder: str) -> Callable[[int, list[str]], np.ndarray]:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(huggingface_hub.hf_hub_download(*ONNX), providers=["CPUExecutionProvider"])
    tokenizer = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    tokenizer.no_padding()
    tokenizer.enable_truncation(_LENGTH)

    def embed(size: int, texts: list[str]) -> np.ndarray:
        ids, vectors = [each.ids for each in tokenizer.encode_batch_fast(texts)], {}
        order = sorted(range(len(texts)), key=lambda index: -len(ids[index]))
        for batch in (order[first : first + size] for first in range(0, len(order), size)):
            padded = np.array([ids[index] + [0] * (len(ids[batch[0]]) - len(ids[index])) for index in batch])
            mask = (padded > 0).astype(np.int64)
            (rows,) = session.run(None, {"input_ids": padded, "attention_mask": mask, "token_type_ids": 0 * mask})
            sums = np.einsum("btw,bt->bw", rows, mask.astype(np.float32))
            vectors |= zip(batch, sums / np.linalg.norm(sums, axis=1, keepdims=True), strict=True)
        return np.stack([vectors[index] for index in range(len(texts))])

    return embed


def _seconds(embed: Embed, texts: list[str]) -> float:
    time.sleep(0.3)  # The last contender's threads stop spinning.
    start = time.perf_counter()
    embed(texts)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--texts", type=int, default=1024)
    parser.add_argument("--turns", type=int, default=5, help="for each contender; the median counts")
    options = parser.parse_args()
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    paragraphs = sorted(
        {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n") if each.strip()}
    )
    texts, folder = random.Random(0).sample(paragraphs, options.texts), str(download(MODEL))
    rivals: dict[str, Embed] = {}
    for name, embed in {
        "sentence-transformers": _sentence_transformers(folder),
        "ONNX Runtime": _onnx_runtime(folder),
    }.items():
        embed(32, texts[:64])
        best = min(_BATCH_SIZES, key=lambda size: _seconds(functools.partial(embed, size), texts))
        rivals[f"{name}, in batches of {best}"] = functools.partial(embed, best)
    with local_server(folder, "--device=cpu") as server:
        ours = functools.partial(_through_http, server.url)
        if any((ours(texts[:128]) * embed(texts[:128])).sum(1).min() < 0.9999 for embed in rivals.values()):
            raise SystemExit("the vectors differ, so the contenders did not do the same work")
        turns = [[_seconds(embed, texts) for embed in (ours, *rivals.values())] for _ in range(options.turns)]
    rate, *others = (len(texts) / statistics.median(each) for each in zip(*turns, strict=True))
    print(HEADER)
    for name, theirs, target in zip(rivals, others, (1.25, 1), strict=True):
        baseline = f"{name}: {theirs:.0f} texts/s"
        print(Row(f"{len(texts):,} texts", f"{rate:.0f} texts/s", baseline, "", *at_least(rate / theirs, target)))


if __name__ == "__main__":
    main()
