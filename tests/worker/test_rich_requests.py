"""Masks, prompts' logprobs and images on real back ends: against transformers, and against the plain run."""

import functools

import pytest
import safetensors.torch
import torch

from tests.support.bare_router import EOS, NoiseEncoder, spell, work
from tests.support.checkpoints import load_oracle, write_checkpoint
from tests.support.engines import BACKENDS, NATIVE, load, random_tokens
from tests.support.ranks import run_group
from tests.support.rich_scenarios import PICTURES, REQUESTS, STEM, connect, one_by_one, twice_together

WIDTH = 64
SETTINGS = {"device": "cpu", "dtype": "float32", "max_model_len": 96}
TIGHT = {"num_gpu_blocks_override": 7, "max_num_batched_tokens": 20}


@torch.no_grad()
def check_against_transformers(folder, replies, tolerance):
    oracle, images = load_oracle(folder), {image.hash: image for image in PICTURES}
    for request, reply in zip(REQUESTS, replies, strict=True):
        tokens, length = [*request.prompt_ids, *reply.tokens], len(request.prompt_ids)
        inputs = oracle.get_input_embeddings()(torch.tensor(tokens))
        for place in request.image_places:
            runs = zip(place.starts, place.counts, strict=True)
            positions = [position for start, count in runs for position in range(start, start + count)]
            inputs[positions] = torch.from_numpy(NoiseEncoder(inputs.shape[1]).encode(images[place.hash]))
        expected = oracle(inputs_embeds=inputs[None]).logits[0].log_softmax(-1)[:, : request.vocab_size]
        asked = request.sampling
        assert len(reply.prompt_logprobs) == (length - 1) * asked.HasField("prompt_logprobs")
        assert len(reply.logprobs) == len(reply.tokens) * asked.HasField("logprobs")
        for position, (token, logprob, rank, top) in [
            *enumerate(reply.prompt_logprobs, 1),
            *enumerate(reply.logprobs, length),
        ]:
            row, count = expected[position - 1], asked.prompt_logprobs if position < length else asked.logprobs
            assert (token, logprob) == (tokens[position], pytest.approx(row[token].item(), abs=tolerance))
            for values in (row.topk(count).values, row[[each for each, _ in top]]):
                assert [value for _, value in top] == pytest.approx(values.tolist(), abs=tolerance)
            surely, perhaps = ((row > row[token] + margin).sum() for margin in (tolerance, -tolerance))
            assert surely < rank <= perhaps if position < length else rank == 0


def check_masks(replies):
    assert spell(replies[0].tokens).replace(b" ", b"").startswith(b"{") and spell(replies[7].tokens)[:1] == b"{"
    assert (len(replies[1].tokens), replies[1].tokens[-1], replies[1].ending) == (6, EOS, "stop")
    assert set(replies[2].tokens) == {1, 2} and b"\1\1" not in bytes(replies[2].tokens)
    assert (replies[4].tokens, replies[4].ending) == ([], "length")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "Llama", hidden_size=WIDTH, num_attention_heads=4)


@pytest.fixture(scope="module", params=NATIVE[:1])
def loader(request, folder):
    return functools.partial(load, folder, **SETTINGS | request.param)


@pytest.fixture(scope="module")
def plain(loader):
    return one_by_one(loader(enable_prefix_caching=False), WIDTH)


@pytest.mark.parametrize("backend", BACKENDS)
def test_logprobs_of_prompts_and_after_images_match_transformers(folder, backend):
    replies = connect(load(folder, **SETTINGS | TIGHT | backend), WIDTH).ask(*REQUESTS)
    check_against_transformers(folder, replies, 0.001)
    check_masks(replies)


@pytest.mark.parametrize(("chunk", "slots"), [(1, 3), (7, 1), (7, 16), (512, 4), (512, 256)])
def test_in_a_batch_at_any_chunk_size_and_from_the_prefix_cache(loader, plain, chunk, slots):
    assert twice_together(loader(max_num_batched_tokens=chunk, max_num_seqs=slots))[0] == plain


@pytest.mark.parametrize("caching", [True, False])
def test_after_preemption(loader, plain, caching):
    replies, preemptions = twice_together(loader(enable_prefix_caching=caching, **TIGHT))
    assert replies == plain and preemptions


def test_resumed_from_any_of_the_tokens_so_far(loader, plain):
    router = connect(loader(), WIDTH)
    for request, whole in zip(REQUESTS, plain, strict=True):
        for count in range(1, len(whole.tokens)):
            (resumed := work([])).CopyFrom(request)
            resumed.generated_ids.extend(whole.tokens[:count])
            (rest,) = router.ask(resumed)
            assert (rest.tokens, rest.logprobs) == (whole.tokens[count:], whole.logprobs[count:])
            assert (rest.ending, rest.prompt_logprobs) == (whole.ending, [])


@pytest.mark.slow
def test_on_two_stages(folder, plain):
    replies, preemptions = run_group(twice_together, folder, {"pipeline_parallel_size": 2}, **SETTINGS | TIGHT)
    assert replies == plain and preemptions


@pytest.mark.slow
def test_on_two_tensor_ranks(folder):
    replies, _ = run_group(twice_together, folder, {"tensor_parallel_size": 2}, **SETTINGS | TIGHT)
    check_against_transformers(folder, replies, 0.001)
    check_masks(replies)


def test_a_scored_prompt_may_have_one_token_or_fill_the_context(loader):
    router, prompt = connect(loader(), WIDTH), random_tokens(SETTINGS["max_model_len"])
    other, (alone,) = work(STEM[:3], 20), router.ask(work(STEM[:3], 20))
    full, beside, single = router.ask(work(prompt, 0, prompt_logprobs=0), other, work([5], 0, prompt_logprobs=2))
    assert [entry[0] for entry in full.prompt_logprobs] == prompt[1:] and beside == alone
    assert (single.tokens, single.prompt_logprobs, single.ending) == ([], [], "length")


@pytest.mark.parametrize("backend", BACKENDS[:2])
def test_a_scored_prompt_whose_logits_are_not_finite_fails_alone(folder, tmp_path, backend):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][300] = torch.nan
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    router = connect(load(tmp_path, max_num_batched_tokens=4, **SETTINGS | backend), WIDTH)
    broken, sound = router.ask(work([1, 2, 3, 4, 5, 300, 6, 7, 8, 9], prompt_logprobs=1), work([1, 2]))
    assert "not finite" in broken.ending and not broken.prompt_logprobs and sound.ending == "length"
