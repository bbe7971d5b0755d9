"""Conversations as agent frameworks write them. Each text is a word that nothing else in a prompt holds."""

import json
import re

from hypothesis import strategies as st

_SCHEMA = {"type": "object", "properties": {"wordcity": {"type": "string", "description": "Where."}}}
TOOLS = [
    {"name": "wordlook", "description": "worddoes", "parameters": json.dumps(_SCHEMA | {"required": ["wordcity"]})}
]
_UNION = {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}], "default": None}
ODD_TOOLS = [
    {"name": "wordping"},
    {"name": "wordserver.look/up", "parameters": json.dumps({"type": "object"})},
    {
        "name": "wordlook",
        "parameters": json.dumps(
            {"$defs": {"Place": _SCHEMA}, "type": "object", "properties": {"wordplace": _UNION, "b": True}}
        ),
    },
]
_ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant"}

HISTORIES = {
    "a greeting": "u",
    "a chat": "s u a u",
    "a developer": "d u",
    "several system turns": "s s d u",
    "a late system turn": "s u a s u",
    "only a system turn": "s",
    "the assistant first": "s a u",
    "neighbours of one role": "u u a a u",
    "an empty answer": "u empty u",
    "only reasoning": "u thought u",
    "a call": "s u call r",
    "two rounds": "u call r call r a u call r",
    "two calls at once": "u calls r r a u",
    "text beside a call": "u text+call r a u",
    "a call cut short": "u cut r",
    "a call cut short, with no result": "u cut u",
    "a result missing": "u calls r u",
    "a trimmed history": "s r a u",
    "a user after a result": "u call r u",
    "a system turn after each result": "s u call r s call r s",
    "no user at all": "s call r",
}
_STEPS = ["s", "d", "u", "a", "empty", "thought", "r", "call", "call r", "calls r r", "text+call r", "cut", "cut r"]
ANY_HISTORY = st.tuples(st.lists(st.sampled_from(_STEPS), max_size=7), st.sampled_from(["u", "call r"])).map(
    lambda pair: " ".join([*pair[0], pair[1]])
)


def messages_of(history):
    messages, unanswered = [], []
    for number, step in enumerate(history.split()):
        word = f"word{number}x"
        if step in _ROLES:
            message = {"role": _ROLES[step], "content": word}
        elif step == "r":
            message = {"role": "tool", "content": word, "tool_call_id": unanswered.pop(0) if unanswered else "gone"}
        elif step in ("empty", "thought"):
            message = {"role": "assistant", "reasoning": "Let me see." * (step == "thought")}
        else:
            arguments = [json.dumps({"wordcity": word + letter}) for letter in ("ab" if step == "calls" else "a")]
            calls = [
                {"id": f"call_{number}_{place}", "name": "wordlook", "arguments": text[:-2] if step == "cut" else text}
                for place, text in enumerate(arguments)
            ]
            unanswered = [call["id"] for call in calls]
            message = {"role": "assistant", "content": f"{word}t" * (step == "text+call"), "tool_calls": calls}
        messages.append(message)
    return messages


def words_in(value):
    return set(re.findall(r"word\d+x[abt]?|word(?:look|city|does|ping|server|place)", json.dumps(value)))
