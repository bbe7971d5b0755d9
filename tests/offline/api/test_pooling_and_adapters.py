import json

import numpy as np
import pytest
import transformers

from tests.support.pooling import expected_logits, expected_vectors, write_encoder
from tests.support.random_adapters import write_adapter
from tokenyard import LLM, LoRARequest, PoolingParams, SamplingParams

TEXTS = [f"text number {number}" for number in range(70)]


def test_embeddings_are_the_same_from_llm_and_from_run_batch(tmp_path, processes):
    folder = write_encoder(tmp_path / "model", "MPNet")
    ids = transformers.AutoTokenizer.from_pretrained(folder)(TEXTS).input_ids
    with LLM(folder, runner="pooling", max_model_len=32, cpu_threads=1) as llm:
        outputs = llm.embed([*TEXTS[:-1], {"prompt_token_ids": ids[-1]}], use_tqdm=False)
        vectors = np.array([output.outputs.embedding for output in outputs])
        assert np.abs(vectors - expected_vectors(folder, ids)).max() < 1e-5
        assert [each.outputs.score for each in llm.score(TEXTS[0], TEXTS)] == pytest.approx(
            vectors @ vectors[0], abs=1e-6
        )
        with pytest.raises(ValueError, match=r"input\[70]: this model's maximum context length is 32"):
            llm.embed([*TEXTS, "long " * 9])
        (cut,) = llm.embed("long " * 9, truncate_prompt_tokens=-1, pooling_params=PoolingParams(dimensions=4))
        assert cut.outputs.hidden_size == 4
        with pytest.raises(ValueError, match="cache_salt"):
            llm.embed({"prompt": "Oak", "cache_salt": "s" * 2000})
        with pytest.raises(TypeError, match="data_2"):
            llm.score("Oak", [None])
        with pytest.raises(ValueError, match="cannot generate text"):
            llm.generate("Oak")
    bodies = {"/v1/embeddings": {"input": TEXTS[:2]}, "/v1/rerank": {"query": TEXTS[1], "documents": TEXTS[:3]}}
    lines = (json.dumps({"custom_id": url, "url": url, "body": body}) + "\n" for url, body in bodies.items())
    (tmp_path / "in.jsonl").write_text("".join(lines))
    run = processes.start("run-batch", folder, "-i", tmp_path / "in.jsonl", "-o", tmp_path / "out.jsonl", "--seed=1")
    assert run.wait() == 0, run.output
    embedded, ranked = (
        json.loads(line)["response"]["body"] for line in (tmp_path / "out.jsonl").read_text().splitlines()
    )
    assert [each["embedding"] for each in embedded["data"]] == vectors[:2].tolist()
    assert ranked["results"][0]["index"] == 1


def test_classes_match_transformers(tmp_path):
    folder = write_encoder(tmp_path, "Roberta", 3, problem_type="regression")
    with LLM(folder, cpu_threads=1) as llm:
        (output,) = llm.classify([[5, 6, 7]])
    assert output.outputs.probs == pytest.approx(expected_logits(folder, [[5, 6, 7]])[0], abs=1e-4)


def test_each_prompt_may_name_an_adapter_by_its_path(tiny, tmp_path):
    requests = [LoRARequest(f"a{seed}", seed, write_adapter(tiny, tmp_path / str(seed), seed)) for seed in (1, 2)]
    with LLM(tiny, enable_lora=True, cpu_threads=1) as llm:

        def answers(count, lora_request):
            outputs = llm.generate(
                [[1, 2, 3]] * count, SamplingParams(temperature=0, max_tokens=8), lora_request=lora_request
            )
            return [tuple(output.outputs[0].token_ids) for output in outputs]

        (before,), (first, second, base) = answers(1, None), answers(3, [*requests, None])
        assert len({first, second, base}) == 3 and base == before
        assert answers(2, LoRARequest("a1", 1, requests[1].lora_path)) == [second] * 2
        assert answers(2, [requests[0], LoRARequest("a1", 2, requests[1].lora_path)]) == [first, second]
        write_adapter(tiny, tmp_path / "1", 2)
        assert answers(2, [requests[0], LoRARequest("a1", 3, requests[0].lora_path)]) == [first, second]
        with pytest.raises(TypeError, match="lora_request: it must be"):
            answers(1, "a1")
        with pytest.raises(ValueError, match=r"lora_request: .*there is no folder"):
            answers(1, LoRARequest("missing", 3, tmp_path / "missing"))
