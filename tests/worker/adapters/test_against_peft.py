"""Adapters of every kind, as peft writes them, against what peft computes."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.support import families
from tests.support.adapters import (
    ALL,
    ENDS,
    KINDS,
    TOKENS,
    WITH_BIASES,
    adapted_sequence,
    adapter_jobs,
    adapter_of,
    every_adapters_logprobs,
    finetunes,
    logprobs_under,
    named,
)
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.engines import BACKENDS, NATIVE, generate, load, run
from tests.support.pooling import pool, write_encoder
from tests.support.quantized import quantize
from tests.support.ranks import run_group
from tokenyard.common.errors import Diagnosis, RequestError
from tokenyard.protocol.worker_pb2 import AdapterEntry

EVERY_KIND = KINDS | WITH_BIASES
TIED = {name: KINDS[name] for name in ("embeddings", "saved ends")} | {
    "embedding alone": ALL | {"target_modules": ["embed_tokens"]},
    "kept tied": KINDS["saved ends"] | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "tied targets": ALL | {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
}
ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
DENSE = {"lora": ALL | {"modules_to_save": ["input_layernorm"]}, "dora": KINDS["dora"]}
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
# Each has modules that lie in another way within its fused matrices.
OTHERS = {
    "phi3": (("Phi3", {"pad_token_id": None}), DENSE),
    "gemma3": (families.CASES["gemma3"], DENSE | {"embeddings": ALL | {"target_modules": ENDS[:1]}}),
    "qwen3-next": (
        families.HYBRIDS["qwen3-next"],
        {"lora": ALL | {"target_modules": [*ATTENTION, "in_proj_qkvz", "in_proj_ba", "out_proj"]}},
    ),
    "deepseek": (("DeepseekV3", families.DEEPSEEK), {"lora": ALL | {"target_modules": LATENT}}),
}
WHOLE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    """By name: a base model, the folder of its adapters, and peft's logprobs for each of those."""
    root, found = tmp_path_factory.mktemp("adapters"), {}

    def add(name, base, kinds, twin=None, **options):
        jobs = adapter_jobs(twin or base, root / f"of {name}", kinds, **options)
        found[name] = SimpleNamespace(base=base, folder=root / f"of {name}", names=list(kinds), jobs=jobs)

    add(
        "llama",
        write_checkpoint(root / "llama", "Llama", torch.float32, attention_bias=True, mlp_bias=True),
        EVERY_KIND,
    )
    add(
        "tied",
        write_checkpoint(root / "tied", "Llama", torch.float32, tie_word_embeddings=True),
        TIED,
        safetensors=False,
    )
    for name, ((family, config), kinds) in OTHERS.items():
        add(name, write_checkpoint(root / name, family, torch.float32, **config), kinds)
    whole = write_checkpoint(root / "whole", "Llama", **WHOLE)
    for name, options in {"gptq": {"desc_act": True}, "fp8": {"strategy": "channel"}}.items():
        packed, twin = quantize(whole, root / name, name, **options)
        add(name, packed, DENSE, twin)
    config = ALL | {"target_modules": ["query", "value", "intermediate.dense"], "task_type": "SEQ_CLS"}
    add("bert", write_encoder(root / "bert", "Bert", 3), {"lora": config}, kind="AutoModelForSequenceClassification")
    results = iter(finetunes(*(job for case in found.values() for job in case.jobs)))
    for case in found.values():
        case.expected, case.modules = np.array([next(results) for _ in case.names]), named(case.folder, case.names)
    return found


@pytest.fixture
def changed(cases, tmp_path):
    """A copy of one of the Llama's adapters, with other tensors or another config."""

    def change(name="plain", tensors=lambda tensors: tensors, **config):
        folder = shutil.copytree(cases["llama"].folder / name, tmp_path / "copy", dirs_exist_ok=True)
        edit_json(folder / "adapter_config.json", **config)
        file = folder / "adapter_model.safetensors"
        safetensors.torch.save_file(tensors(safetensors.torch.load(file.read_bytes())), file)
        return named(tmp_path, ["copy"])

    return change


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", ["llama", "tied", *OTHERS, "gptq", "fp8"])
def test_every_kind_matches_peft_in_one_batch_with_fewer_slots_than_adapters(cases, name, backend):
    case = cases[name]
    model = load(case.base, lora_modules=case.modules, max_loras=3, dtype="float32", **backend)
    ours = logprobs_under(model, case.names) if backend["backend"] == "reference" else every_adapters_logprobs(model)
    errors = dict(zip(case.names, np.abs(ours - case.expected).max(1), strict=True))
    assert max(errors.values()) < 0.002, errors
    assert np.abs(logprobs_under(model, [None]) - case.expected).max(1).min() > 0.05  # Each has an effect.


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("backend", NATIVE)
def test_in_16_bits_neither_the_room_nor_an_adapter_beside_it_changes_an_answer(cases, backend, dtype):
    case, settings = cases["llama"], {"dtype": dtype, **backend}
    model = load(case.base, lora_modules=case.modules, **settings)
    together = every_adapters_logprobs(model)
    assert np.abs(together - case.expected).mean() < 0.03
    roomy = load(
        case.base,
        lora_modules=case.modules[:1],
        allowed_lora_sources=("/",),
        max_lora_rank=64,
        cpu_threads=3,
        **settings,
    )
    assert (logprobs_under(roomy, case.names[:1]) == together[0]).all()
    plain = load(case.base, **settings)
    assert plain.info.model.fingerprint == model.info.model.fingerprint
    assert run(model, [adapted_sequence(model, name, TOKENS) for name in (None, "dora")])[0] == generate(plain, TOKENS)


def test_a_classifiers_adapter_brings_its_own_head(cases):
    case = cases["bert"]
    model = load(case.base, lora_modules=case.modules)
    logits = pool(model, [TOKENS[:5], TOKENS], adapter=adapter_of(model, "lora"), use_activation=False)
    assert (
        np.abs(logits[1] - case.expected[0]).max()
        < 0.002
        < np.abs(pool(model, [TOKENS], use_activation=False) - logits[1]).max()
    )


def test_speculation_changes_no_answer_under_an_adapter(cases):
    case, prompt = cases["llama"], TOKENS[:6] * 4
    models = [
        load(case.base, lora_modules=case.modules[:2], max_loras=1, **each)
        for each in ({}, {"spec_model": str(case.base)})
    ]
    plain, drafted = (
        run(model, [adapted_sequence(model, name, prompt, 60) for name in case.names[:2]]) for model in models
    )
    assert plain == drafted and models[1].engine.speculator.counts[2] > 0


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tp", "pp"), [("llama", 4, 1), ("tied", 2, 2), ("qwen3-next", 2, 1)])
def test_ranks_take_their_shares(cases, name, tp, pp):
    case, layout = cases[name], {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    ours = run_group(every_adapters_logprobs, case.base, layout, device="cpu", lora_modules=case.modules, max_loras=2)
    assert np.abs(ours - case.expected).max() < 0.002


@pytest.mark.slow
def test_every_kind_matches_peft_on_smollm2(smol, tmp_path):
    expected = finetunes(*adapter_jobs(smol, tmp_path, KINDS, size=0.3))
    model = load(smol, lora_modules=named(tmp_path, KINDS), dtype="float32", max_loras=2, max_model_len=256)
    errors = dict(zip(KINDS, np.abs(logprobs_under(model, KINDS) - expected).max(1), strict=True))
    assert max(errors.values()) < 0.002, errors
    assert np.abs(logprobs_under(model, [None]) - expected).max(1).min() > 0.02


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): each for name, each in tensors.items()}


def with_one(part, change):
    return lambda tensors: {name: change(each) if part in name else each for name, each in tensors.items()}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"peft_type": "IA3"}, "'IA3', and only LORA"),
        ({"init_lora_weights": "pissa_niter_4"}, "changed the base model's weights too"),
        ({"alora_invocation_tokens": [1, 2]}, "`alora_invocation_tokens`"),
        ({"target_parameters": ["experts.down_proj"]}, "`target_parameters`"),
        ({"trainable_token_indices": [1]}, "`trainable_token_indices`"),
        ({"use_dora": True}, "lacks its lora_magnitude_vector"),
        ({"name": "dora", "use_dora": False}, "have no place"),
        ({"r": 5}, "has the shape [4, 77], and this model needs [5, 77]"),
        ({"rank_pattern": {"(": 4}}, "not a regular expression"),
        ({"tensors": renamed("layers.1", "layers.2")}, "no such part of this model"),
        ({"tensors": renamed("q_proj.lora_B", "q_proj.lora_C")}, "q_proj.lora_C.weight"),
        ({"tensors": with_one("v_proj.lora_A", lambda each: each * torch.inf)}, "not all finite"),
        ({"name": "saved ends", "tensors": with_one("lm_head", lambda each: each.repeat(2, 1))}, "[602, 60]"),
        ({"name": "embeddings", "tensors": with_one("embed_tokens.base_layer", lambda each: each + 0.1)}, "differs"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(cases, changed, changes, said):
    with pytest.raises(Diagnosis) as refusal:
        load(cases["llama"].base, lora_modules=changed(**changes))
    assert said in str(refusal.value) and "error: cannot use the adapter" in str(refusal.value)


def test_an_adapter_is_known_by_its_content_however_its_config_was_saved(cases, changed):
    base, (plain, other) = cases["llama"].base, cases["llama"].modules[:2]
    copy = changed()
    config = json.loads((path := cases["llama"].folder / "plain/adapter_config.json").read_text())
    with open(f"{copy[0].source}/{path.name}", "w", encoding="utf-8-sig", newline="\r\n") as file:
        json.dump(config, file, indent=1)
    model = load(base, lora_modules=(plain, other, *copy))
    assert adapter_of(model, "copy") is adapter_of(model, plain.name) is not adapter_of(model, other.name)
    rescaled = load(base, lora_modules=changed(lora_alpha=7))
    assert adapter_of(rescaled, "copy").digest != adapter_of(model, "copy").digest


def test_a_later_adapter_needs_room_that_was_kept_and_the_refusal_names_the_flag(cases):
    case = cases["llama"]
    flags = {
        "some": "--max-lora-rank 20",
        "embeddings": "--enable-lora-embedding",
        "saved ends": "--lora-modules-to-save",
    }
    entries = [AdapterEntry(name=name, source=str(case.folder / name), changed_at=1) for name in flags]
    tight = load(case.base, allowed_lora_sources=(str(case.folder),))
    for entry in entries:
        with pytest.raises(RequestError, match=flags[entry.name]):
            tight.adapters.put(entry)
    room = {"max_lora_rank": 20, "enable_lora_embedding_modules": True, "lora_modules_to_save": tuple(ENDS)}
    roomy = load(case.base, allowed_lora_sources=(str(case.folder),), **room)
    for entry in entries:
        roomy.adapters.put(entry)
    assert (
        np.abs(logprobs_under(roomy, flags) - case.expected[[case.names.index(name) for name in flags]]).max() < 0.002
    )
