"""vLLM's flags, their aliases, and the files that people write."""

import collections
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
import yaml
from hypothesis import given
from hypothesis import strategies as st

from tests.support.checkpoints import TEMPLATE, edit_json, load_oracle, worst_error
from tests.support.engines import SILENT, generate, load
from tokenyard.cli.arguments import flags
from tokenyard.cli.arguments.vllm_flags import flags_of
from tokenyard.cli.arguments.vllm_table import CHANGES_NOTHING, FOR_THE_ROUTER, FOREIGN, NOT_APPLIED, REFUSED, WORKS
from tokenyard.cli.main import COMMANDS, parse
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.tokenizer import TokenizerSettings
from tokenyard.protocol.common_pb2 import Sampling
from tokenyard.tokenizer.loading import load_tokenizer
from tokenyard.tokenizer.loading.given_template import read_template

ROOT = Path(__file__).parents[3]
SAVED_AS = {
    "plain": str.encode,
    "with a mark": lambda text: text.encode("utf-8-sig"),
    "by Notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "with stray spaces": lambda text: ("\n" + text.replace("\n", "  \r\n") + " \n\n").encode(),
    "with stray tabs": lambda text: ("\t\n" + text.replace("\n", "\t\n").replace(": ", ":\t") + "\t").encode(),
}


def serve(*arguments):
    return parse("serve", [str(each) for each in arguments])


def test_each_flag_is_in_one_class_and_those_that_work_are_settings():
    foreign = [flag.name for flag in flags_of(FOREIGN) if flag.group is not FOR_THE_ROUTER]
    works = [f"--{name}" for name in WORKS.split()]
    assert max(collections.Counter(foreign + works).values()) == 1
    declared = {name for settings in COMMANDS["serve"].settings for name, _, _ in flags.declared(settings)}
    assert set(works) - declared == {"--model", "--config"}


def typed(flags):
    return [word for flag in flags for word in (flag.name, *["x"] * bool(flag.takes))]


def test_every_flag_that_changes_nothing_is_named_in_a_notice_and_changes_no_setting():
    read = serve("m", *typed(flags_of(CHANGES_NOTHING)))
    assert read.values == serve("m").values and len(read.notices) == len(CHANGES_NOTHING)
    assert {flag.name for flag in flags_of(CHANGES_NOTHING)} <= set(" ".join(read.notices).split())


def test_every_flag_that_we_lack_is_refused_by_name():
    with pytest.raises(Diagnosis) as caught:
        serve("m", *typed(flags_of(REFUSED)))
    problems = [caught.value.message, *caught.value.message.more]
    assert [each.error.split()[1] for each in problems] == [flag.name for flag in flags_of(REFUSED)]
    assert len(str(caught.value).splitlines()) < 20


def test_a_refused_flag_that_asks_for_what_we_do_anyway_gets_a_notice():
    assert len(serve("m", "--logprobs-mode", "raw_logprobs", "--no-tokens-only").notices) == 2


def test_a_flag_that_may_change_vllms_answers_is_never_said_to_change_nothing():
    read = serve("m", *typed(flags_of(NOT_APPLIED)))
    assert [each.split()[0] for each in read.notices] == [flag.name for flag in flags_of(NOT_APPLIED)]
    assert all("answers may differ from vLLM's" in each for each in read.notices)
    (notice,) = serve("m", "--chat-template-content-format=auto").notices
    assert "changes nothing" in notice


def test_the_routers_flags_of_vllms_work_under_serve_and_get_a_notice_from_a_worker():
    arguments = ["m", "--scheduling-policy=fcfs", "--enable-request-id-headers"]
    (_, router, *_), _, notices = parse("serve", arguments)
    assert (router.scheduling_policy, router.enable_request_id_headers, notices) == ("fcfs", True, [])
    (notice,) = parse("worker", arguments).notices
    assert "the router does that" in notice


def test_keys_short_names_and_older_names_are_read_as_vllm_reads_them():
    dotted = "--hf_overrides.rope_scaling.factor 2.5 --hf-overrides.rope_scaling.rope_type=yarn --hf-overrides.a+ x,1"
    _, router, worker, parallel, _ = serve("m", *dotted.split(), "-ep", "--no-disable-log-requests", "-O3").values
    assert json.loads(worker.hf_overrides) == {"rope_scaling": {"factor": 2.5, "rope_type": "yarn"}, "a": ["x", 1]}
    assert parallel.enable_expert_parallel and router.enable_log_requests
    assert serve("m", "--device-memory-utilization=0.5") == serve("m", "--gpu-memory-utilization=0.5")
    assert serve("m", "--max-model-len", "-1", "--disable-log-requests") == serve("m")


def test_keys_under_a_flags_short_and_long_names_make_one_object():
    options = serve("m", "-sc.method", "ngram", "--speculative-config.prompt_lookup_max", "3").values[2].speculation
    assert (options.method, options.prompt_lookup_max) == ("ngram", 3)
    with pytest.raises(Diagnosis, match="not valid"):
        serve("m", "-sc", '{"method": "ngram"}', "--speculative-config.prompt_lookup_max", "3")


def test_values_that_vllm_takes_for_a_switch_or_for_nothing_are_taken():
    typed = "--enable-chunked-prefill=False --multi-step-stream-outputs true --quantization None --rope-scaling None m"
    read = serve(*typed.split())
    assert read.values == serve("m").values == serve("--enable-chunked-prefill", "m").values
    assert [each.split()[0] for each in read.notices] == ["--multi-step-stream-outputs", "--no-enable-chunked-prefill"]


def test_a_misspelt_flags_value_is_not_shown():
    with pytest.raises(Diagnosis, match="not valid") as caught:
        serve("m", "--apikey", "swordfish", "--hf-tokn=swordfish")
    assert (
        "swordfish" not in str(caught.value)
        and "--api-key?" in str(caught.value)
        and "--hf-token?" in str(caught.value)
    )


CONFIG = """# A comment
model: from/file
served-model-name: [1.10, "no"]
max_model_len: 4k
revision: 0123
tensor-parallel-size: 2
trust-remote-code: true
enable-prefix-caching: False
disable-log-requests: yes
swap-space: 4
download-dir:
allowed-origins: ["*"]
limit-mm-per-prompt:
  image: 3
hf-overrides: '{"a": 1}'
"""
SAME = """from/file --served-model-name 1.10 no --max-model-len 4000 --revision 0123 -tp 2 --trust-remote-code
--no-enable-prefix-caching --swap-space 4 --allowed-origins * --limit-mm-per-prompt image=3 --hf-overrides.a 1"""


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_config_file_is_its_command_line_and_the_command_line_wins(tmp_path, save):
    (path := tmp_path / "flags.yaml").write_bytes(save(CONFIG))
    assert serve("--config", path) == serve(*SAME.split())
    model, _, worker, parallel, _ = serve("m", "--served-model-name=x", "--config", path, "-tp", "4").values
    assert (model, worker.served_model_name, parallel.ranks, worker.max_model_len) == ("m", ("x",), 4, 4000)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("port: 1\nport: 2", "line 2 gives 'port' a second time"),
        ("hf-overrides:\n  a: 1\n  a: 2", "the object at line 2 repeats a key"),
        ("hf-overrides:\n\ta: 1", "indent with spaces"),
        ("enforce-eager: maybe", "true or false"),
        ("- port", "names with values"),
        ("max-model-length: 5", "flags.yaml\n  fix: did you mean --max-model-len?"),
        ("tokens-only: true", "--tokens-only is not supported"),
        ("a: &a [1]\nb: *a", "aliases are not read"),
        ('host: "\\ud800"', "a value holds '\\ud800'"),
        ("%YAML 1.9\n---\nport: 1", "cannot read --config"),
        ("hf-overrides: {a: !!float }", "cannot read --config"),
        ("port: many", "a port is a number"),
    ],
)
def test_a_bad_config_file_is_diagnosed(tmp_path, text, said):
    (path := tmp_path / "flags.yaml").write_text(text)
    with pytest.raises(Diagnosis) as caught:
        serve("m", "--config", path)
    assert said in str(caught.value)


def test_a_config_file_may_be_copied_from_a_web_page(tmp_path):
    (path := tmp_path / "flags.yaml").write_bytes(
        CONFIG.replace("\n  ", "\n\xa0\xa0").replace("e: ", "e:\xa0").encode()
    )
    assert serve("--config", path).values[1:] == serve(*SAME.split()).values[1:]
    with pytest.raises(Diagnosis, match="cannot read --config ~no-such-user"):
        serve("--config", "~no-such-user/flags.yaml")


def test_a_number_with_an_exponent_is_a_number_in_a_config_files_object(tmp_path):
    (path := tmp_path / "flags.yaml").write_text("revision: 1e6\nhf-overrides: {rope_theta: 1e6, name: '1e6'}")
    worker = serve("m", "--config", path).values[2]
    assert (worker.revision, json.loads(worker.hf_overrides)) == ("1e6", {"rope_theta": 1e6, "name": "1e6"})


def test_a_config_files_object_has_the_booleans_that_vllm_reads(tmp_path, recwarn):
    (path := tmp_path / "flags.yaml").write_text("hf-overrides: {a: yes, b: Off, n: y, eps: 1e-5}\t# A comment")
    expected = {"a": True, "b": False, "n": "y", "eps": 1e-5}
    assert json.loads(serve("m", "--config", path).values[2].hf_overrides) == expected
    assert not recwarn


_NAMES = st.sampled_from(["port", "model", "api-key", "enforce-eager", "hf-overrides", "hf-overrides.a", "help", ""])
_VALUES = st.recursive(
    st.none() | st.booleans() | st.floats() | st.dates() | st.text(st.characters()),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_NAMES, inner, max_size=2),
)


@given(st.binary(max_size=20) | st.dictionaries(_NAMES, _VALUES).map(lambda values: yaml.dump(values).encode()))
def test_any_config_file_is_read_or_diagnosed(tmp_path_factory, raw):
    (path := tmp_path_factory.getbasetemp() / "any.yaml").write_bytes(raw)
    try:
        assert serve("m", "--config", path).values[0] == "m"
    except Diagnosis as diagnosis:
        assert diagnosis.message.where == "reading the command line"


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_a_template_file_gives_the_same_prompt_however_it_was_saved(tiny, tmp_path, save):
    (path := tmp_path / "a.jinja").write_bytes(save("{% for m in messages %}\n<{{ m.content }}\n{% endfor %}\n"))
    tokenizer = load_tokenizer(str(tiny), SILENT, TokenizerSettings(chat_template=str(path)))
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}] * 2, tokenize=False) == "<a\n<a\n"


def test_a_template_may_be_typed_and_a_mistyped_path_is_not_taken_for_one(tiny):
    assert load_tokenizer(str(tiny), SILENT, TokenizerSettings(chat_template="x" + TEMPLATE)).chat_template[0] == "x"
    with pytest.raises(Diagnosis, match="cannot read --chat-template ~nobody"):
        load_tokenizer(str(tiny), SILENT, TokenizerSettings(chat_template="~nobody-here/absent.jinja"))


def test_a_template_is_taken_out_of_a_json_file(tmp_path):
    (path := tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages }}"}))
    assert read_template(str(path)) == "{{ messages }}"
    for text in ('{"template": "{{ messages }}"}', '{"chat_template": "{{ messages }}",}'):
        path.write_text(text)
        with pytest.raises(Diagnosis, match="cannot read --chat-template"):
            read_template(str(path))


@pytest.mark.parametrize(
    ("overrides", "meant"),
    [
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, {"rope_type": "linear", "factor": 4.0}),
        ({"rope_theta": 99.0}, {"rope_theta": 99.0}),
    ],
)
def test_overrides_give_the_model_that_an_edited_config_would(tiny, tmp_path, overrides, meant):
    folder, rope = shutil.copytree(tiny, tmp_path / "model"), {"rope_type": "default", "rope_theta": 500.0}
    edit_json(folder / "config.json", rope_parameters=rope)
    answer = generate(load(folder, dtype="float32", hf_overrides=json.dumps(overrides)), prompt := list(range(40)))
    assert worst_error(load_oracle(folder), prompt, answer) > 0.02
    edit_json(folder / "config.json", rope_parameters=rope | meant)
    assert worst_error(load_oracle(folder), prompt, answer) < 0.002


def test_sampling_defaults_come_from_where_the_flags_say(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    transformers.GenerationConfig(do_sample=True, temperature=0.5, top_k=3, eos_token_id=7).save_pretrained(folder)
    transformers.GenerationConfig(max_new_tokens=9).save_pretrained(tmp_path)

    def defaults(**settings):
        info = load(folder, **settings).info
        assert 7 in info.eos_token_ids
        return info.default_sampling

    assert defaults() == Sampling(temperature=0.5, top_k=3) and defaults(generation_config="vllm") == Sampling()
    assert defaults(generation_config=str(tmp_path)) == Sampling(max_tokens=9)
    assert defaults(override_generation_config='{"temperature": 0, "top_k": null}') == Sampling(temperature=0)
    with pytest.raises(Diagnosis, match="`num_beams` in --override-generation-config"):
        defaults(override_generation_config='{"num_beams": 2}')
    with pytest.raises(Diagnosis, match="cannot use --generation-config"):
        defaults(generation_config="absent")


def test_the_migration_page_is_current():
    page = subprocess.run([sys.executable, ROOT / "scripts/make_vllm_page.py"], capture_output=True, text=True)
    assert page.stdout == (ROOT / "docs/vllm-flags.md").read_text(), "run `make settings`"
