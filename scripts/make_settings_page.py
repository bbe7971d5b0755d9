"""Print docs/settings.md, from the settings' declarations."""

import dataclasses
import inspect

from tokenyard.cli.arguments import flags
from tokenyard.cli.main import COMMANDS

INTRODUCTION = """# Settings

<!-- Written by `make settings`. Edit the declarations, not this page. -->

MODEL is a hub name, a folder or `s3://BUCKET/PREFIX`; `--model MODEL` works too. In a flag's name, `_` may stand for
`-`. Each switch has a `--no-` form. Counts take a suffix: `4k` is 4,000 and `4K` is 4,096. `serve`, `check`,
`run-batch` and `worker` also take `--config FILE.yaml`, and know [vLLM's other flags](vllm-flags.md). Any other flag
is refused."""

# A section for each class that declares settings, in the page's order.
HEADINGS = {
    "HubSettings": "Finding the model",
    "WorkerSettings": "Running the model",
    "ParallelSettings": "Parallelism",
    "TokenizerSettings": "Tokenizer, chat template and parsers",
    "RouterSettings": "The API server",
    "SharedSettings": "Security, logging and tracing",
    "CheckSettings": "Checking before a start",
    "BatchSettings": "Running a batch",
    "PeerSettings": "A router on its own",
    "ServiceSettings": "Ports of a tokenizer or a worker on its own",
    "PairingSettings": "A tokenizer on its own",
    "WorkerServiceSettings": "A worker on its own",
    "ServerSettings": "Connecting to a server",
    "TargetSettings": "Choosing a served model",
    "PromptSettings": "Sending a prompt",
    "ChatSettings": "Chatting",
    "StatusSettings": "Showing a server's status",
    "BenchSettings": "Benchmarking",
}


def commands_by_class() -> dict[type, list[str]]:
    """Each class that declares settings, with the public commands that take them, directly or by inheritance."""
    commands: dict[type, list[str]] = {}
    for name, command in COMMANDS.items():
        classes = {base for each in command.settings for base in each.__mro__ if dataclasses.is_dataclass(base)}
        for settings in classes if command.help else ():
            commands.setdefault(settings, []).append(name)
    return commands


def print_section(settings: type, commands: list[str]) -> None:
    print(f"\n## {HEADINGS[settings.__name__]}\n\nFor {', '.join(f'`{each}`' for each in commands)}.")
    print("\n| Flag | Meaning |\n|---|---|")
    for name, field, flag in flags.declared(settings):
        if field.name in inspect.get_annotations(settings):  # An inherited one is in its own class's section.
            names = ", ".join(f"`{each}`" for each in (flag.short, name) if each)
            choices = f" One of {', '.join(f'`{each}`' for each in flag.choices)}." if flag.choices else ""
            print(f"| {names} | {flags.describe(field, flag)}{choices} |")


def main() -> None:
    print(INTRODUCTION)
    commands = commands_by_class()
    for settings in sorted(commands, key=lambda each: list(HEADINGS).index(each.__name__)):
        print_section(settings, commands[settings])


if __name__ == "__main__":
    main()
