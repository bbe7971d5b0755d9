"""The requests of the fault run, and their answers in a form that can be compared."""

import itertools
import random
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tests.support.parsed_answers import closed
from tests.support.servers import Front
from tokenyard.client import Client

_APIS = ("stream", "whole", "grpc")
_KINDS = ("text", "text", "choices", "schema", "tool")
_SCHEMA = closed(name={"type": "string", "pattern": "^[a-z]{40,120}$"}, rank={"enum": [1, 2, 3]})
_TOOLS = [{"type": "function", "function": {"name": "note", "parameters": _SCHEMA}}]


class Request(NamedTuple):
    api: str
    kind: str
    prompt: str
    sampling: dict[str, Any]


@dataclass
class Choice:
    text: str = ""  # With the calls' arguments.
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: str = ""
    # The choices of a whole response name theirs together.
    fingerprints: list[str] = field(default_factory=list, compare=False)


def random_requests(rng: random.Random, count: int) -> list[Request]:
    shapes = itertools.islice(zip(itertools.cycle(_APIS), itertools.cycle(_KINDS)), count)
    return [_random_request(rng, *shape) for shape in shapes]


def _random_request(rng: random.Random, api: str, kind: str) -> Request:
    sampling = {
        "max_tokens": rng.randint(50, 300),
        "seed": rng.randrange(1000),
        "temperature": rng.choice([0, 0.7, 1.2]),
        "frequency_penalty": rng.choice([0, 0.6]),
        "repetition_penalty": rng.choice([1, 1.2]),
        "stop": rng.choice([[], ["Q"], [f"{letter}never" for letter in "abcdefghijklm"]]),
        "ignore_eos": rng.random() < 0.8,
    }
    if kind == "tool":
        sampling |= {"tools": _TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    prompt = rng.choice(["Oak and ash. ", "Élan, 木. "]) * rng.randint(1, 12)
    return Request(api, kind, prompt, sampling | rng.choice([{}, {"logprobs": 1}]))


def ask(front: Front, client: Client, request: Request) -> list[Choice]:
    messages, n = [{"role": "user", "content": request.prompt}], 3 if request.kind == "choices" else 1
    if request.api != "grpc":
        return _ask_over_http(front, request, {"messages": messages, "n": n})
    schema = _SCHEMA if request.kind == "schema" else None
    return [
        Choice(
            answer.text + "".join(call.arguments for call in answer.tool_calls),
            list(answer.token_ids),
            [entry.chosen.logprob for entry in answer.logprobs],
            answer.finish_reason,
            [answer.fingerprint],
        )
        for answer in client.sample(messages, n, json_schema=schema, **request.sampling)
    ]


def _ask_over_http(front: Front, request: Request, body: dict[str, Any]) -> list[Choice]:
    body |= request.sampling | {"stream": request.api == "stream", "return_token_ids": True}
    body |= {"guided_json": _SCHEMA} if request.kind == "schema" else {}
    status, reply = front.call("/v1/chat/completions", body)
    choices = defaultdict[int, Choice](Choice)
    for chunk in reply if isinstance(reply, list) else [reply]:
        if status != 200 or "error" in chunk:
            raise RuntimeError(chunk["error"]["message"])
        for given in chunk["choices"]:
            choice, said = choices[given["index"]], given.get("message") or given["delta"]
            choice.text += said.get("content") or ""
            choice.text += "".join(call["function"]["arguments"] for call in said.get("tool_calls", ()))
            choice.token_ids += given["token_ids"]
            choice.logprobs += [entry["logprob"] for entry in (given["logprobs"] or {}).get("content", ())]
            if given["finish_reason"]:
                choice.finish_reason, choice.fingerprints = (
                    given["finish_reason"],
                    chunk["system_fingerprint"].split("+"),
                )
    return [choices[index] for index in sorted(choices)]
