"""Faults that can be known before a start. Each can be done to any sharded checkpoint, however large."""

import json
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

from tests.support.checkpoints import edit_json

NORM = "model.norm.weight"


class Fault(NamedTuple):
    cause: str  # A pattern that the diagnosis must match.
    damage: Callable = lambda folder: None
    flags: str = ""
    env: dict = {}  # noqa: RUF012
    in_tokenizer: bool = False


def copy_without_weights(source, folder):
    """The shards keep their headers and their sizes, so no fault here can depend on a weight."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    for path in source.glob("*.safetensors"):
        with path.open("rb") as original, (folder / path.name).open("wb") as copy:
            copy.write((length := original.read(8)) + original.read(int.from_bytes(length, "little")))
            copy.truncate(path.stat().st_size)
    return folder


def shard(folder, index=1):
    return sorted(folder.glob("*.safetensors"))[index]


def cut(folder, index=1):
    os.truncate(path := shard(folder, index), path.stat().st_size - 1000)


def pointers(folder):
    for path in folder.glob("*.safetensors"):
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")


def edit_norm(change):
    def damage(folder):
        path = folder / json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"][NORM]
        with path.open("r+b") as file:
            header = json.loads(file.read(length := int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            header |= change(header.pop(NORM))
            text = json.dumps(header, separators=(",", ":")).encode()
            assert len(text) <= length
            file.seek(8)
            file.write(text.ljust(length))

    return damage


def config(**changes):
    return lambda folder: edit_json(folder / "config.json", **changes)


def write(name, text):
    return lambda folder: (folder / name).write_text(text)


def remove(*names):
    return lambda folder: [(folder / name).unlink() for name in names]


def larger_vocabulary(folder):
    values = json.loads((folder / "tokenizer.json").read_text())
    rows = json.loads((folder / "config.json").read_text())["vocab_size"]
    values["model"]["vocab"] |= {f"word{index}": index for index in range(258, rows + 500)}
    (folder / "tokenizer.json").write_text(json.dumps(values))


def without(module):
    """Run from the model's folder, with it on PYTHONPATH, no process can import that."""
    return write("sitecustomize.py", f"import sys; sys.modules[{module!r}] = None")


HIDING = {"PYTHONPATH": os.pathsep.join([".", os.environ.get("PYTHONPATH", ".")])}
FAULTS = {
    "a cut shard": Fault(r"model-00002-of-\d+\.safetensors is cut short", cut),
    "LFS pointers": Fault(r"(?s)is only a pointer.*likewise model-00002.*git lfs pull", pointers),
    "a missing shard": Fault(r"model-00002-of-\d+\.safetensors is missing", lambda folder: shard(folder).unlink()),
    "an error page for a shard": Fault(
        "not a valid safetensors", lambda folder: shard(folder).write_text("<html>" * 9)
    ),
    "a missing tensor": Fault(f"lacks the tensor '{NORM}'", edit_norm(lambda entry: {})),
    "a misnamed tensor": Fault(f"(?s)lacks the tensor '{NORM}'.*also holds", edit_norm(lambda entry: {"norm": entry})),
    "a wrong shape": Fault(
        f"{NORM} has the wrong shape", edit_norm(lambda entry: {NORM: entry | {"shape": [1, *entry["shape"]]}})
    ),
    "a wrong type": Fault(f"{NORM} has an unsupported type", edit_norm(lambda entry: {NORM: entry | {"dtype": "I16"}})),
    "another model's config": Fault("(?s)has the wrong shape.*likewise", config(hidden_size=384)),
    "an unknown architecture": Fault("'OakForCausalLM'", config(architectures=["OakForCausalLM"], model_type="oak")),
    "a config that is not JSON": Fault("line 1, column 2", write("config.json", "{oops")),
    "an unsupported quantization": Fault(
        "'bitsandbytes'", config(quantization_config={"quant_method": "bitsandbytes"})
    ),
    "no tokenizer": Fault("cannot load the tokenizer", remove("tokenizer.json"), in_tokenizer=True),
    "another model's tokenizer": Fault("the tokenizer does not fit the model", larger_vocabulary, in_tokenizer=True),
    "a broken template": Fault(
        "(?s)chat template is broken.*line 2", write("chat_template.jinja", "\n{% for %}"), in_tokenizer=True
    ),
    "tools with no template": Fault(
        "need a chat template",
        remove("chat_template.jinja"),
        "--enable-auto-tool-choice --tool-call-parser hermes",
        in_tokenizer=True,
    ),
    "too many tensor ranks": Fault(r"(?s)cannot use -tp 100.*attention heads.*fix: use -tp", flags="-tp 100"),
    "a wrong partition": Fault("layer partition 8,6", flags="-pp 2", env={"VLLM_PP_LAYER_PARTITION": "8,6"}),
    "too long a context": Fault("--max-model-len 9000000 is out of range", flags="--max-model-len 9m"),
    "too large a cache": Fault("not fit in memory", flags="--kv-cache-memory-bytes 9000G"),
    "too little memory": Fault("the weights do not fit in memory", flags="--gpu-memory-utilization 0.0000001"),
    "a wrong --quantization": Fault("cannot use --quantization awq", flags="--quantization awq"),
    "a misspelt flag": Fault(r"did you mean --tensor-parallel-size\?", flags="--tensor-paralel-size 2"),
    "a flag that we lack": Fault("--logits-processors is not supported", flags="--logits-processors a.b"),
    "a broken --config": Fault("(?s)not valid YAML.*line 2", write("a.yaml", "seed: 1\n\tport: 2"), "--config a.yaml"),
    "no torch for ranks": Fault("(?s)package torch is missing.*pip install torch", without("torch"), "-tp 2", HIDING),
    "no YAML reader": Fault("pip install ruamel.yaml", without("ruamel"), "--config a.yaml", HIDING),
    "no GPU": Fault("cannot use --device cuda", flags="--device cuda"),
    "another machine's address": Fault("cannot listen on 192.0.2.1", flags="--host 192.0.2.1"),
    "no certificate": Fault("absent.pem", flags="--ssl-certfile absent.pem"),
}
