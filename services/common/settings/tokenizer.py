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
        "Serve the workers that have one of these names. Default: TOKENYARD_SERVED_MODEL_NAME, or else those that were "
        "given the same MODEL.",
    )


@dataclass(frozen=True)
class TokenizerSettings(HubSettings):
    tokenizer: str | None = setting(None, "Where to take the tokenizer from, given like MODEL. Default: the model's.")
    tokenizer_revision: str | None = setting(
        None, "The tokenizer's revision on the hub. Default: --revision for the model's own, and main for another."
    )
    tokenizer_mode: str = setting(
        "auto",
        "`mistral` reads tekken.json or tokenizer.model.v* with mistral-common, and `hf` reads transformers' files. "
        "`auto` takes Mistral's if there are no others.",
        choices=("auto", "hf", "mistral"),
    )
    limit_mm_per_prompt: str | None = setting(
        None,
        'The most images in a prompt, as image=4 or {"image": 4}. Default: 32. Video and audio are never taken.',
        parse_media_limits,
    )
    mm_processor_kwargs: str | None = setting(
        None, "A JSON object that changes how images are resized and sliced.", parse_object
    )
    chat_template: str | None = setting(
        None, "A file that holds a Jinja chat template, or the template itself. Default: the tokenizer's."
    )
    default_chat_template_kwargs: str | None = setting(
        None, "A JSON object of variables for the chat template, under those that a request gives.", parse_object
    )
    enable_auto_tool_choice: bool = setting(False, "Let the model decide whether to call a tool. Needs the next flag.")
    tool_call_parser: str | None = setting(
        None, "How the model writes tool calls.", choices=("hermes", "llama3_json", "minimax_m2", "mistral")
    )
    reasoning_parser: str | None = setting(
        None,
        "How the model writes its reasoning.",
        choices=("deepseek_r1", "minimax_m2", "minimax_m2_append_think", "qwen3"),
    )
