"""The tokenizer's settings."""

from dataclasses import dataclass

from .fields import setting
from .parsers import parse_media_limits, parse_object
from .shared import DEFAULT_SERVED_NAMES, HubSettings


@dataclass(frozen=True)
class PairingSettings:
    """Which workers a tokenizer serves."""

    served_model_name: tuple[str, ...] = setting(
        DEFAULT_SERVED_NAMES,
        "Serve the workers whose --served-model-name is one of these. Default: TOKENYARD_SERVED_MODEL_NAME, or else "
        "the workers that were given the same MODEL.",
    )


@dataclass(frozen=True)
class TokenizerSettings(HubSettings):
    tokenizer: str | None = setting(None, "The tokenizer's hub name, folder or S3 prefix. Default: MODEL.")
    tokenizer_revision: str | None = setting(
        None,
        "The tokenizer's branch, tag or commit on the hub. Default: --revision, or main if --tokenizer names another "
        "model.",
    )
    tokenizer_mode: str = setting(
        "auto",
        "`mistral` reads tekken.json or tokenizer.model.v* with mistral-common, and `hf` reads transformers' files. "
        "`auto` uses `hf` if the model has those files.",
        choices=("auto", "hf", "mistral"),
    )
    limit_mm_per_prompt: str | None = setting(
        None,
        'The maximum number of images in a prompt, as image=4 or {"image": 4}. Default: 32. Video and audio are not '
        "supported.",
        parse_media_limits,
    )
    mm_processor_kwargs: str | None = setting(
        None, "A JSON object of settings for the image processor, which resizes and slices images.", parse_object
    )
    chat_template: str | None = setting(
        None, "A file that holds a Jinja chat template, or the template itself. Default: the tokenizer's."
    )
    default_chat_template_kwargs: str | None = setting(
        None,
        "A JSON object of default variables for the chat template. A request's `chat_template_kwargs` override them.",
        parse_object,
    )
    enable_auto_tool_choice: bool = setting(
        False, 'Allow `tool_choice: "auto"`, where the model decides whether to call a tool. Needs --tool-call-parser.'
    )
    tool_call_parser: str | None = setting(
        None, "The parser for the model's tool calls.", choices=("hermes", "llama3_json", "minimax_m2", "mistral")
    )
    reasoning_parser: str | None = setting(
        None,
        "The parser that separates the model's reasoning from its answer.",
        choices=("deepseek_r1", "minimax_m2", "minimax_m2_append_think", "qwen3"),
    )
