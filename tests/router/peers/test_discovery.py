"""Names that stand for services which come and go, and a router with several models."""

import shutil
import subprocess
import sys

import openai
import pytest

from tests.support import rigged
from tests.support.programs import absent, need
from tests.support.servers import free_port, wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def hosts(tmp_path):
    """A hosts file, and the program that runs `tokenyard` with it as its only source of names."""
    if subprocess.run([need("unshare"), "-rm", "true"]).returncode:
        absent("mount namespaces")
    (tmp_path / "hosts").write_text("")
    (tmp_path / "nsswitch.conf").write_text("hosts: files\n")
    script = 'mount --bind "$0/hosts" /etc/hosts && mount --bind "$0/nsswitch.conf" /etc/nsswitch.conf && exec "$@"'
    return tmp_path / "hosts", ("unshare", "-rm", "sh", "-c", script, str(tmp_path), sys.executable, "-m", "tokenyard")


def test_a_name_stands_for_all_its_addresses_as_they_come_and_go(processes, tiny, tiny_tokenizer, hosts, brake):
    brake.touch()
    (listing, program), port = hosts, free_port()
    tokenizer_port = tiny_tokenizer.rpartition(":")[2]

    def publish(*numbers):
        listing.write_text("127.0.0.1 tokenizers.test\n" + "".join(f"127.0.0.{n} workers.test\n" for n in numbers))
        addresses = {f"127.0.0.{number}:{port}" for number in numbers}
        wait_for(lambda: not numbers or front.peers().keys() == addresses, f"the workers {numbers}")

    front = processes.router(f"tokenizers.test:{tokenizer_port}", f"workers.test:{port}", program=program)
    for number in (2, 3, 4):
        processes.service("worker", tiny, f"--host=127.0.0.{number}", f"--port={port}", program=rigged.PROGRAM)
    front.process.expect(f"Cannot find a worker at workers.test:{port}")
    publish(2, 3)
    front.await_health(200)
    request = {"prompt": "Oak", "seed": 1, "ignore_eos": True, "max_tokens": 300}
    streams = [front.stream(**request).read(1) for _ in range(2)]
    assert [peer["answers"] for peer in front.peers().values()] == [1, 1]
    publish(3, 4)
    assert front.metric("tokenyard_requests_moved_total", cause="drain") == 1
    brake.unlink()
    assert streams[0].whole() == streams[1].whole()
    wait_for(lambda: len(front.call("/status")[1]["workers"]) == 2, "the first to be forgotten")

    publish()  # The name fails, and the workers do not.
    wait_for(lambda: front.process.output.count("Cannot find a worker") == 2, "the name to fail")
    assert len(front.peers()) == 2 and front.complete(prompt="a", max_tokens=1)


def test_an_address_that_comes_back_is_used_while_it_still_has_answers(processes, long_model, hosts):
    listing, program = hosts
    worker = processes.service("worker", long_model, "--max-model-len=1001k", program=rigged.PROGRAM)
    listing.write_text("127.0.0.1 workers.test\n")
    front = processes.router(None, worker.address.replace("127.0.0.1", "workers.test"), program=program)
    front.await_health(200)
    endless = front.stream(prompt=[1], max_tokens=1_000_000, ignore_eos=True).read(1)
    listing.write_text("127.0.0.2 workers.test\n")  # Nothing there can take the answer.
    wait_for(lambda: front.peers(state="leaving"), "the worker to be retired")
    listing.write_text("127.0.0.1 workers.test\n")
    front.process.expect("is listed again")
    assert front.complete(prompt=[2], max_tokens=1)
    assert not front.metric("tokenyard_requests_moved_total", cause="drain") and not endless.read(20).error


def test_one_router_serves_several_models_each_with_its_own_tokenizer(processes, tiny, tiny_tokenizer, tmp_path):
    other = shutil.copytree(tiny, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    second = processes.service("worker", other, "--served-model-name=second", "--max-model-len=99")
    first, port = processes.service("worker", tiny, "--served-model-name", "tiny", "alias"), free_port()
    flags = [f"--tokenizer-address=127.0.0.1:{port}", "--failover-timeout=1"]
    front = processes.router(tiny_tokenizer, first.address, second.address, flags=flags)
    front.await_peers(2)
    front.await_health(200)

    def prompt_tokens(model):
        messages = [{"role": "user", "content": "Oak"}]
        return front.openai.chat.completions.create(model=model, messages=messages, max_tokens=1).usage.prompt_tokens

    with pytest.raises(openai.InternalServerError, match="no tokenizer is ready"):
        prompt_tokens("second")
    processes.service("tokenizer", ".", f"--port={port}", cwd=other)
    front.await_peers(2, "tokenizers")
    assert [prompt_tokens(model) for model in ("tiny", "alias", "second")] == [20, 20, 3]
    assert {model.id: model.max_model_len for model in front.openai.models.list()} == {
        "tiny": 1024,
        "alias": 1024,
        "second": 99,
    }
    assert [front.metric("vllm:prompt_tokens_total", model_name=name) for name in ("tiny", "second")] == [40, 3]
    assert [front.call("/v1/completions", {"prompt": "a", "model": name})[0] for name in (None, "third")] == [400, 404]

    second.popen.kill()
    assert front.call("/v1/completions", {"prompt": "a", "model": "second"})[0] == 503
    assert front.call("/health")[0] == 200 and front.complete(prompt="a")["model"] == "tiny"


def test_a_tokenizer_for_another_model_is_not_used_and_the_router_says_why(processes, tiny, tiny_tokenizer, tmp_path):
    worker = processes.service("worker", shutil.copytree(tiny, tmp_path / "copy"), "--served-model-name=copy")
    front = processes.router(tiny_tokenizer, worker.address)
    front.process.expect("no worker serves its model.* if it is for 'copy', give it that as --served-model-name")
    assert front.call("/health")[0] == 503
