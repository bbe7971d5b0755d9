"""Workers on old weights leave, and workers on new ones come, under load."""

import shutil

import pytest

from tests.support import rigged
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.servers import free_port, read_response, wait_for

pytestmark = pytest.mark.slow

REQUEST = {"prompt": "Oak", "seed": 5, "max_tokens": 200, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("retrained"), "Llama", seed=1)
    edit_json(folder / "config.json", max_position_embeddings=1 << 20)
    return folder


@pytest.fixture
def rollout(processes, long_model, retrained, tiny_tokenizer, brake):
    """A router with the old worker, and a function that brings the new one."""

    def start(*old_flags, new=retrained, new_flags=()):
        usual, port = ("--served-model-name=tiny", "--cpu-threads=1"), free_port()
        old = processes.service("worker", long_model, *usual, *old_flags, program=rigged.PROGRAM)
        flags = ["--enable-log-requests", "--failover-timeout=1"]
        front = processes.router(tiny_tokenizer, old.address, f"127.0.0.1:{port}", flags=flags)
        front.await_health(200)

        def bring_new():
            worker = processes.service("worker", new, *usual, *new_flags, f"--port={port}")
            front.await_peers(2)
            return worker

        return front, old, bring_new

    return start


def test_a_leaving_worker_finishes_what_no_twin_can_take_even_for_a_slow_reader(rollout, long_model, retrained):
    front, old, bring_new = rollout()
    expected, before = front.stream(**REQUEST).whole(), front.metric("vllm:generation_tokens_total")
    stream = front.stream(**REQUEST | {"max_tokens": 1 << 19, "logprobs": 20})
    wait_for(lambda: front.metric("tokenyard_requests_paused"), "the pause")
    paused_at, new = front.metric("vllm:generation_tokens_total") - before, bring_new()
    peers = front.peers()
    assert [peers[each.address]["source"] for each in (old, new)] == [str(long_model), str(retrained)]
    assert peers[old.address]["weights"] != peers[new.address]["weights"]
    old.popen.terminate()
    wait_for(lambda: front.peers(state="leaving"), "it to leave")
    assert front.stream(**REQUEST).whole() != expected
    assert stream.read(paused_at + 50).token_ids[:200] == expected[1] and not stream.error
    stream.close()
    assert old.wait() == 0
    assert wait_for(lambda: front.peers(state="drained"), "the state")[old.address]["problem"] == ""


@pytest.mark.parametrize("ending", ["kill", "terminate"])
def test_an_answer_that_nobody_has_seen_starts_over_on_the_new_weights(rollout, brake, ending):
    front, old, bring_new = rollout("--shutdown-timeout=0.5")
    long = REQUEST | {"max_tokens": 3000, "n": 2, "logprobs": 1, "echo": True}
    brake.touch()
    whole, seen = front.send("/v1/completions", long | {"request_id": "ticket-42"}), front.stream(**long).read(10)
    new = bring_new()
    getattr(old.popen, ending)()
    (status, reply), fresh = read_response(whole), front.complete(**long, temperature=1)
    assert status == 200 and reply["system_fingerprint"] == front.peers()[new.address]["fingerprint"]
    assert reply["choices"] == fresh["choices"] and reply["usage"]["completion_tokens"] == 6000
    assert seen.read().error["code"] == 503
    assert ("before its last answers" in front.process.output) == (ending == "terminate")
    front.process.expect(
        f"(?s)cmpl-ticket-42: moved off {old.address}.*cmpl-ticket-42: starts over.*"
        f"cmpl-ticket-42: length after .* on {old.address} and {new.address}"
    )
    assert list(front.peers(state="restarting")) == [old.address]
    assert "certificate" not in str(front.call("/status"))


def test_choices_that_share_a_prompts_scores_stay_with_the_weights_that_made_them(rollout):
    front, _, bring_new = rollout()
    bring_new()
    reply = front.complete(prompt="Oak tree", max_tokens=4, temperature=0, echo=True, logprobs=1, n=8)
    assert len({str(each["logprobs"]) for each in reply["choices"]}) == 1


def test_a_variable_can_give_the_name_that_outlasts_a_change_of_model(processes, long_model, retrained, monkeypatch):
    monkeypatch.setenv("TOKENYARD_SERVED_MODEL_NAME", "chat")
    tokenizer, worker = processes.service("tokenizer", long_model), processes.service("worker", retrained)
    front = processes.router(tokenizer.address, worker.address)
    front.await_health(200)
    assert front.complete(prompt="Oak", max_tokens=1)["model"] == "chat"


def test_workers_whose_memory_gave_them_different_contexts_serve_together(rollout, long_model, tmp_path, brake):
    twin = shutil.copytree(long_model, tmp_path / "twin")
    front, old, bring_new = rollout(
        "--num-gpu-blocks-override=64", new=twin, new_flags=["--num-gpu-blocks-override=63"]
    )
    chat = {"prompt": "Oak", "seed": 5, "ignore_eos": True, "max_tokens": 1020}
    expected = front.complete(**chat, temperature=1)["choices"][0]["token_ids"]
    brake.touch()
    stream, _ = front.stream(**chat).read(1), bring_new()
    assert front.call("/v1/models")[1]["data"][0]["max_model_len"] == 1008
    assert "maximum context length is 1008" in front.call("/v1/completions", chat)[1]["error"]["message"]
    old.popen.kill()
    assert stream.whole()[1::2] == (expected[:1004], "length")
