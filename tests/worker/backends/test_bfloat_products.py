"""--cpu-activations bfloat16."""

import pytest

from tests.support.checkpoints import load_oracle, worst_error, write_checkpoint
from tests.support.engines import generate, load, random_tokens
from tests.support.scenarios import alone_and_together
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.worker.backends.cpu import native


def test_answers_stay_near_and_repeat_in_a_batch_or_the_start_says_why_not(tmp_path):
    folder, prompt = write_checkpoint(tmp_path, "Llama", hidden_size=96, intermediate_size=160), random_tokens(45)
    if "avx512_bf16" not in native.processor_flags():
        with pytest.raises(Diagnosis, match="AVX512-BF16"):
            load(folder, cpu_activations="bfloat16")
        return
    rounding, exact = load(folder, cpu_activations="bfloat16", enable_prefix_caching=False), load(folder)
    errors = [worst_error(load_oracle(folder), prompt, generate(model, prompt)) for model in (exact, rounding)]
    assert errors[0] < errors[1] < 0.1
    assert alone_and_together(rounding)[1] != exact.info.model.fingerprint
    for settings in ({"quantization": "int8"}, {"dtype": "float16"}):
        reports = []
        unrounded = load(folder, Reporter(reports.append), cpu_activations="bfloat16", **settings)
        assert sum("bfloat16 has no effect" in report.notice for report in reports) == 1
    assert unrounded.info.model.fingerprint == load(folder, dtype="float16").info.model.fingerprint


def test_the_reference_back_end_refuses_it(tiny):
    with pytest.raises(Diagnosis, match="cannot use --cpu-activations bfloat16"):
        load(tiny, cpu_activations="bfloat16", backend="reference")
