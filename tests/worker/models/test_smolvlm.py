"""The real SmolVLM-256M-Instruct, through `tokenyard serve`. Each picture is one slice, which takes seconds."""

import re

import pytest
import torch

from tests.support.image_models import SMOLVLM, load_image_oracle, load_smolvlm_processor
from tests.support.pictures import openai_turn, shape
from tests.support.published import published
from tests.support.servers import Processes

pytestmark = pytest.mark.slow

QUESTION = "What colour and what shape is this?"


@pytest.fixture(scope="module")
def folder():
    return published(SMOLVLM, ("model.safetensors", "tokenizer.json", "chat_template.json"))


@pytest.fixture(scope="module")
def ask(folder):
    def ask(picture, question=QUESTION):
        options = {"temperature": 0, "max_tokens": 16, "logprobs": True, "extra_body": {"return_token_ids": True}}
        return front.openai.chat.completions.create(model="smol", messages=[openai_turn(picture, question)], **options)

    with Processes() as processes:
        one_slice = '--mm-processor-kwargs={"do_image_splitting": false}'
        front = processes.serve(folder, "--served-model-name=smol", "--max-model-len=256", one_slice)
        yield ask


@pytest.mark.parametrize(("kind", "colour"), [("circle", "red"), ("square", "blue")])
def test_it_names_a_drawings_colour_and_shape(ask, kind, colour):
    for question, expected in (("What colour is the shape?", colour), ("What shape is this?", kind)):
        said = ask(shape(kind, colour), question).choices[0].message.content.lower()
        named = {"circle", "square", "red", "blue"} & set(re.findall(r"\w+", said))
        assert {expected} <= named <= {kind, colour}


@torch.no_grad()
def test_logprobs_match_transformers_in_float32(folder, ask):
    reply, processor = ask(picture := shape("circle", "red")), load_smolvlm_processor(folder, do_image_splitting=False)
    chat = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    inputs, tokens = processor(text=text, images=[picture], return_tensors="pt"), reply.choices[0].token_ids
    assert reply.usage.prompt_tokens == inputs["input_ids"].shape[1]
    ids = torch.cat([inputs["input_ids"], torch.tensor([tokens[:-1]])], 1)
    logits = load_image_oracle(folder)(ids, pixel_values=inputs["pixel_values"], logits_to_keep=len(tokens)).logits[0]
    assert logits.argmax(-1).tolist() == tokens
    ours = torch.tensor([each.logprob for each in reply.choices[0].logprobs.content])
    error = (logits.log_softmax(-1).amax(-1) - ours).abs().max().item()
    print(f"worst logprob error: {error:.5f}, over {reply.choices[0].message.content!r}")
    assert error < 0.02
