"""lm-evaluation-harness on small tasks, through a server and through transformers. It prints both results as JSON."""

import gc
import json
import sys

gc.disable()  # It would take longer over the imports than the tasks take.

import datasets  # noqa: E402
from lm_eval import evaluator  # noqa: E402
from lm_eval.api.registry import get_model  # noqa: E402
from lm_eval.api.task import ConfigurableTask  # noqa: E402

url, folder = sys.argv[1:]
TREES = ["oak", "ash", "élm", "木", "yew tree"]
ROWS = [{"question": f"Tree {n * 37} is an", "trees": TREES, "answer": n % len(TREES)} for n in range(12)]
KINDS = {
    "multiple_choice": {"doc_to_choice": "trees", "doc_to_target": "answer"},
    "loglikelihood_rolling": {"doc_to_target": "question"},
    "generate_until": {
        "doc_to_target": "{{ trees[answer] }}",
        "generation_kwargs": {"until": ["z"], "max_gen_toks": 6},
    },
}


def evaluate(model):
    shared = {
        "custom_dataset": lambda **_: datasets.DatasetDict(test=datasets.Dataset.from_list(ROWS)),
        "test_split": "test",
        "doc_to_text": "question",
        "num_fewshot": 0,
    }
    tasks = {
        kind: ConfigurableTask(config=shared | own | {"task": kind, "output_type": kind}) for kind, own in KINDS.items()
    }
    done = evaluator.evaluate(model, tasks, bootstrap_iters=0, log_samples=True)
    replies = {kind: [sample["filtered_resps"] for sample in done["samples"][kind]] for kind in KINDS}
    return {"scores": done["results"], "replies": replies}


shared = {"batch_size": 4, "add_bos_token": False, "max_length": 64}
ours = get_model("local-completions")(base_url=url, model=folder, tokenizer_backend="huggingface", **shared)
theirs = get_model("hf")(pretrained=folder, device="cpu", dtype="float32", **shared)
print(json.dumps([evaluate(ours), evaluate(theirs)]))
