"""From a request's `structured_output` to a grammar's expression."""

from ...common.errors import RequestError
from ...protocol.common_pb2 import StructuredOutput
from ..messages.json_text import load_object
from .lark import USERS_GRAMMAR, Lark, literal
from .loosening import Leniency
from .simplifier import simplify

FIELD = "structured_output"


def structured_grammar(lark: Lark, output: StructuredOutput) -> str:
    """Returns an empty string if the request asks for no structure."""
    match output.WhichOneof("constraint"):
        case "json_object" if output.json_object:
            return lark.json({"type": "object"}, FIELD)
        case "json_schema":
            schema = {} if output.json_schema == "true" else load_object(FIELD, output.json_schema)
            return lark.json(simplify(schema), FIELD, Leniency.STRICT if output.strict else Leniency.KEYWORDS)
        case "regex":
            from llguidance import regex_to_lark

            return lark.terminal(f"/{regex_to_lark(output.regex, 'dw')}/" if output.regex else '""')
        case "choice":
            if not output.choice.texts:
                raise RequestError(FIELD, "there must be at least one choice")
            return lark.terminal(" | ".join(map(literal, dict.fromkeys(output.choice.texts))))
        case "grammar":
            if not output.grammar.strip():
                raise RequestError(FIELD, "the grammar is empty")
            return f"@{USERS_GRAMMAR}"
    return ""
