"""SmolLM2 through `tokenyard serve`, in each kind of layout."""

import pytest
import transformers

from tests.support.checkpoints import load_oracle, worst_error
from tests.support.engines import Answer
from tests.support.servers import SMOL, wait_for
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.protocol.inference_pb2 import GenerateRequest, GetModelInfoRequest, GetStatusRequest
from tokenyard.worker.engine.step import Logprobs

pytestmark = pytest.mark.slow

FLAGS = ["--max-model-len=2048", "--no-enable-prefix-caching", "--skip-tokenizer-init"]
SAMPLINGS = [{"temperature": 0}, {"temperature": 0.9, "seed": 1, "top_p": 0.9}, {"temperature": 0}]


@pytest.fixture(scope="module")
def oracle(smol):
    return load_oracle(smol)


@pytest.fixture(scope="module")
def prompts(smol):
    ledger = " ".join(f"On day {day} the ferry carried {day * 37 % 101} people." for day in range(8))
    return transformers.AutoTokenizer.from_pretrained(smol)(["The sky is blue because", "def sort(", ledger]).input_ids


def ask(server, prompts, together):
    def start(prompt, sampling):
        sampling = Sampling(max_tokens=6, ignore_eos=True, logprobs=5, **sampling)
        return server.grpc.Generate(GenerateRequest(token_ids=prompt, sampling=sampling))

    def read(stream):
        entries = [entry for delta in stream for entry in delta.logprobs]
        logprobs = [
            Logprobs(e.chosen.logprob, [t.token_id for t in e.top], [t.logprob for t in e.top]) for e in entries
        ]
        return Answer([entry.chosen.token_id for entry in entries], logprobs)

    streams = map(start, prompts, SAMPLINGS)
    return [read(stream) for stream in (list(streams) if together else streams)]


def fingerprint(server):
    return server.grpc.GetModelInfo(GetModelInfoRequest()).fingerprint


@pytest.mark.parametrize(
    ("layout", "said"),
    [
        ("-tp 2", "2 tensor-parallel ranks, over gloo, summing over shared memory"),
        ("-tp 3 --collectives gloo", "3 tensor-parallel ranks, over gloo, summing in rank order"),
        ("-tp 2 -pp 2", "2 tensor-parallel ranks in each of 2 stages of 15,15 layers"),
    ],
)
def test_tensor_ranks_match_transformers_and_repeat_in_a_batch(processes, oracle, prompts, layout, said):
    server = processes.serve(SMOL, *layout.split(), *FLAGS)
    alone = ask(server, prompts, together=False)
    assert max(worst_error(oracle, *pair) for pair in zip(prompts, alone, strict=True)) < 0.05
    assert ask(server, prompts, together=True) == alone and said in server.process.output


def test_an_uneven_pipeline_is_one_rank_bit_for_bit(processes, smol_server, oracle, prompts):
    server = processes.serve(SMOL, "-pp", "3", *FLAGS, env={"VLLM_PP_LAYER_PARTITION": "4,19,7"})
    plain = ask(smol_server, prompts, together=False)
    assert ask(server, prompts, together=False) == ask(server, prompts, together=True) == plain
    assert max(worst_error(oracle, *pair) for pair in zip(prompts, plain, strict=True)) < 0.05
    assert fingerprint(server) == fingerprint(smol_server) and "3 stages of 4,19,7 layers" in server.process.output


def test_replicas_share_the_requests_behind_one_router(processes, tiny, tiny_server):
    server = processes.serve(tiny, "-dp", "2", "--max-num-seqs=1", "--served-model-name=tiny")
    expected = tiny_server.complete(prompt="Oak", max_tokens=9)["choices"]
    assert server.complete(prompt="Oak", max_tokens=9)["choices"] == expected and "2 replicas" in server.process.output
    sampling = Sampling(max_tokens=1000, ignore_eos=True)
    streams = [server.grpc.Generate(GenerateRequest(token_ids=[index], sampling=sampling)) for index in range(40)]

    def answers():
        return [worker.answers for worker in server.grpc.GetStatus(GetStatusRequest()).workers]

    wait_for(lambda: [count > 0 for count in answers()] == [True, True], "both replicas to have work")
    for stream in streams:
        stream.cancel()
