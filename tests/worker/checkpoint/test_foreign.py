"""An adapter and GGUF are each named for what they are."""

import shutil

import pytest

from tests.support.engines import SILENT, load
from tests.support.saving import without_weights
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.worker import WorkerSettings
from tokenyard.common.sources import open_source
from tokenyard.worker.startup.description import describe

ADAPTER = ("adapter_config.json", "adapter_model.safetensors")


def refusal(model):
    with pytest.raises(Diagnosis) as caught:
        load(model)
    return str(caught.value)


def add_files(folder, *names):
    for name in names:
        (folder / name).write_bytes(b"GGUF\3\0\0\0" if "Q4" in name else b"{}")
    return folder


@pytest.mark.parametrize("has_config", [False, True])
@pytest.mark.parametrize(
    ("names", "said"),
    [
        ((*ADAPTER, "optimizer.pt", "training_args.bin"), "is a PEFT adapter"),
        (("adapter_model.bin",), "is a PEFT adapter"),
        (("tiny-Q4_K_M.gguf", "README.md"), "is in GGUF format"),
    ],
)
def test_a_folder_is_named_for_what_it_holds(tiny, tmp_path, names, said, has_config):
    assert said in refusal(add_files(without_weights(tiny, tmp_path) if has_config else tmp_path, *names))


@pytest.mark.parametrize("name", ["tiny-Q4_K_M.gguf", "sha256-Q4"])
def test_a_gguf_file_is_named_whatever_it_is_called(tmp_path, name):
    assert "is in GGUF format" in refusal(add_files(tmp_path, name) / name)


@pytest.mark.parametrize("name", ["acme/tiny-GGUF:Q4_K_M", "acme/tiny-GGUF/tiny-Q4_K_M.gguf"])
def test_a_gguf_file_on_the_hub_is_named_without_asking(name):
    assert "is in GGUF format" in refusal(name)


@pytest.mark.parametrize(("names", "said"), [(ADAPTER, "is a PEFT adapter"), (["Q4.gguf"], "is in GGUF format")])
def test_serve_says_so_first_though_the_tokenizer_fails_too(processes, tmp_path, names, said):
    diagnosis = processes.diagnosis("serve", add_files(tmp_path, *names), "--port=0")
    assert said in diagnosis.splitlines()[0], diagnosis


def test_weights_under_another_name_are_pointed_out(tiny, tmp_path):
    said = refusal(add_files(without_weights(tiny, tmp_path), "final.pt", "optimizer.pt"))
    assert "it has 'final.pt'" in said and "--load-format pt" in said and "optimizer" not in said


def test_an_adapter_beside_whole_weights_draws_a_notice(tiny, tmp_path):
    folder = add_files(shutil.copytree(tiny, tmp_path / "both"), *ADAPTER, "Q4.gguf")
    (notice,) = describe(open_source(str(folder), SILENT), WorkerSettings()).checkpoint_notices()
    assert "adapter beside the model's weights is not applied" in notice
