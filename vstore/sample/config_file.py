"""Reading a config of samples from a YAML file, or from any mapping."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import yaml

from vstore.errors import UsageError

_DEEPEST = 32


class _Loader(yaml.CSafeLoader):
    """Has the plain values of YAML 1.2, and refuses a repeated key.

    Version 1.1 reads the duration 6:00:00 and the month 010 as other numbers, the month 08 and
    1e-3 as text and the variable NO as False, and fails on a 30th of February.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen and key.value != "<<":
                problem = f"the key {key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _kind, _pattern in {
    "null": "~|null|Null|NULL|",
    "bool": "true|True|TRUE|false|False|FALSE",
    "int": "[-+]?[0-9]{1,18}",
    "float": r"[-+]?(\.[0-9]+|[0-9]+\.[0-9]*|[0-9]+(?=[eE]))([eE][-+]?[0-9]{1,3})?"
    r"|[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)",
    "merge": "<<",
}.items():
    _Loader.add_implicit_resolver(f"tag:yaml.org,2002:{_kind}", re.compile(f"({_pattern})$"), None)
_Loader.add_constructor("tag:yaml.org,2002:int", lambda _, node: int(node.value))


def read_file(file: Path) -> Any:
    try:
        return yaml.load(file.read_bytes(), _Loader) or {}
    except OSError as error:
        raise UsageError(f"It cannot be read: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{error.reason}. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = " Indent with plain spaces, and put values that start with * or % in quotes."
        hint = "" if "twice" in str(error.problem) else hint
        raise UsageError(f"{where}{error.problem}.{hint}") from None


def plain(value: Any, depth: int = 0) -> Any:
    """Dictionaries and lists in place of the containers of Hydra and its like."""
    if depth > _DEEPEST:
        raise UsageError("It holds itself, or is nested too deeply.")
    if isinstance(value, Mapping):
        return {key: plain(own, depth + 1) for key, own in value.items()}
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | range):
        return [plain(own, depth + 1) for own in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
