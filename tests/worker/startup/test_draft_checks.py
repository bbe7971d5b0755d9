"""The flags, and what `tokenyard check` and a start say of them before any weight is read."""

import json
import shutil

import pytest

from tests.cli.test_check import check  # noqa: F401
from tests.support.checkpoints import edit_json
from tests.support.engines import load
from tokenyard.cli.arguments import flags
from tokenyard.cli.main import parse
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.speculation import SpeculationOptions

# ruff: noqa: F811


def speculation(*arguments):
    worker = parse("serve", ["m", *map(str, arguments)]).values[2]
    assert parse("serve", ["m", *flags.to_arguments(worker)]).values[2] == worker, "a child must get the same"
    return worker.speculation


@pytest.mark.parametrize(
    "arguments",
    [
        '--speculative-config {"method":"ngram","num_speculative_tokens":5,"prompt_lookup_max":4}',
        '-sc {"model":"[ngram]","prompt_lookup_max":4} --spec-tokens 5',
        "-sc.method ngram -sc.num_speculative_tokens=5 -sc.prompt_lookup_max 4",
        "--spec-method ngram --spec-tokens 5 --speculative_config.prompt_lookup_max 4",
        "--speculative-model [ngram] --num_speculative_tokens 5 --ngram-prompt-lookup-max 4",
        "speculative-config:\n  method: ngram\n  num_speculative_tokens: 5\n  prompt_lookup_max: 4",
        "speculative_model: '[ngram]'\nnum-speculative-tokens: 5\nngram-prompt-lookup-max: 4",
    ],
)
def test_each_of_vllms_spellings_means_the_same(arguments, tmp_path):
    (path := tmp_path / "flags.yaml").write_text(arguments)
    options = speculation(*arguments.split()) if arguments.startswith("-") else speculation("--config", path)
    assert options == SpeculationOptions("ngram", num_speculative_tokens=5, prompt_lookup_max=4)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("-sc ngram", "it must be a JSON object"),
        ("-sc {}", "it names no method and no model"),
        ("-sc.method n-gram", "there is no method 'n-gram'"),
        ("-sc.method ngram -sc.num_speculative_token 3", "no option 'num_speculative_token'"),
        ("-sc.method ngram -sc.num_speculative_tokens 0", "a whole number from 1 to 64"),
        ("-sc.method ngram -sc.prompt_lookup_min 5 -sc.prompt_lookup_max 4", "prompt_lookup_min is above"),
        ("-sc.model d -sc.prompt_lookup_max 4", "draft_model takes no prompt_lookup_max"),
        ("-sc.method ngram -sc.prompt_lookup_max 65", "too many"),
        ("-sc.model d --spec-model e", "--spec-model differs"),
        ("--spec-method draft_model", "needs a model"),
        ("--spec-method ngram --spec-model d", "ngram takes no model"),
        ("--spec-method ngram --spec-tokens 65", "too many"),
        ("--spec-method ngram --max-num-batched-tokens 1", "no room for a draft token"),
    ],
)
def test_flags_that_cannot_work_are_refused_once(check, tiny, arguments, said):
    (problem,) = check(tiny, arguments)["problems"]
    assert said in problem["because"] and problem["fix"]


@pytest.mark.parametrize(
    ("arguments", "method"),
    [
        ('-sc {"method":"eagle","model":"./absent","num_speculative_tokens":"3","max_model_len":"65536"}', "eagle"),
        ("--spec-method suffix -sc.num_speculative_tokens 128 -sc.suffix_decoding_max_tree_depth 24", "suffix"),
        ("--spec-method ngram_gpu --spec-tokens 3", "ngram_gpu"),
        ("--spec-model ./EAGLE3-LLaMA3.1-Instruct-8B --spec-tokens 3", "eagle3"),
    ],
)
def test_a_method_that_we_lack_gets_a_notice_and_no_speculation(check, tiny, arguments, method):
    assert speculation(*arguments.split()) is None
    report = check(tiny, arguments)
    (notice,) = report["notices"]
    assert report["ok"] and f"no speculation method '{method}'" in notice and "runs without speculation" in notice


@pytest.mark.parametrize(
    ("arguments", "tokens"),
    [
        ('-sc {"method":"mtp","num_speculative_tokens":1}', 1),
        ('-sc {"method":"deepseek_mtp","model":"./absent","num_speculative_tokens":"128"}', 8),
        ("-sc.method qwen3_next_mtp -sc.moe_backend triton -sc.draft_tensor_parallel_size 4", 3),
    ],
)
def test_mtp_for_a_model_that_has_none_gets_a_notice_and_no_speculation(check, tiny, arguments, tokens):
    options, report = speculation(*arguments.split()), check(tiny, arguments)
    assert (options.method, options.model, options.draft_tokens) == ("mtp", None, tokens)
    (notice,) = report["notices"]
    assert report["ok"] and "no MTP layer" in notice and "runs without speculation" in notice


def test_a_server_says_once_that_it_lacks_the_method_and_answers(processes, tiny):
    server = processes.serve(tiny, "--skip-tokenizer-init", "-sc", '{"method": "eagle3", "model": "./absent"}')
    assert len(server.complete(prompt=[5, 6] * 4, max_tokens=9, ignore_eos=True)["choices"][0]["token_ids"]) == 9
    assert server.process.output.count("runs without speculation") == 1


def test_a_draft_model_is_not_taken_for_a_head_by_its_folder_or_against_the_method():
    assert speculation("--spec-model", "/home/eagle/small").method == "draft_model"
    assert speculation("--spec-model", "eagle-1b", "--spec-method", "draft_model").model == "eagle-1b"


def test_keys_that_only_tune_vllms_speculation_get_a_notice(check, tiny):
    arguments = f"-sc.model {tiny} -sc.enforce_eager true -sc.max_model_len 99 -sc.draft_tensor_parallel_size 2"
    assert speculation(*arguments.split()).model == str(tiny)
    (notice,) = check(tiny, arguments)["notices"]
    assert "no use for 'enforce_eager', 'max_model_len'" in notice and "runs whole on the first rank" in notice


def renumber_tokens(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    model["vocab"] |= {"a": model["vocab"]["b"], "b": model["vocab"]["a"]}
    edit_json(folder / "tokenizer.json", model=model)


def cut_short(folder):
    (folder / "model.safetensors").write_bytes((folder / "model.safetensors").read_bytes()[:-9])


@pytest.mark.parametrize(
    ("spoil", "said"),
    [
        (shutil.rmtree, "finding the model, for the draft model\n  because: there is no folder"),
        (cut_short, "cut short\n  where: checking the checkpoint, for the draft model"),
        (renumber_tokens, "numbers the tokens differently\n  fix: name a draft model that has the same tokenizer"),
    ],
)
def test_a_bad_draft_model_is_found_by_check_and_by_a_start(check, tiny, tmp_path, spoil, said):
    spoil(draft := shutil.copytree(tiny, tmp_path / "draft"))
    assert said in check(tiny, f"--spec-model {draft}", as_json=False)
    with pytest.raises(Diagnosis) as caught:
        load(tiny, spec_model=str(draft))
    assert said in str(caught.value)


def test_without_its_tokenizer_a_draft_model_must_have_as_many_tokens(check, tiny, tmp_path):
    edit_json(shutil.copyfile(tiny / "config.json", tmp_path / "config.json"), vocab_size=300)
    (problem,) = check(tiny, f"--spec-model {tmp_path} --load-format dummy")["problems"]
    assert "a vocabulary of 300 tokens, not 301" in problem["because"]


def test_the_plan_counts_the_draft_model_as_a_worker_does(check, tiny):
    alone, both = (check(tiny, f"--kv-cache-memory-bytes 400K {more}")["plan"] for more in ("", f"--spec-model {tiny}"))
    assert both["ranks"][0]["weight_bytes"] == 2 * alone["ranks"][0]["weight_bytes"]
    assert both["kv_cache_tokens"] // 16 == alone["kv_cache_tokens"] // 32
    pool = load(tiny, kv_cache_memory_bytes=400 << 10, spec_model=str(tiny)).engine.scheduler.cache.pool
    assert both["kv_cache_tokens"] == 16 * pool.size


def test_only_rank_0_holds_it_and_only_machine_0_needs_it(check, tiny):
    alone, both = (check(tiny, f"--plan-for 2x24GiB -tp 2 {more}")["plan"] for more in ("", f"--spec-model {tiny}"))
    grown = [new["weight_bytes"] - old["weight_bytes"] for old, new in zip(alone["ranks"], both["ranks"], strict=True)]
    assert grown == [check(tiny)["plan"]["ranks"][0]["weight_bytes"], 0]
    assert check(tiny, "-tp 2 --nnodes 2 --node-rank 1 --master-addr 127.0.0.1 --spec-model ./absent")["ok"]


def test_what_holds_it_back_is_said(check, tiny, tmp_path):
    edit_json(shutil.copytree(tiny, tmp_path / "draft") / "config.json", max_position_embeddings=99)
    assert check(tiny, f"--spec-model {tiny}")["notices"] == []
    (notice,) = check(tiny, f"--spec-model {tmp_path}/draft -pp 2 --no-reproducible")["notices"]
    assert all(words in notice for words in ("only while one sequence runs", "depend on the batch", "of 99 tokens"))
