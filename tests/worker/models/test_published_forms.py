"""Configs and tensor names as their publishers have them, where those differ from what transformers saves today."""

import itertools
import json

import pytest
import safetensors.torch
import torch
import transformers

from tests.support import families
from tests.support.checkpoints import RAGGED, edit_json, load_oracle, randomize, worst_error, write_checkpoint
from tests.support.engines import generate, load, random_tokens
from tests.support.quantized import quantize
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import FolderSource
from tokenyard.worker.startup.description import describe

PROMPT = random_tokens(70)
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


def written(folder, case):
    family, config = families.CASES[case]
    return write_checkpoint(folder, family, **config)


def answer(folder):
    return generate(load(folder, dtype="float32"), PROMPT)


def change_tensors(folder, change):
    path = folder / "model.safetensors"
    safetensors.torch.save_file(change(safetensors.torch.load_file(path)), path)


@pytest.mark.parametrize(
    ("family", "text", "vision"),
    [
        ("Gemma3", families.GEMMA3, TOWER),
        (
            "Gemma4",
            families.GEMMA4 | families.GEMMA4_SMALL,
            TOWER | {"num_key_value_heads": 2, "position_embedding_size": 4, "hidden_activation": "relu"},
        ),
        (
            "Gemma4Unified",
            families.GEMMA4,
            None,
        ),
        ("Kimi_K25", families.DEEPSEEK, TOWER),
    ],
)
def test_a_model_whose_tower_we_lack_serves_its_text_and_says_so(tmp_path, family, text, vision):
    config = getattr(transformers, f"{family}Config")(text_config=RAGGED | text, vision_config=vision)
    oracle = getattr(transformers, f"{family}ForConditionalGeneration")._from_config(
        config, attn_implementation="eager", experts_implementation="eager"
    )
    randomize(oracle.eval()).save_pretrained(tmp_path)
    assert worst_error(oracle, PROMPT, answer(tmp_path)) < 5e-4
    assert "Only text is served" in describe(FolderSource("model", tmp_path), WorkerSettings()).notice


def test_gemma3_with_the_keys_of_transformers_4(tmp_path):
    expected = answer(folder := written(tmp_path, "gemma3"))
    old = {"rope_theta": 900, "rope_local_base_freq": 300, "rope_scaling": {"rope_type": "linear", "factor": 3.0}}
    edit_json(folder / "config.json", ["rope_parameters", "layer_types"], sliding_window_pattern=2, **old)
    assert answer(folder) == expected


def test_gemma4_with_its_keys_for_global_layers_and_the_weights_that_shared_layers_do_not_use(tmp_path):
    for case, heads in (("gemma4, with experts", 1), ("gemma4, small", 6)):  # Only with keys as values does that count.
        expected = answer(folder := written(tmp_path / case, case))
        edit_json(folder / "config.json", ["per_layer_config"], global_head_dim=16, num_global_key_value_heads=heads)
        if case == "gemma4, small":
            change_tensors(folder, lambda tensors: tensors | {"model.layers.4.self_attn.k_proj.weight": torch.ones(3)})
        assert answer(folder) == expected


@pytest.mark.parametrize("form", ["under moe", "stacked"])
def test_gemma4_with_quantized_experts_as_their_publishers_name_them(tmp_path, form):
    family, config = families.QUANTIZABLE["gemma4"]
    folder, _ = quantize(write_checkpoint(tmp_path / "plain", family, **config), tmp_path, "compressed-tensors")
    expected = answer(folder)

    def under_moe(tensors):
        return {name.replace(".experts.", ".moe.experts."): each for name, each in tensors.items()}

    def stacked(tensors):
        result = {name: each for name, each in tensors.items() if ".experts." not in name}
        for layer, stack, part in itertools.product((0, 1), ("gate_up", "down"), ("packed", "scale")):
            module = f"model.layers.{layer}.experts"
            experts = [
                torch.cat([tensors[f"{module}.{expert}.{linear}_proj.weight_{part}"] for linear in stack.split("_")])
                for expert in range(config["num_experts"])
            ]
            result[f"{module}.{stack}_proj_{part}"] = torch.stack(experts)
        return result

    change_tensors(folder, stacked if form == "stacked" else under_moe)
    assert answer(folder) == expected


def test_deepseek_with_its_layer_for_multi_token_prediction_and_as_kimi_nests_it(tmp_path):
    expected = answer(folder := written(tmp_path, "deepseek"))
    text = json.loads((folder / "config.json").read_text()) | {"model_type": "kimi_k2", "scoring_func": "sigmoid"}
    (folder / "config.json").write_text(
        json.dumps({"architectures": ["KimiK25ForConditionalGeneration"], "text_config": text})
    )
    others = {"language_model.model.layers.2.eh_proj.weight": torch.ones(3), "mm_projector.proj.0.bias": torch.ones(3)}
    change_tensors(folder, lambda tensors: {f"language_model.{name}": each for name, each in tensors.items()} | others)
    assert answer(folder) == expected


@pytest.mark.parametrize("case", ["deepseek", "gpt-oss"])
def test_experts_as_transformers_holds_them_in_a_pickle(tmp_path, case):
    expected = answer(folder := written(tmp_path, case))
    torch.save(load_oracle(folder).state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert answer(folder) == expected


def test_a_checkpoint_that_modelopt_only_calibrated_for_an_fp8_cache_is_not_quantized(tmp_path):
    options = {"producer": {"name": "modelopt"}, "quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (written(tmp_path, "gemma3") / "hf_quant_config.json").write_text(json.dumps(options))
    assert not describe(FolderSource("model", tmp_path), WorkerSettings(model_impl="transformers")).model.is_builtin
