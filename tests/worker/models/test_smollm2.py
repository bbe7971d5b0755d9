import pytest
import transformers

from tests.support.checkpoints import load_oracle, worst_error
from tests.support.engines import BACKENDS, load, make_sequence, run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def oracle(smol):
    return load_oracle(smol)


@pytest.fixture(scope="module")
def prompts(smol):
    tokenizer = transformers.AutoTokenizer.from_pretrained(smol)
    ledger = " ".join(f"On day {day} the ferry carried {day * 37 % 101} people." for day in range(45))
    questions = ["Why is the sky blue?", f"{ledger} What happened on day 12?"]
    chats = [[{"role": "user", "content": question}] for question in questions]
    texts = [tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True) for chat in chats]
    return [tokenizer.encode(text) for text in [*texts, "def fibonacci(n):"]]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [("auto", 0.05), ("float32", 0.002)])
def test_logprobs_match_transformers_in_float32(smol, oracle, prompts, backend, dtype, tolerance):
    model, is_slow = load(smol, dtype=dtype, **backend), backend["backend"] == "reference"
    prompts = prompts[::2] if dtype == "auto" and is_slow else prompts  # test_families has its long ones.
    answers = run(model, [make_sequence(model, prompt, 4 if is_slow else 32) for prompt in prompts])
    error = max(worst_error(oracle, *pair) for pair in zip(prompts, answers, strict=True))
    print(f"worst logprob error: {error:.5f}")
    assert error < tolerance
