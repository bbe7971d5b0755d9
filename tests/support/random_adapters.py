"""Random LoRA adapters in PEFT's files, for the tests and benchmarks that compare them only with each other."""

import json

import numpy as np
import safetensors.numpy


def write_adapter(base, folder, seed=0, rank=4, spread=0.1):
    """On every linear of a Llama's blocks."""
    rng, tensors = np.random.default_rng(seed), {}
    with safetensors.safe_open(base / "model.safetensors", "numpy") as stored:
        for name in (name for name in stored.keys() if name.endswith("_proj.weight")):  # noqa: SIM118
            outputs, inputs = stored.get_slice(name).get_shape()
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors[f"{module}.lora_A.weight"] = rng.normal(0, inputs**-0.5, (rank, inputs)).astype(np.float32)
            tensors[f"{module}.lora_B.weight"] = rng.normal(0, spread, (outputs, rank)).astype(np.float32)
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}))
    return folder
