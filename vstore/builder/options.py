"""Build options: one name as a flag, a key of the config file and a keyword."""

import os
import reprlib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import msgspec
import numpy as np
from msgspec import Meta, Struct

from vstore.builder.name_patterns import name_pattern
from vstore.errors import UsageError, printable, unknown_name
from vstore.schema import dates
from vstore.schema.time_units import require_time_units
from vstore.schema.values import Attrs
from vstore.storage.location import PathLike
from vstore.storage.yaml_file import read_yaml

_TIME_SOURCES = ("time", "time_from_name", "time_from_attr")
_SCANNING = ("variables", "group", "static", "stack", "forecasts", "time_units", *_TIME_SOURCES)
_PLANNING = (*_SCANNING, "on_overlap", "misfits", "accumulated")
# Remembered, these would drop steps or contact a cluster without anyone asking.
_THIS_RUN_ONLY = {"prune", "jobs", "scheduler"}
_PLACES = ("source", "store")
_MOST_MISTAKES, _LONGEST_KEY = 10, 80
_YES_OR_NO = {"yes": True, "on": True, "no": False, "off": False}
_short = reprlib.Repr(maxlevel=2, maxstring=200, maxother=200).repr


class Options(Struct, frozen=True, omit_defaults=True):
    include: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()
    variables: tuple[str, ...] = ()
    group: str = ""
    time: str = ""
    time_units: str = ""
    time_from_name: str = ""
    time_from_attr: str = ""
    on_overlap: Literal["error", "first", "last"] = "error"
    misfits: Literal["auto", "copy", "segment"] = "auto"
    static: tuple[str, ...] = ()
    stack: tuple[str, ...] = ()
    accumulated: dict[str, str] = {}
    forecasts: bool = False
    checksum: bool = False
    prune: bool = False
    jobs: Annotated[int, Meta(gt=0)] | None = None
    scheduler: str = ""

    @classmethod
    def checked(cls, values: Attrs, origin: str = "") -> Self:
        """Options from user input, with each mistake named by its key."""
        types = {field.name: field.type for field in msgspec.structs.fields(cls)}
        known = [*types, *(_PLACES if origin else ())]
        unknown = [key for key in values if key not in known]
        mistakes = [
            unknown_name("option", key[:_LONGEST_KEY], known) for key in unknown[:_MOST_MISTAKES]
        ]
        settings = {}
        for key in filter(types.__contains__, values):
            try:
                settings[key] = _setting(key, values[key], types[key])
            except (ValueError, TypeError, msgspec.ValidationError) as error:
                mistakes.append(f"{key}: {str(error).rstrip('.')} (got {_short(values[key])}).")
        if len(chosen := [key for key in _TIME_SOURCES if values.get(key)]) > 1:
            mistakes.append(f"Give only one of {' and '.join(chosen)}.")
        if mistakes:
            raise UsageError(printable(*(f"{origin}: {m}" if origin else m for m in mistakes)))
        return cls(**settings)

    def remembered(self) -> Attrs:
        """As JSON has them, so that they can be compared with a catalog's."""
        settings = msgspec.json.decode(msgspec.json.encode(self))
        return {
            key: value for key, value in settings.items() if key not in _THIS_RUN_ONLY and value
        }

    def for_planning(self) -> Attrs:
        """The options that shape a plan, whether they were given or are defaults."""
        return {name: getattr(self, name) for name in _PLANNING}

    def for_scanning(self) -> Attrs:
        """The options that shape a file's record: when one changes, every file is scanned anew."""
        return {key: value for key, value in self.remembered().items() if key in _SCANNING}


def overriding(given: Attrs, weaker: Attrs) -> Attrs:
    """The `given` options, and `weaker` ones for the rest. Only one may say where time is."""
    if any(given.get(key) for key in _TIME_SOURCES):
        weaker = {key: value for key, value in weaker.items() if key not in _TIME_SOURCES}
    return weaker | given


def _texts(value: Any) -> list[str]:
    given = [os.fspath(value)] if isinstance(value, str | os.PathLike) else list(value)
    return [text.strip() for text in msgspec.convert(given, list[str]) if text.strip()]


def _names(value: Any) -> list[str]:
    return list(filter(None, (part.strip(" /") for n in _texts(value) for part in n.split(","))))


def _accumulations(value: Any) -> dict[str, str]:
    """From a mapping, or from texts such as "tp=24h". Durations get one spelling."""
    if isinstance(value, Mapping):
        pairs = list(value.items())
    else:
        pairs = [text.partition("=")[::2] for text in _names(value)]
    found: dict[str, str] = {}
    for name, since in pairs:
        if (word := str(since).strip().lower()) not in ("run", "step"):
            try:
                length = dates.parse_duration(since)
            except UsageError:
                length = 0
            if length < dates.SECOND:
                raise ValueError("give NAME=run, NAME=step or a duration, such as tp=24h")
            word = dates.format_duration(length)
        if found.setdefault(str(name).strip(" /"), word) != word:
            raise ValueError(f"{name} is given twice")
    return dict(sorted(found.items()))


_SPELLINGS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("include", "exclude"), _texts),
    **dict.fromkeys(("variables", "static", "stack"), _names),
    "accumulated": _accumulations,
    "group": lambda group: msgspec.convert(group, str).strip("/"),
}
_CHECKS: dict[str, Callable[[str], object]] = {
    "time_units": require_time_units,
    "time_from_name": name_pattern,
}


def _setting(key: str, value: Any, kind: Any) -> Any:
    value = value.strip() if isinstance(value, str) else value
    value = value.item() if isinstance(value, np.generic) else value
    if get_origin(kind) is Literal:
        if (value := str(value).lower()) not in get_args(kind):
            raise ValueError(f"give one of {', '.join(map(repr, get_args(kind)))}")
    elif kind is bool and isinstance(value, str):
        value = _YES_OR_NO.get(value.lower(), value)
    elif key in _SPELLINGS:
        value = _SPELLINGS[key](value)
    setting = msgspec.convert(value, kind, strict=False)
    if setting and key in _CHECKS:
        _CHECKS[key](setting)
    return setting


def _key_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def read_config(path: PathLike) -> tuple[Attrs, dict[str, str]]:
    """The checked options in a YAML file, and its `source` and `store` if it names them."""
    file = Path(path).expanduser()
    try:
        document = read_yaml(file)
    except UsageError as error:
        raise UsageError(f"In the config file {file}: {error}") from None
    if not isinstance(document, dict):
        raise UsageError(
            f"{file}: expected lines of `key: value` with a plain space, such as `misfits: copy`."
        )
    for name, count in Counter(map(_key_name, document)).items():
        if count > 1:
            raise UsageError(f"{file}: the key {_short(name)} is given twice.")
    values = {_key_name(key): value for key, value in document.items() if value is not None}
    Options.checked(values, str(file))
    places = {}
    for key in values.keys() & _PLACES:
        if not isinstance(values[key], str | int):
            raise UsageError(
                f"{file}: {key}: expected one path or URL (got {_short(values[key])})."
            )
        place = str(values.pop(key)).strip()
        places[key] = place if "://" in place else str(file.parent / os.path.expanduser(place))
    return values, places
