"""Our NCCL code in several processes: on the emulator, where the real cupy calls a strict double, or on real cards."""

import pytest
import torch

from tests.emulator import nccl
from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import load
from tests.support.gpu_ranks import run_on_gpus
from tests.support.scenarios import REQUESTS, one_by_one
from tests.worker.backends.cuda import nccl_jobs as jobs
from tokenyard.common.errors import Diagnosis

SMALL = {"max_model_len": 304, "max_num_seqs": 4, "max_num_batched_tokens": 128, "num_gpu_blocks_override": 64}
SETTINGS = SMALL | {"dtype": "float16", "enable_prefix_caching": False}


@pytest.fixture(scope="module")
def real(request):
    return request.config.getoption("--gpu")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"hidden_size": 72, "intermediate_size": 88, "num_attention_heads": 4, "head_dim": 64}
    biased = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
    return write_checkpoint(tmp_path_factory.mktemp("model"), "Llama", **shape | biased)


def check_against_transformers(folder, answers):
    oracle = load_oracle(folder)
    assert max(worst_error(oracle, prompt, each) for (prompt, _), each in zip(REQUESTS, answers, strict=True)) < 0.03


def test_a_sum_in_rank_order_is_the_same_in_any_batch(real):
    ranks = max(3, torch.cuda.device_count()) if real else 3
    verdicts = run_on_gpus(jobs.sum_rows, None, {"tensor_parallel_size": ranks}, real, cuda=12)
    assert verdicts[True] == [True, True] and verdicts[False][1]
    assert real or not verdicts[False][0], "the double's own all-reduce must depend on the size, as NCCL's may"


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_sum_over_peer_memory_has_the_bits_of_nccls(real, ranks):
    if real and torch.cuda.device_count() < ranks:
        pytest.skip("needs a card for each rank")
    verdicts = run_on_gpus(jobs.sum_over_peers, None, {"tensor_parallel_size": ranks, "collectives": "peer"}, real)
    assert verdicts == [[[True, True]] * 4 + [[False, True]]] * ranks


def test_a_model_has_the_same_bits_over_peer_memory_unless_that_is_disabled(real, folder):
    if real and torch.cuda.device_count() < 2:
        pytest.skip("needs a card for each rank")
    layout = {"tensor_parallel_size": 2, "collectives": "peer"}
    peer, plain = (
        run_on_gpus(jobs.answer_and_count_calls, folder, layout | {"disable_custom_all_reduce": off}, real, **SETTINGS)
        for off in (False, True)
    )
    assert peer[:2] == plain[:2] and peer[3] == plain[3]
    assert "summing over peer memory" in peer[2] and "peer" not in plain[2]


def test_three_tensor_ranks_match_transformers_with_their_exchanges_in_graphs(real, folder):
    layout = {"tensor_parallel_size": 3}
    answers, _, summary, _, captured = run_on_gpus(jobs.answer_and_count_calls, folder, layout, real, **SETTINGS)
    check_against_transformers(folder, answers)
    assert "over NCCL, summing in rank order" in summary
    assert real or captured == {"ncclAllReduce", "ncclAllGather", "ncclRecv"}


def test_two_tensor_ranks_in_each_of_two_stages_equal_gloo_through_the_host(real, folder):
    layout = {"tensor_parallel_size": 2}
    staged = run_on_gpus(jobs.answer_and_count_calls, folder, layout | {"collectives": "gloo"}, real, **SETTINGS)
    piped = run_on_gpus(jobs.answer_and_count_calls, folder, layout | {"pipeline_parallel_size": 2}, real, **SETTINGS)
    check_against_transformers(folder, piped[0])
    assert piped[:2] == staged[:2]
    assert "over NCCL, with its own all-reduce" in piped[2] and "over gloo through the host" in staged[2]


def test_a_pipeline_gives_the_bits_of_one_gpu(gpu, real, folder):
    answers = run_on_gpus(jobs.answer_and_count_calls, folder, {"pipeline_parallel_size": 2}, real, **SETTINGS)[0]
    assert answers == one_by_one(load(folder, device="cuda", **SETTINGS), 4)


@pytest.mark.parametrize(
    ("job", "stages", "prepare", "rank"),
    [(jobs.fail_with_a_remote_error, 1, nccl.install, 0), (jobs.generate_two, 2, jobs.lose_one_link_between_stages, 3)],
    ids=["on rank 0", "on a rank that does not sample"],
)
def test_an_asynchronous_error_aborts_and_yields_no_token(emulator, folder, tmp_path, job, stages, prepare, rank):
    env, layout = {"NCCL_DOUBLE_ABORTS": str(tmp_path / "aborted")}, {"tensor_parallel_size": 2}
    with pytest.raises(
        Diagnosis, match=rf"(?s)rank {rank} .*cannot exchange.*serving.*NCCL failed.*--collectives gloo"
    ):
        run_on_gpus(job, folder, layout | {"pipeline_parallel_size": stages}, False, env, prepare=prepare, **SETTINGS)
    assert (tmp_path / "aborted").exists()


def test_the_double_refuses_calls_that_do_not_match(emulator, capfd):
    with pytest.raises(AssertionError, match="a rank ended"):
        run_on_gpus(jobs.misuse, None, {"tensor_parallel_size": 2}, False)
    assert "('all-reduce', 8, 9)" in capfd.readouterr().err
