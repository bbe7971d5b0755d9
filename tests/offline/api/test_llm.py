"""`LLM`, against a server of the same model, which it must agree with."""

import asyncio
import base64
import gc
import io
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy
import psutil
import pytest
from PIL import Image

from tests.support.scripted import MARKUP, THOUGHT, write_scripted
from tests.support.servers import has_ended, wait_for
from tokenyard import LLM, Client, LoRARequest, SamplingParams, StructuredOutputsParams, TokensPrompt
from tokenyard.offline.api.prompts import list_conversations

IDS_ONLY = {"skip_tokenizer_init": True, "cpu_threads": 1}
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", autouse=True)
def _offline():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="module")
def llm(tiny):
    # Each kind of value: a path, a number, switches, an object, a list, and vLLM's ways to ask for nothing.
    options = {"max_model_len": 64, "enforce_eager": True, "enable_prefix_caching": True, "trust_remote_code": False}
    options |= {"override_generation_config": {"top_k": 1}, "served_model_name": ["a", "b"], "preemption_mode": "swap"}
    with LLM(model=tiny, revision=None, allowed_local_media_path="", hf_token=True, max_num_seqs=2, **options) as llm:
        yield llm


@pytest.fixture(scope="module")
def client(tiny_server):
    with Client(tiny_server.grpc_address) as client:
        yield client


def own_children():
    return set(psutil.Process().children(recursive=True))


def test_generate_answers_every_form_of_prompt_in_order(llm, client):
    ids = client.tokenize("Birch")
    prompts = ["Oak", {"prompt": "Ærø"}, TokensPrompt(prompt_token_ids=numpy.array(ids)), ids, *"abcdefg"]
    params = [SamplingParams(n=2, seed=index, max_tokens=20 - index) for index in range(len(prompts))]
    outputs = llm.generate(prompts, params)
    assert [each.prompt for each in outputs] == ["Oak", "Ærø", None, None, *"abcdefg"]
    assert len({each.request_id for each in outputs}) == len(prompts)
    for output, own in zip(outputs, params, strict=True):
        expected = client.sample(output.prompt or ids, 2, seed=own.seed, max_tokens=own.max_tokens)
        assert output.finished and output.prompt_token_ids == client.tokenize(output.prompt or "Birch")
        assert [(each.index, each.text, each.token_ids, each.finish_reason) for each in output.outputs] == [
            (each.index, each.text, list(each.token_ids), each.finish_reason) for each in expected
        ]
        assert (output.prompt_logprobs, output.outputs[0].logprobs, output.outputs[0].cumulative_logprob) == (None,) * 3
    assert [len(llm.generate(one)) for one in ("Oak", ids, {"prompt": "Oak"}, iter("ab"), [])] == [1, 1, 1, 2, 0]


@pytest.mark.parametrize("method", ["generate", "chat"])
def test_logprobs_have_vllms_shape(llm, client, method):
    prompt, asked = "Oak" if method == "generate" else HELLO, {"seed": 2, "max_tokens": 8, "logprobs": 3}
    (output,) = getattr(llm, method)(prompt, SamplingParams(prompt_logprobs=1, **asked))
    expected, (answer,) = client.generate(prompt, prompt_logprobs=1, **asked), output.outputs
    assert output.prompt_logprobs[0] is None and len(output.prompt_logprobs) == len(output.prompt_token_ids)
    for ours, theirs in zip(
        [*output.prompt_logprobs[1:], *answer.logprobs], [*expected.prompt_logprobs, *expected.logprobs], strict=True
    ):
        assert next(iter(ours)) == theirs.chosen.token_id
        assert {token: (each.logprob, each.decoded_token) for token, each in ours.items()} == {
            each.token_id: (each.logprob, each.token) for each in (theirs.chosen, *theirs.top)
        }
        assert [ours[each.token_id].rank for each in theirs.top] == [1, 2, 3][: len(theirs.top)]
    assert answer.cumulative_logprob == pytest.approx(sum(each.chosen.logprob for each in expected.logprobs))


def test_chat_takes_one_conversation_or_several(llm, client):
    other, greedy = [{"role": "user", "content": [{"type": "text", "text": "Oak"}]}], SamplingParams(temperature=0)
    outputs = llm.chat([HELLO, other], greedy)
    for output, messages in zip(outputs, (HELLO, other), strict=True):
        assert output.outputs[0].text == client.generate(messages, temperature=0, max_tokens=16).text
        assert output.prompt_token_ids == client.tokenize(messages)
    assert outputs[0].prompt == llm.get_tokenizer().apply_chat_template(
        HELLO, tokenize=False, add_generation_prompt=True
    )
    assert llm.chat(HELLO, greedy)[0].outputs == outputs[0].outputs
    begun = [*HELLO, {"role": "assistant", "content": "Well"}]
    assert llm.chat(begun, greedy, continue_final_message=True)[0].prompt.endswith("Well")


def test_the_models_defaults_apply_only_without_sampling_params(llm):
    greedy = llm.generate("Oak", SamplingParams(temperature=0))[0].outputs
    assert llm.generate("Oak")[0].outputs == greedy != llm.generate("Oak", SamplingParams(seed=1))[0].outputs


def test_an_answer_ends_with_the_context_or_as_asked(llm):
    def answer(prompt="Oak", **params):
        return llm.generate(prompt, SamplingParams(temperature=0, ignore_eos=True, **params))[0]

    for most in (None, 1000):
        output = answer(max_tokens=most)
        assert len(output.prompt_token_ids + output.outputs[0].token_ids) == 64
        assert output.outputs[0].finish_reason == "length"
    (stopped,) = answer(stop_token_ids=[first := output.outputs[0].token_ids[0]]).outputs
    assert (stopped.token_ids, stopped.finish_reason, stopped.stop_reason) == ([first], "stop", first)
    for kept, length in ((10, 10), (-1, 48)):
        output = answer("x" * 100, truncate_prompt_tokens=kept)
        assert (len(output.prompt_token_ids), len(output.outputs[0].token_ids)) == (length, 16)
    assert answer(detokenize=False).outputs[0].text == ""
    assert answer(logit_bias={numpy.int64(65): numpy.float32(100)}).outputs[0].token_ids == [65] * 16
    choice = SamplingParams(structured_outputs=StructuredOutputsParams(choice=["yes", "no"]))
    assert llm.generate("Oak", choice)[0].outputs[0].text in ("yes", "no")


@pytest.mark.parametrize(
    ("call", "said"),
    [
        (lambda llm: llm.generate(["Oak", "x" * 100]), r"prompts\[1]: .*maximum context length is 64"),
        (lambda llm: llm.generate("Oak", SamplingParams(top_p=5)), r"prompts\[0]: top_p: it must be above 0"),
        (lambda llm: llm.generate("Oak", SamplingParams(temperature=float("nan"))), "temperature: it must be finite"),
        (lambda llm: llm.generate("Oak", SamplingParams(max_tokens="2")), "max_tokens: give a whole number, not str"),
        (lambda llm: llm.generate("Oak", SamplingParams(best_of=2)), "best_of"),
        (lambda llm: llm.generate("Oak", SamplingParams(logits_processors=[print])), "cannot be sent"),
        (lambda llm: llm.generate("Oak", {"temperature": 0}), "give tokenyard's SamplingParams, not dict"),
        (lambda llm: llm.generate("Oak", [SamplingParams()] * 2), "2 entries, for 1 prompt$"),
        (lambda llm: llm.generate("Oak", lora_request=LoRARequest("sql", 1, "adapters/sql")), "enable_lora=True"),
        (lambda llm: llm.generate(["Oak", None]), r"prompts\[1]: give a text"),
        (lambda llm: llm.generate("\ud800"), r"prompts\[0]: .*surrogate"),
        (lambda llm: llm.generate(HELLO), "call `chat`"),
        (lambda llm: llm.generate({"prompt": "Oak", "multi_modal_data": {"image": 1}}), "call `chat`"),
        (lambda llm: llm.chat("Hello"), "give a list of messages"),
        (lambda llm: llm.chat([HELLO, [{"content": "Hi"}]]), r"conversations\[1]: messages\[0].role"),
        (lambda llm: llm.chat(HELLO, chat_template="{{ 1 }}"), r"LLM\(chat_template=...\)"),
    ],
)
def test_bad_input_is_refused_by_name(llm, call, said):
    with pytest.raises((ValueError, TypeError), match=said):
        call(llm)


def test_it_works_inside_a_running_event_loop_as_in_a_notebook(llm, capsys):
    async def cell():
        return llm.generate(["Oak", "Elm"])

    assert len(asyncio.run(cell())) == 2 and "2/2" in capsys.readouterr().err
    llm.generate("Oak", use_tqdm=False)
    assert not capsys.readouterr().err


def test_a_pil_image_is_sent_as_it_is():
    image = Image.new("RGB", (3, 2), "teal")
    ((message,),) = list_conversations([{"role": "user", "content": [{"type": "image_pil", "image_pil": image}]}])
    sent = base64.b64decode(message["content"][0]["image_url"]["url"].removeprefix("data:image/png;base64,"))
    assert Image.open(io.BytesIO(sent)).tobytes() == image.tobytes()


@pytest.mark.slow
def test_the_text_is_whole_under_parsers_and_the_docs_example_runs(tmp_path, capsys):
    model = write_scripted(tmp_path)
    page = (Path(__file__).parents[3] / "docs/offline.md").read_text()
    example = re.search(r"(?s)```python\n(.*?)```", page)[1]
    parsers = "reasoning_parser='qwen3', enable_auto_tool_choice=True, tool_call_parser='hermes'"
    exec(example.replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', f"{str(model)!r}, {parsers}"), names := {})
    assert "The capital of France is" in capsys.readouterr().out
    with names["llm"] as llm:
        thinking = [{"role": "user", "content": "[think]"}]
        assert llm.chat(thinking)[0].outputs[0].text == f"<think>{THOUGHT}</think>{MARKUP}"
        cut = llm.chat(thinking, SamplingParams(stop="onerror"))[0].outputs[0]
        assert (cut.text, cut.stop_reason) == (f"<think>{THOUGHT}</think><img src=x ", "onerror")
        tools = [{"type": "function", "function": {"name": "weather"}}]
        (output,) = llm.chat([{"role": "user", "content": "[call]"}], tools=tools)
        assert '"weather"' in output.prompt and output.outputs[0].finish_reason == "stop"
        assert re.fullmatch(r"(?s)<tool_call>.*Oslo.*Lima.*</tool_call>", output.outputs[0].text)


def test_a_start_that_fails_raises_the_diagnosis(tiny, tmp_path):
    before = own_children()
    with pytest.raises(ValueError, match=r"(?s)no flag --max-model-length.*did you mean --max-model-len"):
        LLM(tiny, max_model_length=64)
    with pytest.raises(RuntimeError, match="is not a model"):
        LLM(tmp_path, **IDS_ONLY)
    assert own_children() == before


def test_an_interrupt_cancels_one_call_and_the_processes_end_with_the_object(long_model):
    before, made = own_children(), []
    maker = threading.Thread(target=lambda: made.append(LLM(long_model, seed=1, max_num_seqs=1, **IDS_ONLY)))
    maker.start()
    maker.join()  # The services must outlive the thread that asked for them.
    llm, services = made.pop(), own_children() - before
    seeded = [each.outputs[0].token_ids for each in llm.generate([[1, 2]] * 3)]

    class Interrupting:
        def __init__(self, **_):
            self.update, self.close = lambda _: os.kill(os.getpid(), signal.SIGINT), lambda: None

    lengths = [SamplingParams(max_tokens=most, ignore_eos=True) for most in (1, None)]
    with pytest.raises(KeyboardInterrupt):
        llm.generate([[1], [2]], lengths, use_tqdm=Interrupting, priority=numpy.arange(2))
    assert llm.generate([3], priority=[2])[0].finished, "the endless answer must have left the only place"
    del llm
    gc.collect()
    assert len(services) == 2 and own_children() == before

    with LLM(long_model, seed=1, **IDS_ONLY) as llm:
        assert [each.outputs[0].token_ids for each in llm.generate([[1, 2]] * 3)] == seeded != [seeded[0]] * 3
    assert own_children() == before
    with pytest.raises(RuntimeError, match="has been closed"):
        llm.generate([1])


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exit", "kill"])
def test_no_process_outlives_the_program(processes, tiny, ending):
    """The program has no `__main__` guard, and forks, as a DataLoader does. Its copy must not stop the services."""
    program = f"""
import os, sys, tokenyard
llm = tokenyard.LLM({str(tiny)!r}, **{IDS_ONLY})
if not os.fork():
    sys.exit()
os.wait()
print("Answered", llm.generate([1])[0].finished, flush=True)
sys.stdin.read()
"""
    process = processes.start("-c", program, program=[sys.executable], stdin=subprocess.PIPE)
    process.expect("Answered True")
    services = psutil.Process(process.popen.pid).children(recursive=True)
    process.popen.stdin.close() if ending == "exit" else process.popen.kill()
    assert process.wait() == (0 if ending == "exit" else -9) and len(services) == 2
    assert "Traceback" not in process.output and (ending == "kill" or all(map(has_ended, services)))
    wait_for(lambda: all(map(has_ended, services)), "the services to end")
