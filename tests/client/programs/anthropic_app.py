"""An application of the anthropic SDK's. It prints what each kind of call gave, as JSON."""

import json
import sys

import anthropic
import pydantic
from anthropic.types import Message, RawMessageStreamEvent

client = anthropic.Anthropic(base_url=sys.argv[1].removesuffix("/v1"), api_key=sys.argv[2])
settings, cities = {"model": "scripted", "max_tokens": 100}, []


@anthropic.beta_tool
def weather(city: str) -> str:
    """Today's weather in a city."""
    cities.append(city)
    return "Rain. [greet]"


def saying(text):
    return {"messages": [{"role": "user", "content": text}], "tools": [weather.to_dict()]}


def tool_loop():
    request = saying("[call]")
    while True:
        with client.messages.stream(**settings, **request) as stream:
            text, message = "".join(stream.text_stream), stream.get_final_message()
        if message.stop_reason != "tool_use":
            return text
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": weather.call(block.input)}
            for block in message.content
        ]
        request["messages"] += {"role": "assistant", "content": message.content}, {"role": "user", "content": results}


def kinds_of_valid_events():
    """The SDK itself builds its objects without validating them."""
    kinds, adapter = set(), pydantic.TypeAdapter(RawMessageStreamEvent)
    for text in ("[think]", "[call]", "[forever]", "Hi"):
        Message.model_validate_json(
            client.messages.with_raw_response.create(**settings, **saying(text)).read(), strict=True
        )
        with client.messages.with_streaming_response.create(**settings, **saying(text), stream=True) as response:
            for line in response.iter_lines():
                if line.startswith("data: "):
                    event = adapter.validate_json(line.removeprefix("data: "), strict=True)
                    kinds.add(event.delta.type if event.type == "content_block_delta" else event.type)
    return sorted(kinds)


runner = client.beta.messages.tool_runner(**settings, messages=saying("[call]")["messages"], tools=[weather])
greeted = client.messages.create(**settings, **saying("[greet]")).usage
seen = {
    "texts": [tool_loop(), runner.until_done().content[0].text],
    "cities": cities,
    "events": kinds_of_valid_events(),
    "lengths": [
        client.messages.count_tokens(model="scripted", **saying("[greet]")).input_tokens,
        greeted.input_tokens + greeted.cache_read_input_tokens,
    ],
}
print(json.dumps(seen))
