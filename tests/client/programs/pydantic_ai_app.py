"""An agent of pydantic-ai's on both APIs, whole and streamed. It prints what each run gave, as JSON."""

import asyncio
import json
import os
import sys

from pydantic_ai import Agent

url, key = sys.argv[1:]
os.environ |= {"OPENAI_BASE_URL": url, "OPENAI_API_KEY": key}
os.environ |= {"ANTHROPIC_BASE_URL": url.removesuffix("/v1"), "ANTHROPIC_API_KEY": key}


async def run(model):
    agent, cities = Agent(model, instructions="Use the tool."), []

    @agent.tool_plain
    def weather(city: str) -> str:
        """Today's weather in a city."""
        cities.append(city)
        return "Rain. [greet]"

    whole = await agent.run("[call]")
    async with agent.run_stream("[call]", message_history=whole.all_messages()) as stream:
        texts = [whole.output, await stream.get_output()]
    return {"texts": texts, "calls": len(cities), "id": whole.response.provider_response_id.partition("_")[0]}


print(json.dumps([asyncio.run(run(model)) for model in ("openai:scripted", "anthropic:scripted")]))
