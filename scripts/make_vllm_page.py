"""Print docs/vllm-flags.md, from the table that the command line is read with."""

from tokenyard.cli.arguments.vllm_flags import flags_of
from tokenyard.cli.arguments.vllm_table import (
    CHANGES_NOTHING,
    FOR_THE_ROUTER,
    NOT_APPLIED,
    REFUSED,
    RENAMED,
    WORKS,
    Group,
)

INTRODUCTION = """# vLLM's flags

<!-- Written by `make settings`. Edit services/cli/arguments/vllm_table.py, not this page. -->

`serve` and `check` know each flag of `vllm serve` as of vLLM 0.33.0, many older ones and a few newer ones. Any other
is refused, with a suggestion if it is close to one. So does `worker`, which refuses most of the router's and the
tokenizer's flags and says whose they are. See also [Coming from vLLM](vllm.md)."""


def names(group: Group) -> str:
    return ", ".join(
        f"`{flag.name}`" + f" (except {' or '.join(f'`{each}`' for each in flag.harmless)})" * bool(flag.harmless)
        for flag in flags_of([group])
    )


def print_with_fixes(groups: tuple[Group, ...]) -> None:
    print("\n| Flags | Because | Instead |\n|---|---|---|")
    for group in groups:
        print(f"| {names(group)} | {group.why} | {group.fix} |")


def main() -> None:
    print(INTRODUCTION)
    print("\n## These work\n\n[Settings](settings.md) has their values and defaults.\n")
    print(", ".join(f"`--{name}`" for name in WORKS.split()) + ".\n")
    print("; ".join(f"`{old}` is `{new}`" for old, new in RENAMED.items()) + ".")
    print(f"`worker` takes that one and {names(FOR_THE_ROUTER)} with a notice, since another service applies them.")
    print("\n## These change nothing\n\nEach gets a one-line notice.\n\n| Flags | Because |\n|---|---|")
    for group in CHANGES_NOTHING:
        print(f"| {names(group)} | {group.why} |")
    print("\n## These are not applied\n\nThe server starts, with a notice that its answers may differ from vLLM's.")
    print_with_fixes(NOT_APPLIED)
    print(
        "\n## These are refused\n\nIgnoring one would change the answers, who can reach them, or where the server runs."
    )
    print("The `--no-` form of a switch gets a notice.")
    print_with_fixes(REFUSED)


if __name__ == "__main__":
    main()
