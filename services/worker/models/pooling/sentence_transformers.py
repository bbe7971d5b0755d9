"""Reads the files in which sentence-transformers describes what comes before and after a transformer."""

import posixpath
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....common.errors import quoted
from ....common.sources import ModelSource
from ...backends.encoders import PoolingType
from ...checkpoint.config import Config
from ...checkpoint.headers import StoredTensor, checkpoint_fault
from ...checkpoint.shards import is_inside, read_checkpoint
from ..encoder_config import ANOTHER_SERVER

MODULES = "modules.json"
_PACKAGE = "sentence_transformers."
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Dropout", "Normalize", "LogitScore")
_MODES = {"cls": PoolingType.CLS, "mean": PoolingType.MEAN, "lasttoken": PoolingType.LAST, "max": PoolingType.MAX}


class HeadModule(NamedTuple):
    """A Dense or a LayerNorm."""

    kind: str
    folder: str
    config: Config


@dataclass
class SentenceModel:
    pooling_type: PoolingType | None = None
    head: list[HeadModule] = field(default_factory=list)
    normalizes: bool = False
    score_tokens: list[int] = field(default_factory=list)  # A causal reranker's: perhaps that for no, and that for yes.
    max_length: int = 0
    dimensions: int = 0
    prompt: str = ""
    lowercases: bool = False
    activation: str = ""  # Of a cross-encoder, as the name of a class of torch's.

    @property
    def scores(self) -> bool:
        last = self.head[-1].config.values if self.head else {}
        return bool(self.score_tokens) or last.get("module_output_name") == "scores"


def read_sentence_model(source: ModelSource) -> SentenceModel | None:
    """None if the model was not saved by sentence-transformers."""
    if (listed := source.read_any_json(MODULES)) is None:
        return None
    own, general = (
        _config(source, name) for name in ("sentence_bert_config.json", "config_sentence_transformers.json")
    )
    model = SentenceModel(
        max_length=own.size("max_seq_length") if own.values.get("max_seq_length") else 0,
        dimensions=general.size("truncate_dim") if general.values.get("truncate_dim") else 0,
        prompt=general.section("prompts").get(general.get("default_prompt_name", str, ""), str, ""),
        lowercases=own.get("do_lower_case", bool, False),
        activation=general.get("activation_fn", str, ""),
    )
    for index, values in enumerate(Config({"modules": listed}, MODULES).get("modules", list[dict[str, Any]])):
        _add_module(model, source, Config(values, MODULES, f"[{index}]."))
    return model


def first_difference(own: SentenceModel, base: SentenceModel) -> str:
    """What an adapter's own files would change in a result, if anything. Its Dense may have been trained with it."""
    differences = {
        "a layer after the pooling": own.head,
        "another pooling": own.pooling_type not in (None, base.pooling_type) or own.score_tokens != base.score_tokens,
        "another Normalize": own.normalizes != base.normalizes,
        "another default prompt": own.prompt != base.prompt,
        "another truncate_dim": own.dimensions != base.dimensions,
        "another activation": own.activation and base.activation and own.activation != base.activation,
    }
    return next((name for name, differs in differences.items() if differs), "")


def read_head_tensors(source: ModelSource, head: list[HeadModule]) -> dict[str, StoredTensor]:
    """Each is named after its module's folder."""
    tensors: dict[str, StoredTensor] = {}
    for _, folder, _ in head:
        names = [f"{folder}/{name}" for name in ("model.safetensors", "pytorch_model.bin")]
        if not (own := next(filter(None, (read_checkpoint(source, name) for name in names)), None)):
            raise checkpoint_fault(f"the checkpoint lacks {names[0]}", f"{MODULES} lists that module", "download it")
        tensors |= {f"{folder}.{name}": tensor for name, tensor in own.items()}
    return tensors


def _config(source: ModelSource, filename: str) -> Config:
    return Config(source.read_json(filename) or {}, filename)


def _add_module(model: SentenceModel, source: ModelSource, entry: Config) -> None:
    name, folder = entry.get("type", str), posixpath.normpath(entry.get("path", str, ""))
    if not name.startswith(_PACKAGE) or (kind := name.rpartition(".")[2]) not in _KINDS:
        because = f"it is {quoted(name)}, and the supported modules are {', '.join(_KINDS)}"
        raise entry.wrong("type", because, ANOTHER_SERVER)
    if kind in ("Transformer", "Dropout"):
        return
    if model.normalizes or (model.pooling_type is None) != (kind in ("Pooling", "LogitScore")):
        because = f"it is a {kind}, and the supported order is Transformer, Pooling, any Dense, and Normalize"
        raise entry.wrong("type", because, ANOTHER_SERVER)
    if kind == "Normalize":
        model.normalizes = True
        return
    if not (is_inside(filename := f"{folder}/config.json") and (config := _config(source, filename))):
        raise entry.wrong("path", f"there is no {filename} in {source.place}", "download that folder too")
    if kind == "Pooling":
        model.pooling_type = _pooling_type(config, bool(model.prompt))
    elif kind == "LogitScore":
        given = [key for key in ("false_token_id", "true_token_id") if config.values.get(key) is not None]
        model.pooling_type = PoolingType.LAST
        model.score_tokens = [config.get(key, int) for key in given or ["true_token_id"]]
    else:
        model.head.append(HeadModule(kind, folder, config))


def _pooling_type(config: Config, has_prompt: bool) -> PoolingType:
    """Older files have a switch for each mode, such as pooling_mode_mean_tokens."""
    switches = (key for key, value in config.values.items() if key.startswith("pooling_mode_") and value)
    older = [key.removeprefix("pooling_mode_").removesuffix("_tokens").removesuffix("_token") for key in switches]
    given = config.values.get("pooling_mode") or older or "mean"
    mode = " and ".join(map(str, given if isinstance(given, list) else [given]))
    if mode not in _MODES:
        because = f"it is {quoted(mode)}, and the supported ones are {', '.join(_MODES)}, each alone"
        raise config.wrong("pooling_mode", because, ANOTHER_SERVER)
    if has_prompt and not config.get("include_prompt", bool, True) and _MODES[mode] is not PoolingType.LAST:
        raise config.wrong("include_prompt", "it is false, and a prompt's tokens are always pooled", ANOTHER_SERVER)
    return _MODES[mode]
