"""Print docs/settings.md, from the settings' declarations."""

from tokenyard.cli.arguments import flags
from tokenyard.cli.main import COMMANDS

INTRODUCTION = """# Settings

<!-- Written by `make settings`. Edit the declarations, not this page. -->

MODEL is a hub name, a folder or `s3://BUCKET/PREFIX`; `--model MODEL` works too. In a flag's name, `_` may stand for
`-`. Each switch has a `--no-` form. Counts take a suffix: `4k` is 4,000 and `4K` is 4,096. `serve`, `check` and
`worker` also take `--config FILE.yaml`, and know [vLLM's other flags](vllm-flags.md). Any other flag is refused."""


def main() -> None:
    print(INTRODUCTION)
    public = {name: command for name, command in COMMANDS.items() if command.help}
    for settings in dict.fromkeys(each for command in public.values() for each in command.settings):
        users = [f"`{name}`" for name, command in public.items() if settings in command.settings]
        print(f"\n## For {', '.join(users)}\n\n| Flag | Meaning |\n|---|---|")
        for name, field, flag in flags.declared(settings):
            names = ", ".join(f"`{each}`" for each in (flag.short, name) if each)
            choices = f" One of {', '.join(f'`{each}`' for each in flag.choices)}." if flag.choices else ""
            print(f"| {names} | {flags.describe(field, flag)}{choices} |")


if __name__ == "__main__":
    main()
