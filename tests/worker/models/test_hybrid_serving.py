"""Models with a recurrent state, through real services. The state dies with its worker, and the answer does not."""

import pytest

from tests.support import families, rigged
from tests.support.checkpoints import write_checkpoint
from tests.support.engines import random_tokens
from tests.support.mtp import write_with_mtp
from tests.support.servers import wait_for

REQUEST = {"prompt": random_tokens(70), "max_tokens": 150, "seed": 1, "ignore_eos": True, "logprobs": 2}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen3.5, with experts", "nemotron", "lfm2"])
def test_the_router_finds_the_snapshot_and_an_answer_outlives_its_worker(processes, tmp_path, brake, case):
    family, config = families.CASES[case]
    (write_with_mtp if family.startswith("Qwen") else write_checkpoint)(tmp_path, family, **config)
    workers = [
        processes.service("worker", tmp_path, *flags, program=rigged.PROGRAM) for flags in ([], ["--spec-method=mtp"])
    ]
    front = processes.router(None, *(each.address for each in workers))
    front.await_health(200)
    front.await_peers(2)
    expected = front.stream(**REQUEST).whole()
    for _ in range(2):  # By turns, one of these would go to the other worker.
        assert front.complete(**REQUEST | {"max_tokens": 1})["usage"]["prompt_tokens_details"]["cached_tokens"] == 48
    brake.touch()
    stream = front.stream(**REQUEST).read(20)
    (busy,) = wait_for(
        lambda: [each for each in workers if front.peers()[each.address].get("answers")], "a busy worker"
    )
    busy.popen.kill()
    brake.unlink()
    assert stream.whole() == expected
