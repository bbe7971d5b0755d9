"""Command lines from vLLM's bug reports, on tiny checkpoints. Only the ports are ours. test_s3.py has one more."""

import json
import shlex
import shutil

import pytest

from tests.support.checkpoints import edit_json, load_oracle, worst_error, write_checkpoint
from tests.support.engines import Answer, generate, load
from tests.support.image_models import write_minicpmv, write_pixtral
from tests.support.pictures import noise, openai_turn
from tests.support.quantized import quantize
from tests.support.servers import Front
from tokenyard.worker.engine.step import Logprobs

pytestmark = pytest.mark.slow

PROMPT = list(range(40, 80))
TOOL = {
    "name": "paint",
    "parameters": {"type": "object", "properties": {"dry": {"type": "boolean"}}, "required": ["dry"]},
}


@pytest.fixture
def run(processes, tmp_path):
    def start(command, **env):
        env = {"HF_HUB_CACHE": str(tmp_path / "hub")} | env
        process = processes.start(*shlex.split(command), "--port=0", "--grpc-port=0", env=env, cwd=tmp_path)
        return Front(process, *process.expect(r"(?s)HTTP  \S+:(\d+)/v1\n  gRPC  \S+:(\d+).*tokenyard chat").groups())

    return start


def as_downloaded(folder, name, tmp_path):
    model, commit = tmp_path / "hub" / f"models--{name.replace('/', '--')}", "a" * 40
    shutil.copytree(folder, model / "snapshots" / commit)
    (model / "refs").mkdir()
    (model / "refs/main").write_text(commit)
    return folder


def complete(server, model):
    only_bytes = {"allowed_token_ids": list(range(256))}
    choice = server.complete(model=model, prompt=PROMPT, max_tokens=6, logprobs=0, **only_bytes)["choices"][0]
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


def first_logprobs(server, model, *pictures):
    turn = openai_turn("What is here?", *pictures)
    reply = server.openai.chat.completions.create(
        model=model, messages=[turn], max_tokens=1, logprobs=True, top_logprobs=5
    )
    return [each.logprob for each in reply.choices[0].logprobs.content[0].top_logprobs]


def test_qwen_on_eight_ranks(run, tmp_path):
    folder = write_checkpoint(
        tmp_path / "Qwen2.5-72B", "Qwen2", hidden_size=128, num_attention_heads=16, num_key_value_heads=8
    )
    server = run(
        "serve --model ./Qwen2.5-72B --tokenizer ./Qwen2.5-72B --port 6006 --trust-remote-code --dtype bfloat16 "
        "--served-model-name Qwen2.5-72B --tensor-parallel-size 8 --gpu-memory-utilization 0.5"
    )
    tokens, logprobs = complete(server, "Qwen2.5-72B")
    assert (
        worst_error(load_oracle(folder), PROMPT, Answer(tokens, [Logprobs(each, [], []) for each in logprobs])) < 0.03
    )


def test_minicpm_v_on_four_ranks(run, processes, tmp_path):
    folder = as_downloaded(write_minicpmv(tmp_path / "written"), "openbmb/MiniCPM-V-2_6", tmp_path)
    server = run(
        "serve openbmb/MiniCPM-V-2_6 --trust-remote-code --tensor-parallel-size 4 --enforce-eager "
        "--num-scheduler-steps 30 --served-model-name minicpm"
    )
    alone = first_logprobs(processes.serve(folder), str(folder), noise(60, 40))
    assert first_logprobs(server, "minicpm", noise(60, 40)) == pytest.approx(alone, abs=0.02)
    assert "--num-scheduler-steps changes nothing here" in server.process.output


def test_minimax_in_gptq_on_seven_uneven_stages(run, tmp_path):
    config = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    config |= {"head_dim": 16, "num_hidden_layers": 62, "num_local_experts": 3, "num_experts_per_tok": 2}
    config |= {"rope_parameters": {"rope_type": "default", "rope_theta": 5e6, "partial_rotary_factor": 0.5}}
    plain = write_checkpoint(tmp_path / "plain", "MiniMaxM2", max_position_embeddings=196608, **config)
    folder, twin = quantize(plain, tmp_path, "gptq", overrides={r"layers\.37\.self_attn\.k_proj": None}, shards=4)
    folder = folder.rename(tmp_path / "MiniMax-M2-GPTQMODEL-W4A16")
    edit_json(folder / "config.json", model_type="minimax")
    server = run(
        "serve ./MiniMax-M2-GPTQMODEL-W4A16/ --served-model-name MiniMax-M2-AWQ --enable-auto-tool-choice "
        "--tool-call-parser minimax_m2 --reasoning-parser minimax_m2_append_think --swap-space 16 --max-num-seqs 32 "
        "--max-model-len 32000 --gpu-memory-utilization 0.9 --tensor-parallel-size 1 -pp 7 --enable-expert-parallel "
        "--trust-remote-code --disable-log-requests",
        VLLM_PP_LAYER_PARTITION="8,6,23,6,6,6,7",
    )
    assert "7 stages of 8,6,23,6,6,6,7 layers" in server.process.output
    alone = generate(load(folder, max_model_len=32000), PROMPT, 6, allowed_token_ids=range(256))
    assert complete(server, "MiniMax-M2-AWQ") == (alone.tokens, [each.chosen for each in alone.logprobs])
    assert worst_error(load_oracle(twin), PROMPT, generate(load(folder, dtype="float32"), PROMPT)) < 0.005
    reply = server.openai.chat.completions.create(
        model="MiniMax-M2-AWQ",
        # A call comes only after the reasoning, which random weights would never end.
        messages=[{"role": "user", "content": "Paint."}, {"role": "assistant", "content": "<think>Yes.</think>"}],
        extra_body={"continue_final_message": True, "add_generation_prompt": False},
        tools=[{"type": "function", "function": TOOL}],
        tool_choice={"type": "function", "function": {"name": "paint"}},
        max_tokens=200,
        seed=0,
    )
    assert json.loads(reply.choices[0].message.tool_calls[0].function.arguments)["dry"] in (True, False)


def test_pixtral_in_mistrals_format_on_eight_ranks(run, processes, tmp_path):
    name = "mistralai/Pixtral-Large-Instruct-2411"
    folder = as_downloaded(write_pixtral(tmp_path / "written"), name, tmp_path)
    server = run(
        f"serve {name} --config-format mistral --load-format mistral --tokenizer_mode mistral "
        "--limit_mm_per_prompt 'image=10' --tensor-parallel-size 8 --disable-frontend-multiprocessing"
    )
    pictures = [noise(20 + 3 * index, 40, index) for index in range(11)]
    alone = first_logprobs(processes.serve(folder), str(folder), *pictures[:10])
    assert first_logprobs(server, name, *pictures[:10]) == pytest.approx(alone, abs=0.02)
    status, refusal = server.call("/v1/chat/completions", {"messages": [openai_turn(*pictures)]})
    assert status == 400 and "--limit-mm-per-prompt" in refusal["error"]["message"]
