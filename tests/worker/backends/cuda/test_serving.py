"""`tokenyard serve` on the GPU, through all three services."""

from concurrent.futures import ThreadPoolExecutor

import torch

from tests.faults import rig
from tests.support.checkpoints import load_oracle, write_checkpoint
from tests.worker.backends.cuda.test_models import SMALL


def complete(server, **body):
    return server.complete(model="tiny", max_tokens=6, logprobs=1, **body)["choices"][0]


def test_answers_match_transformers_repeat_in_a_batch_and_follow_a_grammar(request, processes, tmp_path):
    folder = write_checkpoint(tmp_path, "Llama", **SMALL)
    env = {} if request.config.getoption("--gpu") else rig.environment(RIG_EMULATED_GPU=1, LD_PRELOAD="")
    flags = "--device=cuda --dtype=float16 --served-model-name=tiny --max-model-len=64 --max-num-batched-tokens=32"
    server = processes.serve(folder, *flags.split(), "--max-num-seqs=4", env=env)
    assert " on cuda (" in server.process.output and "Warning" not in server.process.output

    bodies = [{"prompt": [1, 2, 3], "temperature": 0}, {"prompt": "Once upon a time", "temperature": 1, "seed": 1}]
    bodies += [{"prompt": "Say", "seed": 2, "structured_outputs": {"regex": "[ab]{4}"}}]
    alone = [complete(server, **body) for body in bodies]
    with ThreadPoolExecutor(len(bodies)) as pool:
        assert list(pool.map(lambda body: complete(server, **body), bodies)) == alone
    expected = load_oracle(folder).generate(torch.tensor([[1, 2, 3]]), max_new_tokens=6, do_sample=False)
    assert alone[0]["token_ids"] == expected[0, 3:].tolist()
    assert len(alone[2]["text"]) == 4 and set(alone[2]["text"]) <= set("ab")
