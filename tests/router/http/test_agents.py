"""What coding agents need of the dialects, under Qwen's published templates: one prompt, and the prefix cache."""

import base64
import contextlib
import functools
import itertools
import json
import types
import uuid

import pytest

from tests.support import rigged
from tests.support.dialects import CITY, MESSAGES, RESPONSES, post
from tests.support.image_models import write_idefics3
from tests.support.pictures import noise, saved
from tests.support.servers import Processes
from tests.support.templates import published_templates
from tokenyard.protocol.inference_pb2 import GenerateRequest
from tokenyard.router.http.anthropic.requests import parse_messages
from tokenyard.router.http.reading.ignored import IgnoredFields
from tokenyard.router.http.responses.requests import parse_body, translate

CHAT = "/v1/chat/completions"
# The tiny model's first ids are the visible ASCII characters, so equal texts mean equal tokens.
SAMPLING = {"seed": 7, "temperature": 1, "allowed_token_ids": list(range(94)), "thinking_token_budget": 10}
TOOL = {"name": "weather", "description": "Today's weather."}
CALL = {"id": "a", "name": "weather", "arguments": '{"city": "Oslo"}'}


@pytest.fixture(scope="module")
def fleet(long_model, tmp_path_factory):
    """Starts routers. Qwen3's template writes a late system message, and Qwen3.6's raises an error on one."""
    with Processes() as processes:

        def worker():
            flags = ("--cpu-threads=1", "--max-model-len=16K")
            return processes.service("worker", long_model, *flags, program=rigged.PROGRAM)

        @functools.cache
        def tokenizer(template):
            (path := tmp_path_factory.mktemp("template") / "chat.jinja").write_text(published_templates()[template])
            flags = "--reasoning-parser=qwen3 --enable-auto-tool-choice --tool-call-parser=hermes"
            return processes.service("tokenizer", long_model, f"--chat-template={path}", *flags.split())

        def router(template, *workers):
            front = processes.router(tokenizer(template).address, *(each.address for each in workers))
            front.await_peers(len(workers))
            front.await_health(200)
            return front

        lasting = worker()
        shared = functools.cache(lambda template: router(template, lasting))
        yield types.SimpleNamespace(worker=worker, router=router, of=shared)


def text(words, kind="text"):
    return {"type": kind, "text": words}


def as_chat(length):
    call = {"id": "a", "function": {"name": "weather", "arguments": CALL["arguments"]}}
    messages = [
        {"role": "system", "content": "Be brief.\nBe kind."},
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "reasoning": "Ask.", "content": "A moment.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "Rain"},
    ]
    return {"messages": messages, "tools": [{"function": TOOL | {"parameters": CITY}}], "max_tokens": length} | SAMPLING


def as_responses(length):
    items = [
        {"role": "developer", "content": [text("Be brief.", "input_text"), text("Be kind.", "input_text")]},
        {"role": "user", "content": "Oslo?"},
        {"type": "reasoning", "summary": [], "content": [text("Ask.", "reasoning_text")]},
        {"type": "message", "role": "assistant", "content": [text("A moment.", "output_text")]},
        {"type": "function_call", "call_id": "a", "name": "weather", "arguments": CALL["arguments"]},
        {"type": "function_call_output", "call_id": "a", "output": "Rain"},
    ]
    tools = [TOOL | {"type": "function", "parameters": CITY}]
    return {"input": items, "tools": tools, "max_output_tokens": length} | SAMPLING


def as_messages(length):
    use = {"type": "tool_use", "id": "a", "name": "weather", "input": {"city": "Oslo"}}
    messages = [
        {"role": "user", "content": "Oslo?"},
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "Ask."}, text("A moment."), use]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [text("Rain")]}]},
    ]
    system, tools = [text("Be brief."), text("Be kind.")], [TOOL | {"input_schema": CITY}]
    return {"system": system, "messages": messages, "tools": tools, "max_tokens": length} | SAMPLING


def as_grpc(length):
    messages = as_chat(length)["messages"]
    messages[2]["tool_calls"] = [CALL]
    chat = {"tools": [TOOL | {"parameters": json.dumps(CITY)}]}
    return GenerateRequest(messages=messages, chat=chat, sampling=SAMPLING | {"max_tokens": length})


def texts_of(front, dialect, length):
    """Yield the reasoning and the text of the same conversation's answer, as they are streamed."""
    if dialect == "grpc":
        yield from (each.reasoning + each.text for each in front.grpc.Generate(as_grpc(length)))
        return
    body = {CHAT: as_chat, RESPONSES: as_responses, MESSAGES: as_messages}[dialect](length)
    with contextlib.closing(front.send(dialect, body | {"stream": True})) as connection:
        for line in connection.getresponse():
            match json.loads(line[6:]) if line.startswith(b"data: {") else None:
                case {"choices": [{"delta": delta}]}:
                    yield delta.get("reasoning") or delta.get("content")
                case {"delta": str(words) | {"thinking": words} | {"text": words}}:
                    yield words


@pytest.mark.slow
def test_every_dialect_gives_the_same_tokens_also_across_a_killed_worker(fleet):
    plain, dialect_names, length = fleet.of("qwen3_6"), ["grpc", CHAT, RESPONSES, MESSAGES], 600
    expected = "".join(texts_of(plain, "grpc", length))
    assert len(expected) == length - len("</think>") and len(set(expected)) > 20
    counts = [
        post(plain, "/tokenize", as_chat(1))["count"],
        post(plain, f"{RESPONSES}/input_tokens", as_responses(1))["input_tokens"],
        post(plain, f"{MESSAGES}/count_tokens", as_messages(1))["input_tokens"],
    ]
    assert len(set(counts)) == 1

    front = fleet.router("qwen3_6", doomed := fleet.worker())
    streams = [texts_of(front, name, length) for name in dialect_names]
    starts = [next(filter(None, stream)) for stream in streams]
    doomed.popen.kill()
    doomed.wait()
    doomed.again()
    assert [start + "".join(stream) for start, stream in zip(starts, streams, strict=True)] == [expected] * 4
    assert front.metric("tokenyard_requests_moved_total") == 4


def claude_code(history, turn, user_speaks):
    """A billing line that is new each time, system messages among the turns, and a tool that is loaded midway."""
    if user_speaks:
        history.append({"role": "user", "content": [text("<system-reminder>Be exact.</system-reminder>"), text("Go")]})
    else:
        use = {"type": "tool_use", "id": f"call{turn}", "name": "weather", "input": {"city": f"Town {turn}"}}
        history[-1]["content"].append(use)
        found = [{"type": "tool_reference", "tool_name": "tides"}] if turn == 5 else "Rain. " * 10
        history.append(
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": use["id"], "content": found}]}
        )
    if turn % 3 != 1:
        history.append({"role": "system", "content": [text(f"Reminder {turn}.") | {"cache_control": {}}]})
    body = {
        "system": [text(f"x-anthropic-billing-header: cch={uuid.uuid4().hex};"), text("You write code. " * 20)],
        "messages": history,
        "tools": [TOOL | {"input_schema": CITY}, {"name": "tides", "input_schema": CITY, "defer_loading": True}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "metadata": {"user_id": uuid.uuid4().hex},
        "max_tokens": 20,
    }
    message = yield MESSAGES, body
    history.append({"role": "assistant", "content": message["content"]})
    cached = message["usage"]["cache_read_input_tokens"]
    yield message["usage"]["input_tokens"] + cached, cached


def codex(history, turn, user_speaks):
    """Several developer messages, some of them late, a namespace, and a tool that is found midway."""
    if turn == 0:
        history.append({"role": "developer", "content": [text("The sandbox is read-only.", "input_text")]})
    if user_speaks:
        history.append({"role": "developer", "content": [text(f"The permissions of turn {turn}.", "input_text")]})
        history.append({"role": "user", "content": [text("Go", "input_text")]})
    elif turn == 5:
        history.append({"type": "tool_search_call", "call_id": "search", "arguments": {"city": "Sea"}})
        history.append(
            {"type": "tool_search_output", "call_id": "search", "tools": [{"type": "function", "name": "tides"}]}
        )
    else:
        call = {"call_id": f"call{turn}", "namespace": "sky", "name": "weather"}
        history.append(call | {"type": "function_call", "arguments": CALL["arguments"]})
        history.append({"type": "function_call_output", "call_id": call["call_id"], "output": "Rain. " * 10})
    if turn == 7:
        history.append({"role": "developer", "content": [text("The user has approved a command.", "input_text")]})
    body = {
        "instructions": "You write code. " * 20,
        "input": history,
        "tools": [
            {"type": "namespace", "name": "sky", "tools": [TOOL | {"type": "function", "parameters": CITY}]},
            {"type": "tool_search", "execution": "client", "parameters": CITY},
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"effort": "medium", "summary": "auto"},
        "include": ["reasoning.encrypted_content"],
        "store": False,
        "client_metadata": {"turn_id": uuid.uuid4().hex},
        "max_output_tokens": 20,
    }
    response = yield RESPONSES, body
    history += response["output"]
    yield response["usage"]["input_tokens"], response["usage"]["input_tokens_details"]["cached_tokens"]


def converse(front, agent, users_turns, **more):
    """For each of ten turns, the prompt's length and how much of it was cached."""
    history, salt = [], uuid.uuid4().hex
    for turn in range(10):
        path, body = next(steps := agent(history, turn, turn in users_turns))
        yield steps.send(post(front, path, body | SAMPLING | {"cache_salt": salt} | more))


@pytest.mark.parametrize("agent", [claude_code, codex])
@pytest.mark.parametrize(
    ("template", "users_turns", "variables"),
    [
        ("qwen3", [0, 4, 8], {}),
        ("qwen3_6", [0], {}),
        ("qwen3_6", range(10), {}),
        ("qwen3_6", [0, 4, 8], {"preserve_thinking": True}),
    ],
    ids=["without reasoning", "one task", "no tools", "reasoning that is kept"],
)
def test_each_of_ten_turns_finds_the_prompt_before_it_in_the_cache(fleet, agent, template, users_turns, variables):
    turns = list(converse(fleet.of(template), agent, users_turns, chat_template_kwargs=variables))
    assert turns[0][1] == 0
    for (earlier, _), (length, cached) in itertools.pairwise(turns):
        assert length > earlier and cached > 0.95 * earlier, turns


@pytest.mark.parametrize("agent", [claude_code, codex])
def test_a_template_that_drops_reasoning_loses_only_the_turns_since_the_users_last(fleet, agent):
    lengths, cached = zip(*converse(fleet.of("qwen3_6"), agent, [0, 4, 8]), strict=True)
    for turn in range(1, 10):
        assert cached[turn] > 0.95 * lengths[turn - 4 if turn in (4, 8) else turn - 1], (lengths, cached)


@pytest.mark.slow
def test_an_image_gets_the_same_answer_in_every_dialect(processes, tmp_path):
    write_idefics3(tmp_path)
    front = processes.serve(tmp_path)

    def answers(seed):
        data = base64.b64encode(saved(noise(40, 30, seed))).decode()
        linked = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
        inline = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        first, second = ([{"role": "user", "content": [image, text("What?")]}] for image in (linked, inline))
        shared = {"temperature": 0, "allowed_token_ids": SAMPLING["allowed_token_ids"]}
        return {
            post(front, CHAT, shared | {"messages": first, "max_tokens": 24})["choices"][0]["message"]["content"],
            post(front, RESPONSES, shared | {"input": first, "max_output_tokens": 24})["output"][0]["content"][0][
                "text"
            ],
            post(front, MESSAGES, shared | {"messages": second, "max_tokens": 24})["content"][0]["text"],
        }

    (one,), (other,) = answers(0), answers(1)
    assert one != other


def messages_of(request):
    return [
        (each.role, each.content or [part.text or part.image_url for part in each.parts]) for each in request.messages
    ]


def test_images_in_results_follow_the_whole_round_as_a_users_turn():
    data, ignored = base64.b64encode(b"image").decode(), IgnoredFields(print)
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    results = [{"type": "tool_result", "tool_use_id": id, "content": [text(id), image]} for id in "ab"]
    body = {"max_tokens": 1, "messages": [{"role": "user", "content": [text("See?"), *results]}]}
    url = f"data:image/*;base64,{data}"
    expected = [("tool", "a"), ("tool", "b"), ("user", [url, url]), ("user", "See?")]
    assert messages_of(parse_messages(body, ignored).request) == expected

    shown = {"type": "input_image", "image_url": url}
    items = [{"type": "function_call_output", "call_id": id, "output": [text(id, "input_text"), shown]} for id in "ab"]
    body = parse_body({"input": [*items, {"role": "user", "content": "See?"}]}, ignored)
    assert messages_of(translate(body, (), {}, ignored).request) == expected


def test_no_text_of_anthropics_blocks_is_lost():
    document = {"type": "document", "title": "Title", "context": "Note", "source": {"type": "text", "data": "Body"}}
    found = {"type": "search_result", "title": "Hit", "source": "Place", "content": [text("Passage")]}
    failed = {"type": "tool_result", "tool_use_id": "a", "content": "No such file", "is_error": True}
    added = {"type": "tool_addition", "tool": {"type": "tool_definition", "definition": TOOL | {"input_schema": {}}}}
    removed = {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}}
    body = {
        "max_tokens": 1,
        "system": "x-anthropic-billing-header: cch=1;\nRules",
        "tools": [{"name": "old", "input_schema": {}}, {"name": "hidden", "input_schema": {}, "defer_loading": True}],
        "messages": [
            {"role": "user", "content": [failed, document, found]},
            {"role": "system", "content": [added, removed]},
        ],
    }
    request = parse_messages(body, IgnoredFields(print)).request
    *said, (_, changes) = messages_of(request)
    assert said == [
        ("system", "Rules"),
        ("tool", "Error:\nNo such file"),
        ("user", "Title\nNote\nBody\nHit (Place)\nPassage"),
    ]
    assert TOOL["description"] in changes and "old is no longer available" in changes
    assert [(tool.name, tool.unlisted) for tool in request.chat.tools] == [("old", False), ("weather", True)]


def test_reasoning_comes_back_in_its_encrypted_content_alone(scripted_server):
    first = post(scripted_server, RESPONSES, {"input": "[think]", "include": ["reasoning.encrypted_content"]})
    thought, ignored = first["output"][0], IgnoredFields(print)
    for packed, expected in ((thought["encrypted_content"], thought["content"][0]["text"]), ("OpenAI's own", "Gist")):
        item = {"type": "reasoning", "encrypted_content": packed, "summary": [text("Gist", "summary_text")]}
        assert (
            translate(parse_body({"input": [item]}, ignored), (), {}, ignored).request.messages[0].reasoning == expected
        )
