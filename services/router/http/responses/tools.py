"""Shows every kind of the dialect's tools to the model as a function, and remembers which was which."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ....common.errors import RequestError, quoted
from ....protocol.common_pb2 import ChatOptions, Tool
from ..reading.json_types import Json
from ..translation.names import Aliases
from ..translation.protobuf import as_text
from ..translation.tools import ToolSet
from . import declarations as declared

TOOL_SEARCH = "tool_search"


class ToolName(NamedTuple):
    """A tool, as the client knows it."""

    kind: Literal["function", "custom", "tool_search"]
    name: str
    namespace: str | None = None


class _Function(NamedTuple):
    tool: Tool
    path: str
    schema_field: str
    is_deferred: bool


def function_name(name: str, namespace: str | None) -> str:
    """The name under which the model sees a tool. A namespace is joined to it as in vLLM."""
    return f"{namespace}__{name}" if namespace else name


class Tools:
    def __init__(self, given: Sequence[declared.Tool]) -> None:
        self.names: dict[str, ToolName] = {}  # By the name that the model sees.
        self._set = ToolSet()
        can_search = any(isinstance(tool, declared.ToolSearch) and tool.execution == "client" for tool in given)
        for tool, path, schema_field, is_deferred in self._functions(given, "tools"):
            self._set.declare(tool, path, schema_field, is_deferred and can_search)

    def load(self, given: Sequence[declared.Tool], path: str) -> str:
        """Add the tools of an input item, and return the text that tells the model of them."""
        texts = [self._set.define(each.tool, each.path, each.schema_field) for each in self._functions(given, path)]
        return "\n".join(texts) or "There are no such tools."

    def write(self, fields: declared.ResponsesRequest, chat: ChatOptions, aliases: Aliases) -> None:
        allowed = None
        match fields.tool_choice:
            case declared.NamedTool() as named:
                chat.tool_name = self._find(named, "tool_choice.name")
            case declared.AllowedTools(mode=mode, tools=tools):
                chat.tool_choice = mode
                allowed = {self._find(each, f"tool_choice.tools[{index}].name") for index, each in enumerate(tools)}
            case choice:
                chat.tool_choice = choice
        chat.parallel_tool_calls = fields.parallel_tool_calls
        self._set.write(chat, aliases, allowed)

    def _find(self, named: declared.NamedTool, field: str) -> str:
        if (name := function_name(named.name, named.namespace)) not in self._set:
            raise RequestError(field, f"{quoted(name)} is not among the tools")
        return name

    def _functions(self, given: Sequence[declared.Tool], path: str) -> Iterator[_Function]:
        for index, tool in enumerate(given):
            own_path = f"{path}[{index}]"
            match tool:
                case declared.FunctionTool() | declared.CustomTool():
                    yield self._function(tool, own_path, None, "")
                case declared.Namespace():
                    for place, member in enumerate(tool.tools):
                        preface = tool.description if place == 0 else ""  # The others follow it in the prompt.
                        yield self._function(member, f"{own_path}.tools[{place}]", tool.name, preface)
                case declared.ToolSearch(execution="client"):
                    self.names[TOOL_SEARCH] = ToolName("tool_search", TOOL_SEARCH)
                    search = Tool(name=TOOL_SEARCH, description=tool.description, parameters=as_text(tool.parameters))
                    yield _Function(search, own_path, "parameters", False)

    def _function(
        self, given: declared.FunctionTool | declared.CustomTool, path: str, namespace: str | None, preface: str
    ) -> _Function:
        description = f"{preface}\n\n{given.description or ''}".strip() if preface else given.description
        tool = Tool(name=function_name(given.name, namespace), description=description)
        self.names[tool.name] = ToolName(given.type, given.name, namespace)
        if isinstance(given, declared.FunctionTool):
            tool.parameters, tool.strict = as_text(given.parameters) or "", bool(given.strict)
            return _Function(tool, path, "parameters", bool(given.defer_loading))
        _take_one_text(tool, given.format)
        return _Function(tool, path, "format.definition", bool(given.defer_loading))


def _take_one_text(tool: Tool, form: declared.FreeText | declared.Grammar | None) -> None:
    """Models are trained to call functions. A custom tool is a strict one whose only parameter is `input`."""
    text: Json = {"type": "string"}
    match form:
        case declared.Grammar(syntax="regex", definition=regex):
            text["pattern"] = f"^(?:{regex.removeprefix('^')})$"
        case declared.Grammar(definition=grammar):
            text["description"] = f"It must follow this Lark grammar:\n{grammar}"
            tool.input_grammar = grammar or "\n"  # An empty one must be refused, and not taken for none.
    schema = {"type": "object", "properties": {"input": text}, "required": ["input"], "additionalProperties": False}
    tool.parameters, tool.strict = as_text(schema) or "", True
