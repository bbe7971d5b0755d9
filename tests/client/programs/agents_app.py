"""An agent of OpenAI's Agents SDK, whole and streamed. It prints what each run gave, as JSON."""

import asyncio
import json
import os
import sys

from agents import Agent, Runner, function_tool, set_tracing_disabled

os.environ |= {"OPENAI_BASE_URL": sys.argv[1], "OPENAI_API_KEY": sys.argv[2]}
set_tracing_disabled(True)
cities = []


@function_tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    cities.append(city)
    return "Rain. [greet]"


async def main():
    agent = Agent(name="Forecaster", instructions="Use the tool.", model="scripted", tools=[weather])
    whole = await Runner.run(agent, "[call]")
    streamed = Runner.run_streamed(agent, "[call]")
    async for _ in streamed.stream_events():
        pass
    chained = await Runner.run(agent, "[call]", previous_response_id=whole.last_response_id)
    print(json.dumps({"texts": [each.final_output for each in (whole, streamed, chained)], "calls": len(cities)}))


asyncio.run(main())
