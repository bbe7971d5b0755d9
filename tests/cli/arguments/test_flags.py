import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenyard.cli.arguments import flags
from tokenyard.cli.main import COMMANDS, main, parse
from tokenyard.common.errors import Diagnosis
from tokenyard.common.settings.loader import LoaderOptions
from tokenyard.common.settings.worker import WorkerSettings

ROOT = Path(__file__).parents[3]


def worker(*arguments):
    model, _, settings, _ = parse("worker", arguments)[0]
    return model, settings


def test_flags_are_read_as_vllm_reads_them():
    typed = "--model a_b --max_model_len=2k --max-num-seqs 1K --dtype half --served-model-name x_y z"
    expected = WorkerSettings(
        max_model_len=2000,
        max_num_seqs=1024,
        dtype="float16",
        served_model_name=("x_y", "z"),
        enable_prefix_caching=False,
    )
    assert worker(*typed.split(), "--no-enable_prefix_caching") == ("a_b", expected)


@pytest.mark.parametrize("limit", ["image=10", '{"image": 10}'])
def test_serve_gives_the_hubs_flags_to_the_worker_and_the_tokenizer(limit):
    typed = ["m", "--revision=v2", "--download_dir=cache", "--limit_mm_per_prompt", limit]
    _, _, own, _, tokenizer = parse("serve", typed)[0]
    assert (own.revision, own.download_dir) == (tokenizer.revision, tokenizer.download_dir) == ("v2", "cache")
    assert tokenizer.limit_mm_per_prompt == "image=10"


@given(
    st.builds(
        WorkerSettings,
        served_model_name=st.lists(st.text(min_size=1).filter(lambda name: name != "--")).map(tuple),
        max_model_len=st.none() | st.integers(1),
        enable_prefix_caching=st.booleans(),
        model_loader_extra_config=st.builds(LoaderOptions, st.integers(1, 256), st.none() | st.integers(0)),
    )
)
def test_settings_reach_a_child_process_unchanged(settings):
    assert worker("m", *flags.to_arguments(settings))[1] == settings


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "MODEL is missing"),
        ("a --model b", "differ"),
        ("m --max-model-length 9", "did you mean --max-model-len?"),
        ("m --max-len 9", "did you mean --max-model-len?"),
        ("m --gpu-memory 0.9", "did you mean --gpu-memory-utilization?"),
        ("m --tp 2", "did you mean -tp?"),
        ("m --seed 1", "--seed is a flag of `tokenyard router`"),
        ("m --chat-template a", "--chat-template is a flag of `tokenyard tokenizer`"),
        ("--served-model-name a m", "put MODEL first"),
        ("m --config a --config b", "only one file is read"),
        ("m --max-num-seqs 0", "whole number above 0"),
        ("m --max-model-len 1.5", "whole number above 0"),
        ("m --dtype int3", "one of auto, bfloat16"),
        ("m --port 65536", "0 to 65535"),
        ("m --model-loader-extra-config concurrency=2", "a JSON object"),
        ('m --model-loader-extra-config {"concurrency":0}', "from 1 to 256"),
        ('m --model-loader-extra-config {"memory_limit":"1G"}', "whole number of bytes"),
        ('m --model-loader-extra-config {"distributed":true}', "no option 'distributed'"),
    ],
)
def test_a_bad_command_line_is_diagnosed(arguments, said):
    with pytest.raises(Diagnosis) as caught:
        worker(*arguments.split())
    assert said in str(caught.value)


@pytest.mark.parametrize("command", COMMANDS)
def test_each_command_has_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"usage: tokenyard {command}" in capsys.readouterr().out


def test_the_settings_page_is_current():
    page = subprocess.run([sys.executable, ROOT / "scripts/make_settings_page.py"], capture_output=True, text=True)
    assert page.stdout == (ROOT / "docs/settings.md").read_text(), "run `make settings`"
