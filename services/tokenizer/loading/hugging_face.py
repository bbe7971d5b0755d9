"""Loads a tokenizer that is in transformers' format."""

import inspect
from collections.abc import Mapping
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, pre_tokenizers

from ...common.errors import Diagnosis, brief
from ...common.sources import ModelSource, StoredFile
from ...common.sources.remote_code import remote_class
from .files import TOKENIZER_CONFIG, TOKENIZER_JSON, copied_to_folder, not_loaded
from .kimi import TIKTOKEN, KimiTools, convert_tiktoken, is_kimis
from .tokenizer_config import USUAL_ROLES, read_tokenizer_config


def load_hugging_face(source: ModelSource, files: Mapping[str, StoredFile], trusted: bool) -> Any:
    try:
        if is_kimis(source) and files.keys() & {TOKENIZER_JSON, TIKTOKEN}:
            tokenizer = _load_kimi(source, files, trusted)
        elif own := _own_class(source, trusted):
            tokenizer = _from_own_class(own, source, files)
        elif TOKENIZER_JSON in files:
            tokenizer = _from_rules(source, _read_rules(source))
        else:
            tokenizer = _convert_older_files(source, files)
        if TOKENIZER_JSON in files:
            _name_usual_special_tokens(tokenizer, source)
    except Diagnosis:
        raise
    except Exception as error:
        raise not_loaded(source, brief(error)) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise not_loaded(source, f"{type(tokenizer).__name__} is not built on the tokenizers library")
    # A tokenizer.json may be saved with either on, and a prompt must never be cut or padded in silence.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _read_rules(source: ModelSource) -> Tokenizer:
    return Tokenizer.from_str(source.read_text(TOKENIZER_JSON) or "")


def _load_kimi(source: ModelSource, files: Mapping[str, StoredFile], trusted: bool) -> Any:
    """Its own class is not built on the tokenizers library, and is not needed."""
    rules = _read_rules(source) if TOKENIZER_JSON in files else convert_tiktoken(source, files[TIKTOKEN])
    tokenizer = _from_rules(source, rules)
    tokenizer.kimi_tools = KimiTools(source, trusted)
    return tokenizer


def _from_rules(source: ModelSource, rules: Tokenizer) -> Any:
    """AutoTokenizer would pick the model family's class, which replaces the rules in tokenizer.json with its own."""
    from transformers import TokenizersBackend

    class JsonTokenizer(TokenizersBackend):
        """It sets `_tokenizer`, as the families' classes do. `tokenizer_object=` would parse the file a second time."""

        def __init__(self, rules: Tokenizer) -> None:
            self._tokenizer = rules
            super().__init__(**read_tokenizer_config(source, rules.get_added_tokens_decoder()))

    return JsonTokenizer(rules)


def _convert_older_files(source: ModelSource, files: Mapping[str, StoredFile]) -> Any:
    """From tokenizer.model, or vocab.json and merges.txt. The model's type chooses the class that converts them."""
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    hints = _class_hints(source)
    model_type = hints.get("model_type", "")
    config = CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()
    config.update(hints)
    with copied_to_folder(source, files.values()) as folder:
        return AutoTokenizer.from_pretrained(folder, config=config, local_files_only=True, trust_remote_code=False)


def _from_own_class(kind: Any, source: ModelSource, files: Mapping[str, StoredFile]) -> Any:
    own_files = filter(None, source.open_all(kind.vocab_files_names.values()))
    with copied_to_folder(source, [*files.values(), *own_files]) as folder:
        return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=True)


def _name_usual_special_tokens(tokenizer: Any, source: ModelSource) -> None:
    """GPT-2's files, for one, do not say which token ends a text. The family's class has that as a default."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    values, config = source.read_json(TOKENIZER_CONFIG) or {}, _class_hints(source)
    name = values.get("tokenizer_class") or config.get("tokenizer_class")
    name = name or TOKENIZER_MAPPING_NAMES.get(config.get("model_type", ""))
    unnamed = [role for role in USUAL_ROLES if role not in values and getattr(tokenizer, role) is None]
    if not ({"bos_token", "eos_token"} & {*unnamed} and (kind := tokenizer_class_from_name(str(name)))):
        return
    for role, parameter in inspect.signature(kind.__init__).parameters.items():
        if (
            role in unnamed
            and parameter.default
            and tokenizer.backend_tokenizer.token_to_id(str(parameter.default)) is not None
        ):
            setattr(tokenizer, role, str(parameter.default))


def use_tekken_pattern(backend: Any, source: ModelSource) -> None:
    """Some of Mistral's tokenizer.json files split text wrongly. Mistral says to trust the tekken.json beside them."""
    is_byte_level = isinstance(backend.decoder, decoders.ByteLevel)
    config = (source.read_json("tekken.json") or {}).get("config") if is_byte_level else None
    if isinstance(config, dict) and (pattern := config.get("pattern")):
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])


def _class_hints(source: ModelSource) -> dict[str, str]:
    """All that a tokenizer needs from config.json. The worker checks the rest, and reports its faults."""
    config = source.read_json("config.json") or {}
    return {key: config[key] for key in ("model_type", "tokenizer_class") if isinstance(config.get(key), str)}


def _own_class(source: ModelSource, trusted: bool) -> Any:
    """The class in the model's own code, if transformers has no tokenizer for it. A fast one wins over a slow one."""
    from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

    values = source.read_json(TOKENIZER_CONFIG) or {}
    classes = values.get("auto_map") or {}
    references = list(filter(None, classes.get("AutoTokenizer") or () if isinstance(classes, dict) else classes))
    model_type = _class_hints(source).get("model_type")
    if not references or model_type in TOKENIZER_MAPPING_NAMES:
        return None
    if model_type == "minicpmv":  # Tokenyard has this model's code, and tokenizer.json says all the rest.
        return None
    if tokenizer_class_from_name(str(values.get("tokenizer_class")).removesuffix("Fast")):
        return None
    return remote_class(source, references[-1], trusted)
