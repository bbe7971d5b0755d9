"""Adapters that peft writes, and their way through an engine in this process."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from tests.support.engines import make_sequence, random_tokens, run
from tests.support.programs import clients
from tokenyard.common.requests.block_hashes import hash_salt
from tokenyard.common.settings.adapters import NamedAdapter

TOKENS = random_tokens(40, seed=5)
ALL = {"target_modules": "all-linear", "r": 4, "lora_alpha": 6}
ENDS = ["embed_tokens", "lm_head"]
KINDS = {
    "plain": ALL,
    "some": {"target_modules": ["q_proj", "v_proj", "up_proj"], "r": 20, "layers_to_transform": [1]},
    "rslora": ALL | {"use_rslora": True, "lora_alpha": 3},
    "dora": ALL | {"use_dora": True},
    "patterns": ALL | {"rank_pattern": {"k_proj": 7, r"1\.mlp\..*": 2}, "alpha_pattern": {"^model.layers.0.*": 2}},
    "embeddings": ALL | {"target_modules": [*ENDS, "o_proj"]},
    "dora embeddings": ALL | {"target_modules": ENDS, "use_dora": True},
    "saved ends": ALL | {"target_modules": ["q_proj"], "modules_to_save": ENDS},
    "saved layers": ALL
    | {"target_modules": ["q_proj"], "modules_to_save": ["norm", "down_proj", "k_proj", "gate_proj"]},
}
WITH_BIASES = {
    "biases": ALL | {"bias": "all", "target_modules": ["q_proj", "down_proj"]},
    "lora bias": ALL | {"lora_bias": True},
}


def finetunes(*jobs):
    """The results of finetunes.py's jobs, from one process."""
    script, env = Path(__file__).with_name("finetunes.py"), {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.NamedTemporaryFile("r") as results:
        command = [clients() / "bin/python", "-P", "-W", "ignore", script, results.name]
        subprocess.run(command, input=json.dumps(jobs, default=str), text=True, env=os.environ | env, check=True)
        return json.load(results)


def adapter_jobs(base, folder, kinds, **options):
    """Each is written to the folder of its name."""
    common = {"job": "adapter", "base": base, "tokens": TOKENS, **options}
    return [
        common | {"folder": folder / name, "config": config, "seed": seed}
        for seed, (name, config) in enumerate(kinds.items())
    ]


def named(folder, names):
    """For `lora_modules`."""
    return tuple(NamedAdapter(name, str(folder / name)) for name in names)


def adapter_of(model, name):
    table, by_digest = model.adapters.snapshot
    return next(by_digest[entry.digest] for entry in table.entries if entry.name == name)


def adapted_sequence(model, name, prompt, max_tokens=8, **sampling):
    """With no name, it is the base model's."""
    sequence = make_sequence(model, prompt, max_tokens, **sampling)
    if name:
        sequence.adapter = adapter_of(model, name)
        sequence.cache_salt = hash_salt("", sequence.adapter.digest)
    return sequence


def logprobs_under(model, names):
    """Those of TOKENS under each adapter, all in one batch."""
    sequences = [adapted_sequence(model, name, TOKENS, 0, prompt_logprobs=0) for name in names]
    scores = {sequence: [] for sequence in sequences}
    for sequence in sequences:
        sequence.unscored = len(TOKENS) - 1
        model.engine.scheduler.add(sequence)
    while model.engine.busy:
        for output in model.engine.step():
            scores[output.sequence] += [score.chosen for score in output.scores or ()]
    return np.array(list(scores.values()))


def every_adapters_logprobs(model):
    """They are the same bits alone, and so are answers."""
    names = [entry.name for entry in model.adapters.snapshot.table.entries]
    together = logprobs_under(model, names)
    assert (together[-1] == logprobs_under(model, names[-1:])[0]).all()
    requests = [(name, TOKENS[: 3 + 5 * index]) for index, name in enumerate([*names[:3], None, names[0]])]
    answers = run(model, [adapted_sequence(model, *request, 4) for request in requests])
    assert answers == [run(model, [adapted_sequence(model, *request, 4)])[0] for request in requests]
    return together
