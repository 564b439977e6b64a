"""Reading the YAML files that people write: the config of a build, and that of samples."""

import re
from pathlib import Path
from typing import Any, ClassVar

import yaml

from vstore.errors import UsageError

_LARGEST_FILE = 1 << 24
_DEEPEST = 32
_LONGEST_TEXT = 4096
_MOST_REPEATED = 1_000_000
"""The characters that aliases may add."""
_SHOWN = 200


class _Loader(yaml.CSafeLoader):
    """Has the plain values of YAML 1.2, and refuses a repeated key.

    Version 1.1 reads the duration 6:00:00 and the month 010 as other numbers, the month 08 and
    1e-3 as text and the variable NO as False, and fails on a 30th of February.
    """

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {}  # type: ignore[misc]

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, AttributeError, TypeError):
            raise _refusal(node, f"this is no {node.tag.rpartition(':')[2]}") from None

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value if isinstance(node, yaml.MappingNode) else ():
            if key.start_mark.index < node.start_mark.index:
                continue  # An earlier merge of this mapping has already brought in its defaults.
            if str(key.value) in seen and key.value != "<<":
                raise _refusal(key, f"the key {str(key.value)[:_SHOWN]!r} is given twice")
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


def _refusal(where: Any, problem: str) -> UsageError:
    return UsageError(f"line {where.start_mark.line + 1}: {problem}.")


def _require_modest(text: bytes) -> None:
    """Measure the document as aliases expand it. Loading it might overflow libyaml's stack."""
    anchors: dict[str | None, tuple[int, int]] = {}
    unclosed: list[tuple[str | None, int]] = []
    heights, size, repeated = [0], 0, 0
    for event in yaml.parse(text, _Loader):
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            anchors.pop(event.anchor, None)
            unclosed.append((event.anchor, size))
            heights.append(0)
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, before), height = unclosed.pop(), heights.pop() + 1
            anchors[anchor] = size - before, height
        elif isinstance(event, yaml.ScalarEvent):
            if len(event.value) > _LONGEST_TEXT:
                raise _refusal(event, f"a value has more than {_LONGEST_TEXT:,} characters")
            anchors[event.anchor] = len(event.value) + 1, 0
            size += len(event.value) + 1
        elif isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise _refusal(event, "a value holds itself. Write it out without the alias")
            added, height = anchors.get(event.anchor, (0, 0))
            size, repeated = size + added, repeated + added
            if repeated > _MOST_REPEATED:
                raise _refusal(event, "aliases repeat too much. Write the values out")
        heights[-1] = max(heights[-1], height)
        if len(unclosed) + height > _DEEPEST:
            raise _refusal(event, "values are nested too deeply")


def read_yaml(file: Path) -> Any:
    """The file's one document. The caller adds the file's name to a `UsageError`."""
    try:
        with file.open("rb") as stream:
            text = stream.read(_LARGEST_FILE + 1)
        if len(text) > _LARGEST_FILE:
            raise UsageError("It has more than 16 MiB, which is too much for a config.")
        _require_modest(text)
        return yaml.load(text, _Loader) or {}
    except OSError as error:
        raise UsageError(f"It cannot be read: {error.strerror}.") from None
    except yaml.reader.ReaderError as error:
        raise UsageError(f"{error.reason}. Save the file as UTF-8.") from None
    except yaml.MarkedYAMLError as error:
        where = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        hint = "Indent with plain spaces, and put values that start with * or % in quotes."
        if text.lstrip().startswith(b"```"):
            hint = "Remove the lines of backticks, which belong to Markdown."
        raise UsageError(f"{where}{str(error.problem)[:_SHOWN]}. {hint}") from None
