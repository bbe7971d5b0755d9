"""However a model was saved, it loads as the same model that transformers makes of the folder."""

import functools
import json
import zipfile

import pytest
import safetensors.torch
import torch
import transformers

from tests.support.checkpoints import edit_json, load_oracle, worst_error, write_checkpoint
from tests.support.engines import SILENT, generate, load
from tests.support.image_models import load_image_oracle, write_idefics3, write_llava_pixtral
from tests.support.ranks import run_group
from tests.support.saving import (
    PICKLE,
    SAFETENSORS,
    as_views,
    save_pickle,
    save_pickled_shards,
    save_tensors,
    tensors_of,
    without_weights,
)
from tests.support.scenarios import REQUESTS, only_alone
from tokenyard.common.errors import Diagnosis
from tokenyard.common.lifecycle.reporter import Reporter
from tokenyard.common.settings.parallel import ParallelSettings
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.worker.startup.preflight import preflight

HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"
PROMPT = [5, 150, 9, 200]
MODELS = {
    "llama": ("Llama", {}),
    "tied": ("Qwen2", {"tie_word_embeddings": True}),
    "mixtral": ("Mixtral", {"num_local_experts": 3}),
    "qwen3-moe": (
        "Qwen3Moe",
        {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 9, "mlp_only_layers": [0]},
    ),
    "minimax-m2": ("MiniMaxM2", {"num_local_experts": 3, "num_experts_per_tok": 2, "head_dim": 16}),
}
EITHER_CODE = pytest.mark.parametrize("impl", ["tokenyard", "transformers"])


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    @functools.cache
    def write(name):
        return write_checkpoint(tmp_path_factory.mktemp("original"), MODELS[name][0], **MODELS[name][1])

    return write


def in_memory(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)


def fingerprint(folder, **settings):
    """It covers every byte of every weight."""
    return load(folder, **settings).info.model.fingerprint


def error_from_transformers(folder, **settings):
    return worst_error(load_oracle(folder), PROMPT, generate(load(folder, dtype="float32", **settings), PROMPT, 4))


def planned(folder, **settings):
    found = preflight(str(folder), WorkerSettings(device="cpu", **settings), ParallelSettings(), SILENT)
    found.problems.raise_any()
    return found


def renamed(change):
    return lambda model, folder: save_tensors({change(name): t for name, t in model.state_dict().items()}, folder)


def with_leftovers(model, folder):
    buffers = {f"model.layers.{layer}.self_attn.rotary_emb.inv_freq": torch.ones(5) for layer in range(2)}
    buffers |= dict(model.named_buffers()) | {"model.position_ids": torch.arange(9)[None]}
    buffers |= {"model.causal_mask": torch.ones(4, 4).bool(), "model.norm._extra_state": torch.zeros(0).byte()}
    save_pickle(model.state_dict() | buffers | {"lm_head._extra_state": None}, folder)


def beside_training_state(model, folder):
    save_pickle(model.state_dict(), folder)
    torch.save(torch.optim.Adam(model.parameters()).state_dict(), folder / "optimizer.pt")
    for name in ("training_args.bin", "scheduler.pt", "rng_state.pth", "optimizer.bin"):
        torch.save(WorkerSettings(), folder / name)


def zipped_again(model, folder):
    torch.save(model.state_dict(), folder / "first")
    with zipfile.ZipFile(folder / "first") as first, zipfile.ZipFile(folder / PICKLE, "w") as second:
        for name in sorted(first.namelist()):
            second.writestr(name, first.read(name))


def beside_a_stale_index(content):
    def save(model, folder):
        model.save_pretrained(folder)
        (folder / f"{SAFETENSORS}.index.json").write_text(content)

    return save


def beside_stale_pickles(model, folder):
    model.save_pretrained(folder)
    save_pickle({name: each + 1 for name, each in model.state_dict().items()}, folder)


def with_an_incomplete_index(model, folder):
    model.save_pretrained(folder, max_shard_size="60KB")
    file_of = json.loads((index := folder / f"{SAFETENSORS}.index.json").read_text())["weight_map"]
    first, *_, last = sorted(file_of, key=file_of.get)
    edit_json(index, weight_map=file_of | {first: file_of[last], last: file_of[first], "gone.weight": file_of[last]})


def named_by_the_config(model, folder):
    safetensors.torch.save_model(model, folder / "tuned.safetensors")
    edit_json(folder / "config.json", transformers_weights="tuned.safetensors")


def under_fsdps_class(model, folder):
    model.save_pretrained(folder)
    edit_json(folder / "config.json", architectures=[f"FSDP{type(model).__name__}"])


SAVES = {
    "save_model": lambda model, folder: safetensors.torch.save_model(model, folder / SAFETENSORS),
    "torch.save": lambda model, folder: save_pickle(model.state_dict(), folder),
    "views of one storage": lambda model, folder: save_pickle(as_views(model.state_dict()), folder),
    "no base prefix": renamed(lambda name: name.removeprefix("model.")),
    "one base prefix too many": renamed(lambda name: f"model.{name}"),
    "save_file": renamed(lambda name: name),
    "pickled shards": lambda model, folder: save_pickled_shards(model.state_dict(), folder),
    "parameters": lambda model, folder: save_pickle(model.state_dict(keep_vars=True), folder),
    "before torch 1.6": lambda model, folder: save_pickle(
        model.state_dict(), folder, _use_new_zipfile_serialization=False
    ),
    "zipped again": zipped_again,
    "leftover buffers": with_leftovers,
    "training state": beside_training_state,
    "a cut index": beside_a_stale_index('{"weight_map": {'),
    "an index of deleted shards": beside_a_stale_index(json.dumps({"weight_map": {"a": SAFETENSORS, "b": "gone"}})),
    "stale pickles": beside_stale_pickles,
    "an index that misplaces tensors": with_an_incomplete_index,
    "transformers_weights": named_by_the_config,
    "FSDP's class": under_fsdps_class,
}
FOR_EVERY_FAMILY = list(SAVES)[:4]
CASES = [(name, save) for name in MODELS for save in (SAVES if name == "tied" else FOR_EVERY_FAMILY)]


@pytest.mark.parametrize(("name", "save"), CASES)
def test_a_model_saved_another_way_is_the_same_model(original, tmp_path, name, save):
    SAVES[save](in_memory(original(name)), folder := without_weights(original(name), tmp_path))
    assert fingerprint(folder) == fingerprint(original(name))
    if save != "zipped again":  # transformers maps the file, and trusts torch's own layout.
        assert error_from_transformers(folder) < 5e-4


@pytest.mark.parametrize("save", [*FOR_EVERY_FAMILY, "leftover buffers"])
@pytest.mark.parametrize("name", ["tied", "mixtral"])
def test_so_it_is_on_transformers_model_code(original, tmp_path, name, save):
    SAVES[save](in_memory(original(name)), folder := without_weights(original(name), tmp_path))
    assert error_from_transformers(folder, model_impl="transformers") < 5e-4


@pytest.mark.parametrize("save", ["save_model", "torch.save", "no base prefix"])
@pytest.mark.parametrize("write", [write_idefics3, write_llava_pixtral])
def test_an_image_model_saved_another_way_is_the_same_model(tmp_path, write, save):
    first = write(tmp_path / "first")
    SAVES[save](load_image_oracle(first).bfloat16(), folder := without_weights(first, tmp_path / "second"))
    assert fingerprint(folder) == fingerprint(first)


def test_a_base_model_generates_if_its_head_is_tied_and_otherwise_lacks_one(original, tmp_path):
    in_memory(original("tied")).model.save_pretrained(tmp_path / "tied")
    assert fingerprint(tmp_path / "tied") == fingerprint(original("tied"))
    in_memory(original("llama")).model.save_pretrained(tmp_path / "untied")
    with pytest.raises(Diagnosis, match=f"lacks the tensor '{HEAD}'"):
        load(tmp_path / "untied")


@EITHER_CODE
@pytest.mark.parametrize("save", [save_tensors, save_pickle])
def test_tensors_of_mixed_types_are_each_converted(original, tmp_path, save, impl):
    types = [torch.float32, torch.float16, torch.bfloat16]
    tensors = tensors_of(original("llama")).items()
    mixed = {name: (each.float() * 1.001).to(types[at % 3]) for at, (name, each) in enumerate(tensors)}
    save(mixed, without_weights(original("llama"), tmp_path))
    assert error_from_transformers(tmp_path, model_impl=impl) < 5e-4


def with_head(source, folder, change, save=save_tensors):
    tensors = tensors_of(source)
    save(tensors | {HEAD: change(tensors[EMBEDDING].clone())}, without_weights(source, folder))
    return folder


def one_row_trained(head):
    """Too far from either end for the plan's sample to see."""
    head[150] = 3 * head[151]
    return head


@EITHER_CODE
@pytest.mark.parametrize("change", [lambda head: head.flip(0), one_row_trained], ids=["every row", "one row"])
def test_a_head_that_differs_from_the_embedding_is_used_though_the_config_ties_them(original, tmp_path, change, impl):
    folder, reports = with_head(original("tied"), tmp_path, change), []
    model = load(folder, Reporter(reports.append), dtype="float32", model_impl=impl)
    assert worst_error(load_oracle(folder), PROMPT, generate(model, PROMPT, 4, logprobs=301)) < 5e-4
    said = planned(folder, model_impl=impl).described.notice + "".join(each.notice for each in reports)
    assert said.count("the checkpoint's differ") == 1


@EITHER_CODE
def test_the_plan_counts_a_stored_head_only_if_it_differs(original, tmp_path, impl):
    def weight_bytes(folder):
        return planned(folder, model_impl=impl).estimate.ranks[0].weight_bytes

    alone = weight_bytes(original("tied"))
    assert weight_bytes(with_head(original("tied"), tmp_path, lambda head: head)) == alone
    assert weight_bytes(with_head(original("tied"), tmp_path, lambda head: -head)) == alone + 301 * 60 * 2


def test_a_stored_head_that_cannot_be_the_models_is_left_out_with_a_notice(original, tmp_path):
    folder = with_head(original("tied"), tmp_path, lambda head: head[:300])
    assert f"{HEAD} is not loaded" in planned(folder).described.notice
    assert fingerprint(folder) == fingerprint(original("tied"))


@pytest.mark.slow
def test_ranks_agree_on_a_differing_head_and_read_their_rows_of_pickled_views(tmp_path):
    source = write_checkpoint(tmp_path / "source", "Mixtral", num_local_experts=3, tie_word_embeddings=True)
    tensors = in_memory(source).state_dict()
    tensors[HEAD] = one_row_trained(tensors[HEAD].clone())
    save_pickle(as_views(tensors), folder := without_weights(source, tmp_path / "views"))
    layout = {"tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    answers, _ = run_group(only_alone, folder, layout, device="cpu", dtype="float32", max_model_len=304)
    oracle = load_oracle(folder)
    assert max(worst_error(oracle, prompt, each) for (prompt, _), each in zip(REQUESTS, answers, strict=True)) < 0.002


@EITHER_CODE
def test_a_value_head_is_left_out_with_a_notice(original, tmp_path, impl):
    head = {"v_head.summary.weight": torch.ones(1, 60), "v_head.summary.bias": torch.ones(1)}
    save_tensors(tensors_of(original("llama")) | head, without_weights(original("llama"), tmp_path))
    assert "not loaded: the tensor 'v_head.summary" in planned(tmp_path, model_impl=impl).described.notice
    assert error_from_transformers(tmp_path, model_impl=impl) < 5e-4


@EITHER_CODE
@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda name: f"_orig_mod.{name}", "torch.compile put '_orig_mod.'"),
        (lambda name: name.replace(".mlp.", "._orig_mod.mlp."), "torch.compile put '_orig_mod.'"),
        (lambda name: f"module.{name}", "take 'module.' out"),
        (lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."), "activation checkpointing"),
        (lambda name: name.replace("q_proj.", "q_proj.base_layer."), "adapter that was not merged"),
    ],
)
def test_a_wrappers_names_which_transformers_cannot_place_are_refused_by_name(original, tmp_path, change, said, impl):
    renamed(change)(in_memory(original("llama")), without_weights(original("llama"), tmp_path))
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)[1]["missing_keys"]
    with pytest.raises(Diagnosis) as caught:
        load(tmp_path, model_impl=impl)
    assert said in str(caught.value)


def test_stacked_experts_must_be_as_many_as_the_config_says(original, tmp_path):
    SAVES["save_model"](in_memory(original("mixtral")), without_weights(original("mixtral"), tmp_path))
    edit_json(tmp_path / "config.json", num_local_experts=2)
    with pytest.raises(Diagnosis, match=r"experts\.\w+_proj has the wrong shape"):
        load(tmp_path)


def test_load_format_pt_reads_every_pt_file_as_vllm_does_or_else_transformers_pickle(original, tmp_path):
    folder, expected = write_checkpoint(tmp_path, "Llama", seed=1), fingerprint(original("llama"))
    beside_training_state(in_memory(original("llama")), folder)
    assert fingerprint(folder, load_format="pt") == expected != fingerprint(folder)
    tensors = list(torch.load(folder / PICKLE).items())
    (folder / PICKLE).unlink()
    for part in range(2):
        torch.save(dict(tensors[part::2]), folder / f"part-{part}.pt")
    assert fingerprint(folder, load_format="pt") == expected
    torch.save(dict(tensors[:1]), folder / "stale.pt")
    with pytest.raises(Diagnosis, match="twice"):
        load(folder, load_format="pt")
