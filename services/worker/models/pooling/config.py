"""Decides whether a checkpoint is a pooling model, and of which kind, from its own files and the flags."""

import re
from dataclasses import dataclass, replace
from typing import Any

from ....common.errors import quoted
from ....common.settings.pooling import PoolerOptions
from ....common.settings.worker import WorkerSettings
from ....common.sources import ModelSource
from ....protocol.pooling_pb2 import InputFormat
from ...backends.encoders import PoolingType
from ...checkpoint.config import Config
from ..families import ENCODERS
from .sentence_transformers import SentenceModel, read_sentence_model

CLASSIFIER = "ForSequenceClassification"
NORMALIZE, SOFTMAX, SIGMOID, IDENTITY = "normalize", "softmax", "sigmoid", "identity"
_ENCODER = re.compile(rf"({'|'.join(ENCODERS)})(Model|ForMaskedLM|ForPreTraining|{CLASSIFIER})")
_BY_PROBLEM = {"regression": IDENTITY, "single_label_classification": SOFTMAX, "multi_label_classification": SIGMOID}
_MOST_LABELS = 1 << 16


@dataclass(frozen=True)
class PoolingConfig:
    architecture: str
    files: SentenceModel
    options: PoolerOptions
    labels: tuple[str, ...]  # An embedding model has none.
    score_tokens: tuple[int, ...]  # Their logits are the scores. If there is one label for two, their difference is.
    activation: str
    uses_activation: bool  # Unless a request says otherwise.
    usual_length: int  # The context, unless --max-model-len is given. 0 if the files name none.

    @property
    def pooling_type(self) -> PoolingType | None:
        """None leaves it to the family."""
        return PoolingType[name] if (name := self.options.pooling_type) else self.files.pooling_type

    @property
    def own_labels(self) -> int:
        """The outputs of the classifier in the transformer's own checkpoint, or 0 if that is not used."""
        return 0 if self.score_tokens or self.files.scores else len(self.labels)

    @property
    def notice(self) -> str:
        if self.labels or self.pooling_type is not None:
            return ""
        token = "first" if encoder_family(self.architecture) else "last"
        return f"No file says how to pool, so a vector is that of the {token} token. --pooler-config can change that."

    @property
    def input_format(self) -> InputFormat:
        is_qwen3_reranker = self.architecture.startswith("Qwen3") and len(self.labels) == 1
        return InputFormat(
            prompt=self.files.prompt, lowercases=self.files.lowercases, has_qwen3_prompt=is_qwen3_reranker
        )

    @property
    def fingerprint_terms(self) -> list[object]:
        return [
            self.activation,
            self.uses_activation,
            self.options.dimensions,
            self.options.logit_mean,
            self.options.logit_sigma,
        ]

    @property
    def tasks(self) -> list[str]:
        return ["embed", "score"] if not self.labels else ["classify", *["score"] * (len(self.labels) == 1)]


def encoder_family(name: str) -> str:
    return match[1] if (match := _ENCODER.fullmatch(name)) else ""


def must_pool(config: Config, settings: WorkerSettings) -> bool:
    """Whether its class or the flags leave no choice. Any other model can also generate."""
    name = _class_name(config)
    is_asked = settings.runner == "pooling" or _asked_task(settings)
    return bool(is_asked or encoder_family(name) or name.endswith(CLASSIFIER))


def read_pooling(source: ModelSource, config: Config, settings: WorkerSettings) -> PoolingConfig | None:
    """None means that the model generates."""
    if "generate" in (settings.runner, settings.task):
        return None
    found = read_sentence_model(source)
    files, name, options = found or SentenceModel(), _class_name(config), settings.pooler_config or PoolerOptions()
    if files.pooling_type is None and not must_pool(config, settings):
        return None
    classifies = files.scores or (name.endswith(CLASSIFIER) and files.pooling_type is None)
    task = _asked_task(settings) or options.task or ("classify" if classifies else "embed")
    tokens, labels = ((), ()) if task == "embed" else _read_labels(source, config, files)
    if files.dimensions and not (labels or options.dimensions):
        options = replace(options, dimensions=files.dimensions)
    activation = _read_activation(config, files, len(labels)) if labels else NORMALIZE
    is_usual = bool(labels) or files.normalizes or files.pooling_type is None
    uses_activation = is_usual if options.use_activation is None else options.use_activation
    length = files.max_length or (source.read_json("tokenizer_config.json") or {}).get("model_max_length")
    usual_length = length if type(length) is int and length > 1 else 0
    return PoolingConfig(name, files, options, labels, tokens, activation, uses_activation, usual_length)


def _class_name(config: Config) -> str:
    return next(iter(config.get("architectures", list[str], [])), "")


def _asked_task(settings: WorkerSettings) -> str:
    return next((each for each in (settings.convert, settings.task) if each in ("embed", "classify")), "")


def _read_labels(source: ModelSource, config: Config, files: SentenceModel) -> tuple[tuple[int, ...], tuple[str, ...]]:
    """The score tokens, if any, and the labels. `classifier_from_token` and `method` are vLLM's keys."""
    if words := config.get("classifier_from_token", list[str], []):
        is_difference = len(words) == 2 and config.get("method", str, "") != "no_post_processing"
        return _token_ids(source, config, words), tuple(words[is_difference:])
    if files.score_tokens:
        return tuple(files.score_tokens), ("LABEL_0",)
    names = config.get("id2label", dict[str, str], {})
    count = files.head[-1].config.size("out_features") if files.scores else config.size("num_labels", len(names) or 2)
    if count > _MOST_LABELS:
        raise config.wrong("num_labels", f"it is {count:,}, and the limit is {_MOST_LABELS:,}")
    return (), tuple(names.get(str(index), f"LABEL_{index}") for index in range(count))


def _token_ids(source: ModelSource, config: Config, words: list[str]) -> tuple[int, ...]:
    rules = Config(source.read_json("tokenizer.json") or {}, "tokenizer.json")
    ids: Any = rules.section("model").values.get("vocab")
    if missing := [word for word in words if not isinstance(ids, dict) or word not in ids]:
        because = f"{quoted(missing[0])} is not a token in tokenizer.json"
        raise config.wrong("classifier_from_token", because, "name tokens as its vocabulary spells them")
    return tuple(ids[word] for word in words)


def _read_activation(config: Config, files: SentenceModel, labels: int) -> str:
    """What a cross-encoder was saved with comes first. One logit never gets a softmax, which would always give 1."""
    usual = _BY_PROBLEM.get(config.get("problem_type", str, ""), SOFTMAX)
    key, named = "sbert_ce_default_activation_function", config.section("sentence_transformers")
    name = files.activation or named.get("activation_fn", str, "") or config.get(key, str, "")
    if (chosen := name.rpartition(".")[2].lower() or usual) not in (SOFTMAX, SIGMOID, IDENTITY):
        raise config.wrong(key, f"it is {quoted(name)}, and the supported ones are Sigmoid, Softmax and Identity")
    return SIGMOID if labels == 1 and chosen == SOFTMAX else chosen
