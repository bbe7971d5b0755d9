"""An application of LangChain's. It prints what each kind of call gave, as JSON."""

import json
import sys
from typing import Literal

from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from pydantic import BaseModel


@tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    return f"Rain in {city}. [greet]"


class Trip(BaseModel):
    """Where to go."""

    city: Literal["Oslo", "Lima"]
    days: list[int]


model = ChatOpenAI(base_url=sys.argv[1], api_key=sys.argv[2], model="scripted", temperature=0, stream_usage=True)
whole, (first, *rest) = model.invoke("[greet]"), model.stream("[greet]")
streamed = sum(rest, first)
with_tools = model.bind_tools([weather])
asked, (first, *rest) = with_tools.invoke("[call]"), with_tools.stream("[call]")
seen = {
    "texts": [[each.content, each.usage_metadata["output_tokens"]] for each in (whole, streamed)],
    "calls": [[[call["name"], call["args"]] for call in each.tool_calls] for each in (asked, sum(rest, first))],
    "after the tools": with_tools.invoke(["[call]", asked, *map(weather.invoke, asked.tool_calls)]).content,
    "structured": [
        model.with_structured_output(Trip, method=method).invoke("Where?").city
        for method in ("json_schema", "function_calling")
    ],
}
print(json.dumps(seen))
