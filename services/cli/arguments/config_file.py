"""--config FILE.yaml: flags, by their long names, as `vllm serve` takes them."""

import argparse
import itertools
import json
import os
import re
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import yaml

from ...common.errors import Diagnosis, brief, quoted
from ...tokenizer.loading.given_template import decode_text
from .vllm_table import RENAMED

_MOST_BYTES = 1 << 20
_UP_TO_A_VALUE = re.compile(r"(?m)^[ \xa0-]*(?:[\w.-]+:[ \xa0]*)?")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # A few lines of these can stand for gigabytes.
            raise yaml.MarkedYAMLError(problem="aliases are not read", problem_mark=self.peek_event().start_mark)
        return super().compose_node(parent, index)

    def scan_to_next_token(self) -> None:
        """YAML allows a tab wherever it does not indent, and PyYAML nowhere."""
        super().scan_to_next_token()
        while self.peek() == "\t" and (self.flow_level or not self.allow_simple_key or self._is_blank_from_here()):
            self.forward()
            super().scan_to_next_token()

    def _is_blank_from_here(self) -> bool:
        return next(char for char in map(self.peek, itertools.count()) if char not in " \t") in "#\r\n\0"

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        if len(values := super().construct_mapping(node, deep)) < len(node.value):
            raise ValueError(f"the object at line {node.start_mark.line + 1} repeats a key")
        return values


# A number in JSON and in today's YAML, and a text in the YAML that PyYAML reads: `rope_theta: 1e6`.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"-?[0-9]+(\.[0-9]*)?[eE][-+]?[0-9]+$"), "-0123456789"
)


def read_arguments(path: str, actions: Mapping[str, argparse.Action]) -> list[str]:
    """The file as a command line. A value is the text that was typed: YAML itself would read the name 1.10 as 1.1."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            raw = file.read(_MOST_BYTES + 1)
        if len(raw) > _MOST_BYTES:
            raise ValueError("it is over 1 MiB")
        # What is copied from a web page has spaces that do not break, and that YAML takes for letters.
        text = _UP_TO_A_VALUE.sub(lambda match: match[0].replace("\xa0", " "), decode_text(raw))
        arguments = list(_arguments(_Loader(text), actions))
        if b"\0" in "".join(arguments).encode(sys.getfilesystemencoding()):  # As child processes will be given them.
            raise ValueError("a value holds a NUL")
        return arguments
    except OSError as error:
        because, fix = error.strerror or brief(error), "check the path"
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        because = f"it is not valid YAML: {error.problem}" + (f", at line {mark.line + 1}" if mark else "")
        fix = "correct it; indent with spaces, and put quotes around a value that holds a colon"
    except UnicodeEncodeError as error:
        because = f"a value holds {error.object[error.start]!a}, which this locale's {error.encoding} lacks"
        fix = "take it out, or set PYTHONUTF8=1"
    except (yaml.YAMLError, UnicodeDecodeError) as error:
        because, fix = f"it is not UTF-8 text: {brief(error)}", "save it as UTF-8"
    except (ValueError, TypeError, RecursionError) as error:
        because, fix = brief(error), "write a line such as `max-model-len: 4096` for each flag"
    raise Diagnosis(f"cannot read --config {path}", where="reading the command line", because=because, fix=fix)


def _arguments(loader: _Loader, actions: Mapping[str, argparse.Action]) -> Iterator[str]:
    if (root := loader.get_single_node()) is None:
        return
    if not isinstance(root, yaml.MappingNode):
        raise ValueError("it does not hold names with values")
    seen = set()
    for key, node in root.value:
        name, dot, path = str(key.value).strip().lstrip("-").partition(".")
        flag, line = f"--{name.replace('_', '-')}{dot}{path}", f"line {key.start_mark.line + 1}"
        flag = RENAMED.get(flag, flag)
        if flag in seen or flag == "--config":
            raise ValueError(f"{line} gives {quoted(name)} {'a second time' if flag in seen else 'within a config'}")
        seen.add(flag)
        nargs = actions[flag].nargs if flag in actions else None
        text = node.value.strip() if isinstance(node, yaml.ScalarNode) else None
        if nargs == 0:
            if (is_on := _SWITCHES.get(str(text).lower())) is None:
                raise ValueError(f"{line} must give {name} true or false")
            yield flag if is_on else f"--{flag[5:]}" if flag.startswith("--no-") else f"--no-{flag[2:]}"
        elif node.tag.endswith(":null"):
            continue
        elif nargs == "+" and isinstance(node, yaml.SequenceNode):
            yield from (f"{flag}={_text(loader, each)}" for each in node.value)
        else:
            yield f"{flag}={_text(loader, node)}"


def _text(loader: _Loader, node: yaml.Node) -> str:
    if isinstance(node, yaml.ScalarNode):
        return str(node.value if node.style in ("|", ">") else node.value.strip())
    return json.dumps(loader.construct_object(node, deep=True))
