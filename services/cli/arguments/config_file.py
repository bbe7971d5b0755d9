"""Turns the YAML file of --config into command-line arguments. Its keys are flags' long names, as in vLLM."""

import argparse
import json
import re
import sys
import warnings
from collections.abc import Iterator, Mapping

from ruamel.yaml import YAML, AliasEvent, MappingNode, Node, ScalarNode, SequenceNode
from ruamel.yaml.constructor import DuplicateKeyError, SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from ...common.errors import Diagnosis, brief, quoted
from ...common.text_files import read_small_file
from .vllm_table import RENAMED

_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Editors leave tabs, and text that is copied from a web page has no-break spaces. These find the places where either
# can only mean a space. A tab that indents is left alone, since nobody can say how deep it is.
_BEFORE_A_VALUE = r"^[ \xa0-]*(?:[\w.-]+:[ \t\xa0]*)?"
_AFTER_A_VALUE = r"(?<![ \t])[ \t]++(?=#|\r?$)"


class _Constructor(SafeConstructor):
    """vLLM's reader takes yes, no, on and off for booleans, as YAML 1.1 does, but leaves y and n as text."""


_Constructor.add_constructor("tag:yaml.org,2002:bool", lambda _, node: _SWITCHES.get(node.value.lower(), node.value))


def read_arguments(path: str, actions: Mapping[str, argparse.Action]) -> list[str]:
    try:
        with warnings.catch_warnings(action="ignore"):  # ruamel.yaml reads 1e6 as a number, but warns about it.
            arguments = list(_arguments(_compose(read_small_file(path)), actions))
        if b"\0" in "".join(arguments).encode(sys.getfilesystemencoding()):  # Child processes get them as arguments.
            raise ValueError("a value holds a NUL")
        return arguments
    except OSError as error:
        because, fix = error.strerror or brief(error), "check the path"
    except DuplicateKeyError as error:
        because, fix = f"the object at line {error.context_mark.line + 1} repeats a key", "give each key once"
    except MarkedYAMLError as error:
        mark = error.problem_mark
        because = f"it is not valid YAML: {error.problem}" + (f", at line {mark.line + 1}" if mark else "")
        fix = "correct it; indent with spaces, and put quotes around a value that holds a colon"
    except UnicodeEncodeError as error:
        because = f"a value holds {error.object[error.start]!a}, which this locale's {error.encoding} lacks"
        fix = "take it out, or set PYTHONUTF8=1"
    except (YAMLError, UnicodeDecodeError) as error:
        because, fix = f"it is not UTF-8 text: {brief(error)}", "save it as UTF-8"
    except Exception as error:  # Beside our own ValueErrors, ruamel.yaml raises many kinds for a bad tag or escape.
        because, fix = brief(error), "write a line such as `max-model-len: 4096` for each flag"
    raise Diagnosis(f"cannot read --config {path}", where="reading the command line", because=because, fix=fix)


def _yaml() -> YAML:
    yaml = YAML(typ="safe", pure=True)
    yaml.version, yaml.Constructor = (1, 1), _Constructor  # vLLM reads YAML 1.1.
    return yaml


def _compose(text: str) -> Node | None:
    """Nodes keep each value as it was typed. Loading the file would turn the model name 1.10 into the number 1.1."""
    for blanks in (_BEFORE_A_VALUE, _AFTER_A_VALUE):
        text = re.sub(blanks, lambda found: re.sub("[\t\xa0]", " ", found[0]), text, flags=re.MULTILINE)
    for event in _yaml().parse(text):
        if isinstance(event, AliasEvent):  # A few lines of aliases can expand to gigabytes.
            raise ValueError(f"line {event.start_mark.line + 1} has a YAML alias, and aliases are not read")
    root: Node | None = _yaml().compose(text)
    return root


def _arguments(root: Node | None, actions: Mapping[str, argparse.Action]) -> Iterator[str]:
    if root is None:
        return
    if not isinstance(root, MappingNode):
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
        if nargs == 0:
            if (is_on := _SWITCHES.get(_text(node).strip().lower())) is None:
                raise ValueError(f"{line} must give {name} true or false")
            yield flag if is_on else _negated(flag)
        elif node.tag.endswith(":null"):
            continue
        elif nargs == "+" and isinstance(node, SequenceNode):
            yield from (f"{flag}={_text(each)}" for each in node.value)
        else:
            yield f"{flag}={_text(node)}"


def _negated(switch: str) -> str:
    return f"--{switch.removeprefix('--no-')}" if switch.startswith("--no-") else f"--no-{switch[2:]}"


def _text(node: Node) -> str:
    """A scalar as it was typed, and a list or an object as JSON."""
    if isinstance(node, ScalarNode):
        return str(node.value if node.style in ("|", ">") else node.value.strip())
    return json.dumps(_yaml().constructor.construct_document(node))
