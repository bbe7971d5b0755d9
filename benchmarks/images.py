"""The time to SmolVLM's first token, against transformers' on the CPU: `python -m benchmarks.images`.

Ours is timed over HTTP, and transformers' in this process. Both start from a PNG file, and take turns. Each round has
a new picture of noise, so that no cache helps and no two slices are alike. Figures are medians.
"""

import argparse
import io
import json
import statistics
import time
from typing import Any

import openai
import torch
import transformers
from PIL import Image

from tests.support.image_models import SMOLVLM, load_smolvlm_processor
from tests.support.pictures import noise, openai_turn, saved
from tokenyard.common.host import usable_cores

from .downloads import download
from .local_server import local_server

_FIRST, _SECOND = "What is in this picture?", "Which colour is there most of?"


def _ours(client: openai.OpenAI, file: bytes, question: str) -> tuple[float, float]:
    """The seconds, and the token's logprob."""
    start, messages = time.perf_counter(), [openai_turn(file, question)]
    reply = client.chat.completions.create(model="smol", messages=messages, max_tokens=1, temperature=0, logprobs=True)
    return time.perf_counter() - start, reply.choices[0].logprobs.content[0].logprob


@torch.inference_mode()
def _theirs(model: Any, processor: Any, file: bytes, question: str) -> tuple[float, float]:
    start = time.perf_counter()
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs = processor(text=text, images=[Image.open(io.BytesIO(file))], return_tensors="pt")
    logprob = model(**inputs, logits_to_keep=1).logits[0, -1].float().log_softmax(-1).max().item()
    return time.perf_counter() - start, logprob


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--edge", type=int, default=2048, help="2048 is the model's own 17 slices, and 512 is one")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peer-dtype", default="float32", help="bfloat16 is faster only with AMX or AVX512-BF16")
    arguments = parser.parse_args()
    folder = download(SMOLVLM)
    kwargs = {"size": {"longest_edge": arguments.edge}}
    torch.set_num_threads(usable_cores())
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=arguments.peer_dtype)
    processor, rounds = load_smolvlm_processor(folder, **kwargs), []
    flags = "--served-model-name=smol", "--device=cpu", f"--mm-processor-kwargs={json.dumps(kwargs)}"
    with local_server(str(folder), *flags) as server:
        client, strip = openai.OpenAI(base_url=server.url, api_key="unused", max_retries=0), saved(noise(400, 10))
        _ours(client, strip, _FIRST), _theirs(model, processor, strip, _FIRST)  # To warm up.
        for seed in range(arguments.rounds):
            file = saved(noise(768, 768, seed))
            first, second = _ours(client, file, _FIRST), _ours(client, file, _SECOND)
            rounds.append((_theirs(model, processor, file, _FIRST), first, second))
    theirs, first, second = (statistics.median(seconds for seconds, _ in own) for own in zip(*rounds, strict=True))
    error = max(abs(peer[1] - own[1]) for peer, own, _ in rounds)
    print(f"{server.summary}.\nThe first tokens' logprobs differ by at most {error:.4f}.\n")
    print("| | First token | Sooner by | Target |\n|---|---|---|---|")
    print(f"| transformers {transformers.__version__}, {arguments.peer_dtype} | {theirs:.2f} s | | |")
    print(f"| Tokenyard | {first:.2f} s | {theirs / first:.2f}x | 1x |")
    print(f"| A second question | {second:.3f} s | {theirs / second:.0f}x | 5x |")


if __name__ == "__main__":
    main()
