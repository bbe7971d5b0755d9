"""The examples in docs/client.md, in order. The one with an image gets a model that reads images."""

import re
from pathlib import Path

import pytest
from PIL import Image

import tokenyard
from tests.support.image_models import write_idefics3
from tests.support.scripted import KEY

EXAMPLES = re.findall(r"(?s)```python\n(.*?)```", (Path(__file__).parents[2] / "docs/client.md").read_text())


def test_the_examples_with_text_run(scripted_server, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", KEY)
    names = {}
    for example in EXAMPLES:
        if "photo.png" not in example:
            exec(example.replace("127.0.0.1:50051", scripted_server.grpc_address), names)
    printed = capsys.readouterr().out
    assert re.search(r"\n(yes|no)\nINVALID_ARGUMENT \S*temperature: ", printed) and names["result"].startswith("Rain")


@pytest.mark.slow
def test_the_example_with_an_image_runs_and_the_model_sees_it(processes, tmp_path, monkeypatch):
    (example,) = (each for each in EXAMPLES if "photo.png" in each)
    write_idefics3(tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    with tokenyard.Client(processes.serve(tmp_path / "model").grpc_address) as client:
        logprobs = set()
        for colour in ("red", "blue"):
            Image.new("RGB", (40, 40), colour).save("photo.png")
            exec(example, names := {"client": client})
            messages = [{"role": "user", "content": names["content"]}]
            logprobs.add(client.generate(messages, max_tokens=1, temperature=0, logprobs=0).logprobs[0].chosen.logprob)
    assert len(logprobs) == 2
