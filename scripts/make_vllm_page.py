"""Print docs/vllm-flags.md, from the table that the command line is read with."""

from tokenyard.cli.arguments.vllm_flags import flags_of
from tokenyard.cli.arguments.vllm_table import CHANGES_NOTHING, REFUSED, RENAMED, WORKS, Group

INTRODUCTION = """# vLLM's flags

<!-- Written by `make settings`. Edit services/cli/arguments/vllm_table.py, not this page. -->

`serve` and `check` know each flag of `vllm serve` as of vLLM 0.30, and many older ones. Any other is refused, with a
suggestion if it is close to one. So does `worker`, which refuses the router's and the tokenizer's flags and says
whose they are. See also [Coming from vLLM](vllm.md)."""


def names(group: Group) -> str:
    return ", ".join(
        f"`{flag.name}`" + f" (but for {' or '.join(f'`{each}`' for each in flag.harmless)})" * bool(flag.harmless)
        for flag in flags_of([group])
    )


def main() -> None:
    print(INTRODUCTION)
    print("\n## These work\n\n[Settings](settings.md) has their values and defaults.\n")
    print(", ".join(f"`--{name}`" for name in WORKS.split()) + ".\n")
    print("; ".join(f"`{old}` is `{new}`" for old, new in RENAMED.items()) + ".")
    print("\n## These change nothing\n\nEach gets a one-line notice.\n\n| Flags | Because |\n|---|---|")
    for group in CHANGES_NOTHING:
        print(f"| {names(group)} | {group.why} |")
    print("\n## These are refused\n\nTo ignore one would change answers, or who can reach them. The `--no-` form of a")
    print("switch gets a notice.\n\n| Flags | Because | Instead |\n|---|---|---|")
    for group in REFUSED:
        print(f"| {names(group)} | {group.why} | {group.fix} |")


if __name__ == "__main__":
    main()
