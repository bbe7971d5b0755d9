"""The ways in which models write tool calls. A new grammar is a file, and other markers for one are a line here."""

from .bare_arguments import BareArguments
from .base import CallFormat
from .channels import Channels
from .gemma import Gemma
from .hermes import Hermes
from .json_list import JsonList
from .llama3_json import Llama3Json
from .minimax_m3 import MiniMaxM3
from .mistral import Mistral
from .pythonic import Pythonic
from .sections import KimiSection, Section
from .tagged import Element, Tagged

__all__ = ["FORMATS", "HARMONY", "MUSE", "CallFormat"]


def _tags(name: str) -> tuple[str, str]:
    return f"<{name}>", f"</{name}>"


def _invokes(block: str, prefix: str = "", dsml: bool = False) -> Tagged:
    """<invoke name="f"><parameter name="k">v</parameter></invoke>, with a prefix to every tag's name."""
    call, argument = (Element(f'<{prefix}{tag} name="', '">', f"</{prefix}{tag}>") for tag in ("invoke", "parameter"))
    return Tagged(_tags(prefix + block), call, argument, tokens=(prefix.strip(),) * dsml, marks_strings=dsml)


def _functions(block: str, padding: str) -> Tagged:
    """<function=f><parameter=k>v</parameter></function>"""
    call, argument = (Element(f"<{tag}=", ">", f"</{tag}>") for tag in ("function", "parameter"))
    return Tagged(
        _tags(block), call, argument, padding=padding, block_per_call=True, is_pythons=True, may_omit_close=True
    )


def _keys_and_values(gap: str, is_hunyuan: bool = False, suffix: str = "") -> Tagged:
    """<tool_call>f<arg_key>k</arg_key><arg_value>v</arg_value></tool_call>, with a suffix to every tag's name."""
    block, call, key, value = (_tags(name + suffix) for name in ("tool_calls", "tool_call", "arg_key", "arg_value"))
    after_name = f"<tool_sep{suffix}>" * is_hunyuan
    elements = Element(call[0], after_name, call[1]), Element(key[0], key[1] + gap + value[0], value[1])
    tokens = (*call, *key, *value, *[after_name] * is_hunyuan)
    return Tagged(block if is_hunyuan else None, *elements, gap=gap, tokens=tokens)


HARMONY = Channels(
    reasoning="<|channel|>analysis",
    answer="<|channel|>final",
    preamble="<|channel|>commentary",
    # The model writes the first, and its template the second.
    call_headers=("<|channel|>commentary to=NAME <|constrain|>json", " to=NAME<|channel|>commentary json"),
    end="<|end|>",
    stops=("<|call|>", "<|return|>"),
    namespace="functions.",
)
MUSE = Channels(
    reasoning=" to=self",
    answer=" to=user",
    preamble=" to=commentary",
    call_headers=(" to=NAME",),
    end="<|eom|>",
    stops=("<|eot|>",),
    body=_invokes("function_calls", "atem:"),
)
_HERMES, _LLAMA = Hermes("<tool_call>", "\n</tool_call>"), Llama3Json()
_QWEN, _GLM45, _GLM47 = _functions("tool_call", padding="\n"), _keys_and_values("\n"), _keys_and_values("")
_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"

# `auto` takes the first that fits, so a format's usual name comes before its other names.
FORMATS: dict[str, CallFormat] = {
    "hermes": _HERMES,
    "ernie45": _HERMES,
    "granite4": _HERMES,
    "granite-20b-fc": Hermes("<function_call>", "", lead=" "),
    "internlm": Hermes("<|action_start|><|plugin|>", "<|action_end|>", key="parameters"),
    "longcat": Hermes("<longcat_tool_call>", "\n</longcat_tool_call>"),
    "llama3_json": _LLAMA,
    "llama4_json": _LLAMA,
    "mistral": Mistral(),
    "granite": JsonList("<|tool_call|>", older_opener="<tool_call>"),
    "jamba": JsonList(*_tags("tool_calls")),
    "hunyuan_a13b": JsonList(*_tags("tool_calls")),
    "nemotron_json": JsonList(*_tags("TOOLCALL")),
    "phi4_mini_json": JsonList("functools["),
    "xlam": JsonList(),
    "deepseek_v3": Section(
        _DEEPSEEK,
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>NAME\n```json\nARGUMENTS\n```<｜tool▁call▁end｜>",
        gap="\n",
    ),
    "deepseek_v31": Section(_DEEPSEEK, "<｜tool▁call▁begin｜>NAME<｜tool▁sep｜>ARGUMENTS<｜tool▁call▁end｜>"),
    "kimi_k2": KimiSection(
        ("<|tool_calls_section_begin|>", "<|tool_calls_section_end|>"),
        "<|tool_call_begin|>NAME<|tool_call_argument_begin|>ARGUMENTS<|tool_call_end|>",
    ),
    "minimax_m2": _invokes("minimax:tool_call"),
    "minimax_m3": MiniMaxM3(),
    "dots": _invokes("dots_function_call"),
    "deepseek_v32": _invokes("function_calls", "｜DSML｜", dsml=True),
    "deepseek_v4": _invokes("tool_calls", "｜DSML｜", dsml=True),
    "deepseek_v41": _invokes("calls", "｜DSML｜ ", dsml=True),
    "qwen3_coder": _QWEN,
    "qwen3_xml": _QWEN,
    "step3p5": _QWEN,
    "mimo": _functions("tool_call", padding=""),
    "seed_oss": _functions("seed:tool_call", padding=""),
    "glm45": _GLM45,
    "glm47": _GLM47,
    "ling3": _GLM45,
    "poolside_v1": _GLM47,
    "hy_v3": _keys_and_values("\n", is_hunyuan=True),
    "hy_v3_opensource": _keys_and_values("\n", is_hunyuan=True, suffix=":opensource"),
    "gemma4": Gemma("<|tool_call>", "<tool_call|>", quote='<|"|>'),
    "functiongemma": Gemma("<start_function_call>", "<end_function_call>", quote="<escape>"),
    "pythonic": Pythonic(may_be_bare=True),
    "llama4_pythonic": Pythonic("<|python_start|>", "<|python_end|>", may_be_bare=True),
    "lfm2": Pythonic("<|tool_call_start|>", "<|tool_call_end|>"),
    "olmo3": Pythonic(*_tags("function_calls"), is_list=False),
    "openai": HARMONY,
    "muse_glimmer": MUSE,
    # No flag names these. A grammar makes any model write them.
    "arguments": BareArguments(),
    "list": JsonList(),
}
