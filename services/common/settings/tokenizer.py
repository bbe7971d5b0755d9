"""The tokenizer's settings."""

from dataclasses import dataclass

from .fields import setting
from .parsers import parse_media_limits, parse_object
from .shared import DEFAULT_SERVED_NAMES, HubSettings

_TOOL_PARSERS = """
    auto deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4 deepseek_v41 dots ernie45 functiongemma gemma4 glm45
    glm47 granite granite-20b-fc granite4 hermes hunyuan_a13b hy_v3 hy_v3_opensource internlm jamba kimi_k2 lfm2
    ling3 llama3_json llama4_json llama4_pythonic longcat mimo minimax_m2 minimax_m3 mistral muse_glimmer
    nemotron_json olmo3 openai phi4_mini_json poolside_v1 pythonic qwen3_coder qwen3_xml seed_oss step3p5 xlam
"""
_REASONING_PARSERS = """
    auto deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45 gemma4 glm45 glm47 granite holo2 hunyuan_a13b
    hy_v3 hy_v3_opensource kimi_k2 ling3 mimo minimax_m2 minimax_m2_append_think minimax_m3 mistral muse_glimmer
    nano_v3 nemotron_v3 olmo3 openai_gptoss poolside_v1 qwen3 seed_oss step3 step3p5
"""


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
    chat_template: str | None = setting(
        None, "A file that holds a Jinja chat template, or the template itself. Default: the tokenizer's."
    )
    default_chat_template_kwargs: str | None = setting(
        None,
        "A JSON object of default variables for the chat template. A request's `chat_template_kwargs` override them.",
        parse_object,
    )
    enable_auto_tool_choice: bool = setting(
        False,
        'Allow `tool_choice: "auto"`, where the model decides whether to call a tool, with the parser that '
        "--tool-call-parser names. If that names none, both parsers are picked from the chat template.",
    )
    tool_call_parser: str | None = setting(
        None,
        "The parser for the model's tool calls. `auto` picks the one that reads the chat template's own calls. "
        'Default: that one, but only for `tool_choice: "auto"`.',
        choices=tuple(_TOOL_PARSERS.split()),
    )
    reasoning_parser: str | None = setting(
        None,
        "The parser that separates the model's reasoning from its answer. `auto` picks it from the chat template. "
        "Default: none, unless the tool parser is `auto` or the model is gpt-oss.",
        choices=tuple(_REASONING_PARSERS.split()),
    )
