"""What the `tokenyard` command takes, and what `check --json` prints."""

import collections
import itertools
import json
import subprocess

from tests.release.responses import keys_of
from tests.support.servers import PATIENCE, Process
from tokenyard.cli.arguments import vllm_table
from tokenyard.cli.arguments.flags import declared
from tokenyard.cli.arguments.vllm_flags import flags_of
from tokenyard.cli.main import COMMANDS, parse
from tokenyard.common.errors import Diagnosis

# A flag that gets a notice takes any value. These are values of vLLM's, for those that have no use for a 1.
VLLM_VALUES = {
    "--chat-template-content-format": ("auto", "string", "openai"),
    "--fingerprint-mode": ("full", "hash", "custom", "none"),
    "--max-logprobs": ("-1", "0", "20", "1000000"),
    "--scheduling-policy": ("fcfs", "priority"),
    "--structured-outputs-config": ('{"backend":"xgrammar"}', '{"reasoning_parser":"granite"}'),
}


def flags():
    surface = {}
    for name, command in COMMANDS.items():
        if not command.help:  # Only Tokenyard itself runs it.
            continue
        surface[name] = {*["MODEL", "--model"] * command.takes_model, *["--config"] * command.like_vllm}
        for long, field, flag in itertools.chain(*map(declared, command.settings)):
            surface[f"{name} {long}"] = set(_describe_flag(field.default, flag))
    return surface


def _describe_flag(default, flag):
    if isinstance(default, bool):
        yield "switch"
    else:
        yield from map(json.dumps, (*flag.choices, *flag.aliases)) if flag.choices else ["string"]
    if isinstance(default, tuple):
        yield "several"
    if default not in (None, ()):
        yield f"default={default}".replace(" ", "")
    if flag.short:
        yield flag.short
    if flag.secret_variable:
        yield f"${flag.secret_variable}"


def vllm_flags():
    """Each way to write a flag of vLLM's that is not a setting, with the commands that take it."""
    commands = [name for name, command in COMMANDS.items() if command.like_vllm]
    surface = {typed: {each for each in commands if not refusal(each, [typed])} for typed in _vllm_spellings()}
    return {typed: takers for typed, takers in surface.items() if takers}


def _vllm_spellings():
    # Releases differ in the classes that they sort the table's groups into.
    values = [each for value in vars(vllm_table).values() if isinstance(value, tuple) for each in (value, *value)]
    for flag in flags_of([each for each in values if isinstance(each, vllm_table.Group)]):
        if not flag.takes:
            yield f"--no-{flag.name[2:]}"
        usual = {"": "", "=": "1", "=*": "1 2"}[flag.takes]
        for name in filter(None, (flag.name, flag.short)):
            yield from (f"{name} {value}".strip() for value in (*flag.harmless, *VLLM_VALUES.get(flag.name, [usual])))
    yield from (f"{name}{value}" for name in vllm_table.RENAMED for value in ("", " 1"))
    yield from (f"{name} {value}" for name in vllm_table.ONCE_TOOK_A_VALUE for value in ("true", "false"))


def refusal(command, spellings):
    """Why the command does not take them all at once, or None."""
    try:
        parse(command, ["model", *" ".join(spellings).split()])
    except Diagnosis as diagnosis:
        return str(diagnosis)
    return None


def command_lines(spellings):
    """As few as will hold them. Of two spellings of a flag only the last is judged, so they go in different lines."""
    by_flag = collections.defaultdict(list)
    for typed in spellings:
        by_flag[typed.split()[0].replace("--no-", "--")].append(typed)
    return [list(filter(None, line)) for line in itertools.zip_longest(*by_flag.values())]


def check_report(model):
    """One report has a plan and a notice, and the other a problem. A warning needs a GPU, and has a problem's keys."""
    planned = _check(model, "--plan-for=1x24GiB", "--skip-tokenizer-init", "--swap-space=4", "--preemption-mode=swap")
    return keys_of("check --json", [planned, _check(model, "--no-such-flag")])


def _check(*arguments):
    process = Process(["check", *arguments, "--json"], stdout=subprocess.PIPE)
    return json.loads(process.popen.communicate(timeout=PATIENCE)[0])
