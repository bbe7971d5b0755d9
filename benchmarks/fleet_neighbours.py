"""What one request at its stated limits costs another stream, and each service's memory.

A pause is the processor time that all three services take between two chunks of the other stream, so a busy machine
does not lengthen it.
"""

import argparse
import contextlib
import json
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from tests.support.checkpoints import TOKENS, edit_json, write_checkpoint
from tests.support.image_models import write_llava_pixtral
from tests.support.servers import Front, Processes

from .heavy_requests import CONTEXT, Heavy, image_requests, text_requests
from .workloads import VOCAB_SIZE, model_folder

MOST_PAUSE_SECONDS, MOST_MEBIBYTES = 0.2, 512
_SERVICES = ("router", "tokenizer", "worker")


def _processor_seconds(services: Iterable[psutil.Process]) -> NDArray[np.float64]:
    """From each process's own clock, which is finer than the ticks in /proc."""
    return np.array([time.clock_gettime(~service.pid << 3 | 2) for service in services])


def _mebibytes(service: psutil.Process, key: str) -> int:
    return int(re.findall(rf"{key}:\s*(\d+)", Path(f"/proc/{service.pid}/status").read_text())[0]) >> 10


def _longest_pause(
    front: Front, services: list[psutil.Process], meanwhile: Callable[[], object]
) -> NDArray[np.float64]:
    """By service. The other stream is many short ones. Their starts count too, and are urgent, so as not to queue."""
    body = {"prompt": [1], "max_tokens": 500, "ignore_eos": True, "stream": True, "priority": -1}
    other, longest, last = threading.Thread(target=meanwhile), np.zeros(len(services)), None
    while not other.ident or other.is_alive():
        with contextlib.closing(front.send("/v1/completions", body)) as connection:
            for _ in connection.getresponse():
                now = _processor_seconds(services)
                longest, last = longest if last is None else max(longest, now - last, key=sum), now
                if not other.ident:
                    other.start()
                elif not other.is_alive():
                    break
    return longest


def _measure(front: Front, request: Heavy, usual: float) -> bool:
    services, data, statuses = _services(front), json.dumps(request.body, separators=(",", ":")).encode(), []

    def send() -> None:
        with contextlib.closing(front.send(request.path, data)) as connection:
            response = connection.getresponse()
            statuses.append((response.status, response.read(300)))
            while response.read(1 << 20):
                pass

    for service in services:
        Path(f"/proc/{service.pid}/clear_refs").write_text("5")  # Its peak starts from here.
    before = [_mebibytes(service, "VmRSS") for service in services]
    shares = _longest_pause(front, services, send)
    pause = shares.sum() - usual
    grown = [_mebibytes(service, "VmHWM") - own for service, own in zip(services, before, strict=True)]
    ((status, start),) = statuses
    is_met = status == request.status and pause < MOST_PAUSE_SECONDS and max(grown) < MOST_MEBIBYTES
    note = "" if is_met else "  MISSED" + f": {start.decode(errors='replace')}" * (status != request.status)
    columns = "".join(f"{1000 * share:>8.0f} ms {size:>4} MiB" for share, size in zip(shares, grown, strict=True))
    print(f"{request.name:<28}{status:>6}{1000 * pause:>10.0f}{columns}{note}", flush=True)
    return is_met


def _services(front: Front) -> list[psutil.Process]:
    children = front.process.children()
    return [children[name] for name in _SERVICES]


def _run(model: Path, requests: Iterable[Heavy], only: str) -> bool:
    if not (chosen := [request for request in requests if re.search(only, request.name)]):
        return True
    with Processes() as processes:
        front = processes.serve(model, "--cpu-threads=1")
        usual = _longest_pause(front, _services(front), lambda: time.sleep(2)).sum()
        print(f"With no other request, the longest pause is {1000 * usual:.0f} ms.")
        return all([_measure(front, request, usual) for request in chosen])  # noqa: C419


def _write_text_model(folder: Path, vocab_size: int) -> Path:
    write_checkpoint(folder, "Llama", vocab_size=vocab_size, max_position_embeddings=CONTEXT)
    if vocab_size == TOKENS:
        return folder
    (folder / "chat_template.jinja").unlink()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(model_folder() / name, folder / name)
    for name in ("config.json", "generation_config.json"):
        edit_json(folder / name, eos_token_id=2)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regex for the requests' names")
    parser.add_argument("--real-vocabulary", action="store_true", help="SmolLM2's, in place of a token for each byte")
    arguments = parser.parse_args()
    only, vocab_size = arguments.only, VOCAB_SIZE if arguments.real_vocabulary else TOKENS
    print(f"{'request':<28}{'status':>6}{'+pause ms':>10}" + "".join(f"{name:>20}" for name in _SERVICES))
    with tempfile.TemporaryDirectory() as folder:
        met = [
            _run(_write_text_model(Path(folder, "text"), vocab_size), text_requests(vocab_size), only),
            _run(write_llava_pixtral(Path(folder, "images")), image_requests(), only),
        ]
    if not all(met):
        raise SystemExit(f"FAILED: the targets are {1000 * MOST_PAUSE_SECONDS:.0f} ms and {MOST_MEBIBYTES} MiB")


if __name__ == "__main__":
    main()
