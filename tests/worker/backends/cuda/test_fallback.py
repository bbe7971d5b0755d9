"""transformers' model code over our CUDA kernels."""

from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import make_sequence, random_tokens, run
from tests.worker.backends.cuda.test_models import SMALL, load_on_gpu


def test_a_batch_matches_transformers_and_no_graph_is_captured(gpu, tmp_path):
    folder = write_checkpoint(tmp_path, "Gemma", **SMALL, max_position_embeddings=128)
    model, prompts = load_on_gpu(folder, dtype="float16", max_num_batched_tokens=32), [random_tokens(45), [1, 2, 3]]
    answers, oracle = run(model, [make_sequence(model, prompt, 3) for prompt in prompts]), load_oracle(folder)
    assert max(worst_error(oracle, *pair) for pair in zip(prompts, answers, strict=True)) < 0.06
    assert model.runner.graphs is None
