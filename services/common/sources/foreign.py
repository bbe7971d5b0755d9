"""Recognizes adapters and GGUF files, which people give as MODEL and which are no models here."""

from collections.abc import Sequence

from ..errors import Diagnosis, DiagnosisKind, quoted

ADAPTER_CONFIG = "adapter_config.json"
MERGE_THE_ADAPTER = (
    "merge it into its base model with PEFT's merge_and_unload, save that with its tokenizer, and serve it"
)
GGUF_MAGIC = b"GGUF"
_ADAPTER_FILES = (ADAPTER_CONFIG, "adapter_model.safetensors", "adapter_model.bin")


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def gguf_refusal(model: str, evidence: str) -> Diagnosis:
    return Diagnosis(
        f"{model} is in GGUF format",
        where="finding the model",
        kind=DiagnosisKind.NO_MODEL,
        because=f"{evidence}, and llama.cpp's format is not read",
        fix="serve the model that it was converted from, or a GPTQ, AWQ or FP8 version of that",
    )


def refuse_foreign(model: str, filenames: Sequence[str]) -> None:
    """Call this once a config or the weights have proved absent, with the files that are there."""
    if found := [each for each in _ADAPTER_FILES if each in filenames]:
        raise Diagnosis(
            f"{model} is a PEFT adapter, such as a LoRA, and not a whole model",
            where="finding the model",
            kind=DiagnosisKind.NO_MODEL,
            because=f"it has {' and '.join(found)}",
            fix=f"give its base model as MODEL, and add --lora-modules NAME={model}",
        )
    if found := sorted(filter(is_gguf_name, filenames)):
        raise gguf_refusal(model, f"its weights are in {quoted(found[0])}")
