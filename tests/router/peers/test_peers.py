"""Which peers a router takes, and what it says of the others."""

import shutil

import pytest

from tests.support.checkpoints import edit_json
from tests.support.servers import Processes, free_port

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def first(tiny):
    with Processes() as processes:
        yield {
            "tokenizer": processes.service("tokenizer", tiny).address,
            "worker": processes.service("worker", tiny, "--served-model-name=tiny").address,
        }


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.fixture
def join(processes, first, folder):
    """Start a second service of one kind, on `folder`, for a router that is already serving."""

    def start(kind, *flags):
        port = free_port()
        router = processes.router(first["tokenizer"], first["worker"], flags=[f"--{kind}-address=127.0.0.1:{port}"])
        router.await_health(200)
        router.process.expect(f"Cannot use the {kind} at 127.0.0.1:{port}: no gRPC service answers there")
        processes.service(kind, folder, f"--port={port}", *flags or ["--served-model-name=tiny"])
        return router

    return start


@pytest.mark.parametrize(
    ("name", "generation", "said"),
    [
        ("tiny other", {}, r"names \['tiny', 'other'\]"),
        ("tiny", {"eos_token_id": 7}, r"end tokens \[7, 257\]"),
        ("tiny", {"top_p": 0.9}, r"sampling defaults {'top_p': 0.9}"),
    ],
)
def test_a_worker_that_would_answer_differently_is_turned_away(join, folder, name, generation, said):
    edit_json(folder / "generation_config.json", **generation)
    router = join("worker", "--served-model-name", *name.split())
    router.process.expect(f"Cannot use the worker at .* it has {said}")
    assert router.complete(prompt="a")["model"] == "tiny"


def test_a_worker_with_another_fingerprint_is_taken_with_a_notice(join):
    join("worker", "--served-model-name=tiny", "--dtype=float32").process.expect(r"(?s)another fingerprint.*works now")


@pytest.mark.parametrize(
    ("filename", "old", "new", "part"),
    [
        ("chat_template.jinja", "assistant:", "robot:", "chat template"),
        ("tokenizer.json", '"a":', '"aa":', "vocabulary"),
        ("tokenizer.json", '"normalizer": null', '"normalizer": {"type": "Lowercase"}', "text rules"),
        ("tokenizer_config.json", '"eos_token": "</s>"', '"eos_token": "<s>"', "special tokens"),
    ],
)
def test_a_tokenizer_that_differs_is_turned_away(join, folder, filename, old, new, part):
    (folder / filename).write_text((folder / filename).read_text().replace(old, new))
    join("tokenizer").process.expect(
        f"Cannot use the tokenizer at .* differs from the other tokenizers in its {part}\\."
    )


def test_a_copy_of_the_tokenizer_is_taken(join):
    join("tokenizer").process.expect("The tokenizer at .* works now")


def test_swapped_addresses_are_named(processes, first):
    router = processes.router(first["worker"], first["tokenizer"])
    for kind in first:
        router.process.expect(f"the service there is not a {kind}")
