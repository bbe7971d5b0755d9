"""/v1/responses on the wire. Every response and event is validated against the openai client's own types."""

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.support import dialects
from tests.support.dialects import AUTHORIZED, CITY, RESPONSES, post
from tests.support.scripted import CALLS, KEY, MARKUP, THOUGHT
from tests.support.servers import Processes, wait_for

EVENT = pydantic.TypeAdapter(ResponseStreamEvent)
WEATHER = {"type": "function", "name": "weather", "parameters": CITY}
GREETING = "Hello there, friend."
ENDLESS = {"input": "[forever]", "background": True}


@pytest.fixture(scope="module")
def client(scripted_server):
    return scripted_server.openai.with_options(api_key=KEY)


def whole(front, **body):
    reply = post(front, RESPONSES, body)
    Response.model_validate(reply, strict=True)
    return reply


def streamed(front, **body):
    """The final response, once the events are seen to be valid, in order, and to add up to it."""
    events = dialects.stream(front, RESPONSES, body)
    assert [EVENT.validate_python(event, strict=True).sequence_number for event in events] == list(range(len(events)))
    created, in_progress, *middle, last = events
    assert [created["type"], in_progress["type"]] == ["response.created", "response.in_progress"]
    assert last["type"] == f"response.{last['response']['status']}"
    done, added, text = [], None, ""
    for event in middle:
        assert event["output_index"] == len(done)
        if event["type"] == "response.output_item.added":
            assert added is None
            added, text = event["item"], ""
        elif event["type"] == "response.output_item.done":
            assert event["item"]["id"] == added["id"] and text == text_of(event["item"])
            done, added = [*done, event["item"]], None
        else:
            assert event["item_id"] == added["id"]
            text += event.get("delta", "")
    assert done == last["response"]["output"] and created["response"]["id"] == last["response"]["id"]
    return last["response"]


def text_of(item):
    if item["type"] == "tool_search_call":
        return ""
    return item["content"][0]["text"] if "content" in item else item.get("arguments", item.get("input"))


def summary(response):
    return [(item["type"], text_of(item)) for item in response["output"]]


either_way = pytest.mark.parametrize("respond", [whole, streamed])


@either_way
def test_reasoning_and_text_are_items_of_their_own(scripted_server, respond):
    response = respond(scripted_server, input="[think]", metadata={"a": "b"}, instructions="Be brief.")
    assert summary(response) == [("reasoning", THOUGHT), ("message", MARKUP)]
    assert (response["status"], response["model"], response["metadata"]) == ("completed", "scripted", {"a": "b"})
    usage = response["usage"]
    assert (usage["output_tokens"], usage["output_tokens_details"]["reasoning_tokens"]) == (5, 1)
    counted = post(scripted_server, f"{RESPONSES}/input_tokens", {"input": "[think]", "instructions": "Be brief."})
    assert counted["input_tokens"] == usage["input_tokens"] == usage["total_tokens"] - 5


@either_way
def test_each_call_is_an_item_and_one_that_is_cut_short_says_so(scripted_server, respond):
    tools = [WEATHER, {"type": "web_search", "external_web_access": False}]
    response = respond(scripted_server, input="[call]", tools=tools)
    assert [(item["name"], item["arguments"]) for item in response["output"]] == [
        (name, f'{{"city": "{arguments["city"]}"}}') for name, arguments in CALLS
    ]
    assert len({item[name] for item in response["output"] for name in ("id", "call_id")}) == 4
    assert response["tools"] == [WEATHER]
    assert len(respond(scripted_server, input="[call]", tools=tools, parallel_tool_calls=False)["output"]) == 1
    cut = respond(scripted_server, input="[call]", tools=tools, max_output_tokens=4)
    assert [item["status"] for item in cut["output"]] == ["completed", "incomplete"]
    assert (cut["status"], cut["incomplete_details"]) == ("incomplete", {"reason": "max_output_tokens"})


@either_way
def test_a_call_comes_back_under_its_namespace_and_its_kind(scripted_server, respond):
    digits = {
        "type": "custom",
        "name": "dial",
        "format": {"type": "grammar", "syntax": "regex", "definition": r'"\d\n'},
    }
    tools = [{"type": "namespace", "name": "phone", "description": "A phone.", "tools": [WEATHER, digits]}]

    def forced(kind, name):
        choice = {"type": kind, "name": name, "namespace": "phone"}
        *_, item = respond(scripted_server, input="Go", tools=tools, tool_choice=choice, temperature=0)["output"]
        assert (item["namespace"], item["name"]) == ("phone", name)
        return item["type"], text_of(item)

    assert forced("function", "weather") == ("function_call", '{"city":""}')
    assert forced("custom", "dial") == ("custom_tool_call", '"0\n')


@either_way
def test_a_custom_tools_lark_grammar_is_enforced(scripted_server, respond):
    def using(grammar):
        form = {"type": "grammar", "syntax": "lark", "definition": grammar}
        return {"input": "Go", "tools": [{"type": "custom", "name": "say", "format": form}], "tool_choice": "required"}

    response = respond(scripted_server, **using('start: "\\"木" LF "\\\\"\n%import common.LF'), temperature=0)
    assert summary(response)[-1] == ("custom_tool_call", '"木\n\\')
    assert summary(respond(scripted_server, input="[greet]", previous_response_id=response["id"]))[0][1] == GREETING
    status, reply = scripted_server.call(RESPONSES, using("start: rest"), AUTHORIZED)
    assert (status, reply["error"]["param"]) == (400, "tools[0].format.definition")


@either_way
def test_a_clients_tool_search_is_called_and_what_it_finds_can_be_called(scripted_server, respond):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    body = {"tools": [search, WEATHER | {"defer_loading": True}], "tool_choice": "required", "temperature": 0}
    first = respond(scripted_server, input="Go", **body)
    *_, call = first["output"]
    assert (call["type"], call["execution"], call["arguments"]) == ("tool_search_call", "client", {"city": ""})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [WEATHER]}
    body["tool_choice"] = {
        "type": "allowed_tools",
        "mode": "required",
        "tools": [{"type": "function", "name": "weather"}],
    }
    second = respond(scripted_server, input=[found], previous_response_id=first["id"], **body)
    assert second["output"][-1]["name"] == "weather"


@either_way
def test_text_format_is_enforced_and_logprobs_are_given(scripted_server, respond):
    form = {"type": "json_schema", "name": "place", "schema": CITY, "strict": True}
    assert summary(respond(scripted_server, input="Go", text={"format": form}, temperature=0)) == [
        ("message", '{"city":""}')
    ]
    scored = respond(scripted_server, input="[greet]", include=["message.output_text.logprobs"], top_logprobs=2)
    logprobs = scored["output"][0]["content"][0]["logprobs"]
    assert [each["token"] for each in logprobs] == ["Hello", " there", ", friend.", "</s>"]
    assert {len(each["top_logprobs"]) for each in logprobs} == {2}


def test_the_clients_stream_helper_completes_a_tool_loop(client):
    history, texts = [{"role": "user", "content": "[call]"}], []
    for _ in range(2):
        with client.responses.stream(model="scripted", input=history, tools=[WEATHER]) as stream:
            texts += [event.delta for event in stream if event.type == "response.output_text.delta"]
            response = stream.get_final_response()
        history += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            history.append({"type": "function_call_output", "call_id": call.call_id, "output": "Rain. [greet]"})
    assert len(history) == 6 and response.output_text == "".join(texts) == GREETING


def test_a_conversation_is_the_same_by_its_items_their_ids_or_the_previous_response(scripted_server):
    def length(**body):
        return whole(scripted_server, **body)["usage"]["input_tokens"]

    hello, again = ({"role": "user", "content": text} for text in ("[think]", "[greet]"))
    first = streamed(scripted_server, input=[hello], instructions="Not inherited.")
    second = whole(scripted_server, input=[again], previous_response_id=first["id"])
    assert summary(second) == [("message", GREETING)]
    assert second["usage"]["input_tokens"] == length(input=[hello, *first["output"], again])
    assert second["usage"]["input_tokens"] == length(input=[hello, *({"id": i["id"]} for i in first["output"]), again])
    assert length(input="More", previous_response_id=second["id"]) == length(
        input=[hello, *first["output"], again, *second["output"], {"role": "user", "content": "More"}]
    )
    assert scripted_server.call(f"{RESPONSES}/{first['id']}", None, AUTHORIZED) == (200, first)


def test_a_response_that_is_deleted_or_not_stored_has_gone(client):
    unstored, deleted = (client.responses.create(input="[greet]", store=store) for store in (False, True))
    later = client.responses.create(input="[greet]", previous_response_id=deleted.id)
    client.responses.delete(deleted.id)
    assert client.responses.create(input="[greet]", previous_response_id=later.id).output_text == GREETING
    for gone in (unstored, deleted):
        with pytest.raises(openai.NotFoundError, match="is not stored here") as refusal:
            client.responses.create(input="Hi", previous_response_id=gone.id)
        assert (refusal.value.code, refusal.value.param) == ("previous_response_not_found", "previous_response_id")
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(gone.id)


def test_a_repeated_request_id_replaces_no_response(client):
    ids = {client.responses.create(input="[greet]", extra_headers={"X-Request-Id": "a"}).id for _ in range(2)}
    assert len(ids) == 2


def test_a_response_in_the_background_is_polled_followed_and_cancelled(client, scripted_server):
    started = client.responses.create(input="[greet]", background=True)
    wait_for(lambda: client.responses.retrieve(started.id).status == "completed", "the response")
    assert client.responses.retrieve(started.id).output_text == GREETING

    with client.responses.create(**ENDLESS, stream=True) as stream:
        id = next(stream).response.id
    with client.responses.retrieve(id, stream=True, starting_after=3) as stream:
        assert next(stream).sequence_number == 4
        with pytest.raises(openai.BadRequestError, match="still running"):
            client.responses.create(input="Hi", previous_response_id=id)
        assert client.responses.cancel(id).status == "cancelled"
        *_, last = stream
    assert last.response.status == "cancelled"
    replayed = client.responses.retrieve(id, stream=True)
    assert [event.sequence_number for event in replayed] == list(range(last.sequence_number + 1))
    wait_for(lambda: not any(each["answers"] for each in post(scripted_server, "/status", None)["workers"]), "idleness")


def test_a_failure_in_a_stream_is_its_last_event(scripted_server):
    *_, last = dialects.stream(scripted_server, RESPONSES, {"input": "[forever]", "timeout": 0.2})
    failed = EVENT.validate_python(last, strict=True)
    assert failed.type == "response.failed" and failed.response.error.message.startswith("timeout: ")


def test_a_full_context_has_the_code_that_codex_compacts_on(tiny_server):
    for length in (52, 100, 100_000):  # It fills the context, passes it, or is too long to be counted.
        status, reply = tiny_server.call(RESPONSES, {"input": "a" * (length - 5)})
        assert (status, reply["error"]["code"], reply["error"]["param"]) == (400, "context_length_exceeded", "input")
        *_, last = dialects.stream(tiny_server, RESPONSES, {"input": "a" * (length - 5)})
        assert (last["type"], last["response"]["error"]) == ("response.failed", reply["error"])
    response = whole(tiny_server, input="Hi", max_output_tokens=32000, ignore_eos=True)
    assert (response["status"], response["usage"]["total_tokens"]) == ("incomplete", 64)


def test_truncation_drops_the_oldest_turns_and_keeps_the_instructions(tiny_server):
    def answer(turns, **more):
        response = whole(tiny_server, input=turns, instructions="Go", max_output_tokens=8, temperature=0, **more)
        return summary(response), response["usage"]["input_tokens"]

    turns = [{"role": "user", "content": f"turn {number:2}"} for number in range(20)]
    assert answer(turns, truncation="auto") == answer(turns[-2:]) == answer(turns[-2:], truncation="auto")


def test_the_store_is_bounded_and_keeps_api_keys_apart(tiny, tiny_tokenizer):
    with Processes() as processes:
        flags = ["--response-store-size=8K", "--api-key", KEY, "other"]
        front = processes.router(tiny_tokenizer, processes.service("worker", tiny).address, flags=flags)
        front.await_health(200)
        ids = [whole(front, input="Hi", max_output_tokens=1)["id"] for _ in range(8)]
        assert [front.call(f"{RESPONSES}/{id}", None, AUTHORIZED)[0] for id in (ids[0], ids[-1])] == [404, 200]

        own, other = whole(front, input="Hi", max_output_tokens=1), {"Authorization": "Bearer other"}
        for path, body in (
            (f"{RESPONSES}/{own['id']}", None),
            (f"{RESPONSES}/{own['id']}/cancel", {}),
            (RESPONSES, {"input": "Hi", "max_output_tokens": 1, "previous_response_id": own["id"]}),
            (RESPONSES, {"input": [{"id": own["output"][0]["id"]}], "max_output_tokens": 1}),
        ):
            statuses = [front.call(path, body, headers)[0] for headers in (other, {"X-Api-Key": KEY}, {})]
            assert statuses == [404, 200, 401]


@pytest.mark.parametrize(
    ("change", "param", "cause"),
    [
        ({"input": None}, "input", "missing"),
        ({"input": []}, "input", "empty"),
        ({"input": [3]}, "input[0]", "JSON object"),
        ({"input": [{"content": "a"}]}, "input[0].role", "missing"),
        ({"input": [{"type": "shell_call"}]}, "input[0].type", "'function_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input[0].content[0].type", "input_text"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}]},
            "input[0]",
            "no images",
        ),
        ({"tools": [{"type": "mcp"}]}, "tools[0].type", "'function'"),
        ({"tools": [WEATHER, WEATHER]}, "tools[1].name", "also called"),
        ({"tools": [{"type": "web_search"}, WEATHER | {"name": "a<"}]}, "tools[1].name", "letters"),
        ({"tool_choice": {"type": "function", "name": "f"}}, "tool_choice.name", "not among"),
        ({"tool_choice": "any"}, "tool_choice", "'required'"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format.schema", "enforced"),
        ({"max_output_tokens": 0}, "max_output_tokens", "at least 1"),
        ({"background": True, "store": False}, "background", "store"),
        ({"system": "a"}, "system", "use instructions"),
        ({"messages": [{"role": "user", "content": "a"}]}, "messages", "use input"),
        ({"response_format": {"type": "json_object"}}, "response_format", "use text.format"),
        ({"input": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}, "input[0].tool_calls", "function_call"),
        ({"conversation": "a"}, "conversation", "does not support"),
    ],
)
def test_a_refusal_names_the_field_as_the_client_wrote_it(scripted_server, change, param, cause):
    status, reply = scripted_server.call(RESPONSES, {"input": "Hi", "stream": True} | change, AUTHORIZED)
    assert (status, reply["error"]["param"]) == (400, param) and cause in reply["error"]["message"], reply
