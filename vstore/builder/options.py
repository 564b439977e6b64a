"""Build options: one name as a flag, a key of the config file and a keyword."""

import codecs
import os
from pathlib import Path
from typing import Any, Literal, Self

import yaml
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError, field_validator

from vstore.builder.name_patterns import name_pattern
from vstore.errors import UsageError, printable, unknown_name
from vstore.schema.time_units import require_time_units
from vstore.schema.values import Attrs, decode_text
from vstore.storage.location import PathLike

_TIME_SOURCES = ("time", "time_from_name", "time_from_attr")
_SCANNING = ("variables", "group", "static", "stack", "forecasts", "time_units", *_TIME_SOURCES)
# Remembered, these would drop steps or contact a cluster without anyone asking.
_THIS_RUN_ONLY = {"prune", "jobs", "scheduler"}
_PLACES = ("source", "store")


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", str_strip_whitespace=True)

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
    forecasts: bool = False
    checksum: bool = False
    prune: bool = False
    jobs: PositiveInt | None = None
    scheduler: str = ""

    @field_validator("include", "exclude", "variables", "static", "stack", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return [os.fspath(value)] if isinstance(value, str | os.PathLike) else value

    @field_validator("variables", "static", "stack")
    @classmethod
    def _split_at_commas(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(filter(None, (part.strip(" /") for n in names for part in n.split(","))))

    @field_validator("include", "exclude")
    @classmethod
    def _drop_empty(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(filter(None, patterns))

    @field_validator("on_overlap", "misfits", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("group")
    @classmethod
    def _without_slashes(cls, group: str) -> str:
        return group.strip("/")

    @field_validator("time_units")
    @classmethod
    def _cf_units(cls, units: str) -> str:
        if units:
            require_time_units(units)
        return units

    @field_validator("time_from_name")
    @classmethod
    def _date_pattern(cls, pattern: str) -> str:
        if pattern:
            name_pattern(pattern)
        return pattern

    @classmethod
    def checked(cls, values: Attrs, origin: str = "") -> Self:
        """Options from user input, with each mistake named by its key."""
        known = [*cls.model_fields, *(_PLACES if origin else ())]
        mistakes = [unknown_name("option", key, known) for key in values if key not in known]
        try:
            options = cls(**{key: values[key] for key in values if key in cls.model_fields})
        except ValidationError as error:
            for entry in error.errors():
                cause = entry["msg"].removeprefix("Value error, ")
                mistakes.append(f"{entry['loc'][0]}: {cause} (got {entry['input']!r}).")
        if len(chosen := [key for key in _TIME_SOURCES if values.get(key)]) > 1:
            mistakes.append(f"Give only one of {' and '.join(chosen)}.")
        if mistakes:
            raise UsageError(printable(*(f"{origin}: {m}" if origin else m for m in mistakes)))
        return options

    def over(self, weaker: Attrs) -> Self:
        """The options that were set here, and `weaker` ones for the rest."""
        given = self.model_dump(exclude_unset=True)
        if any(given.get(key) for key in _TIME_SOURCES):
            weaker = {key: value for key, value in weaker.items() if key not in _TIME_SOURCES}
        return self.checked(weaker | given)

    def remembered(self) -> Attrs:
        return self.model_dump(mode="json", exclude=_THIS_RUN_ONLY, exclude_defaults=True)

    def for_scanning(self) -> Attrs:
        """The options that shape a file's record: when one changes, every file is scanned anew."""
        return {key: value for key, value in self.remembered().items() if key in _SCANNING}


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, of which YAML would silently keep the last."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := _key_name(key.value)) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {name!r} is given twice", problem_mark=key.start_mark
                )
            seen.add(name)
        return super().construct_mapping(node, deep)


def _key_name(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def read_config(path: PathLike) -> tuple[Options, dict[str, str]]:
    """The options in a YAML file, and its `source` and `store` if it names them."""
    file = Path(path).expanduser()
    try:
        raw = file.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the config file {file}: {error.strerror}.") from None
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = raw.decode("utf-16", "replace")
    else:
        text = decode_text(raw.removeprefix(codecs.BOM_UTF8))
    try:
        document = yaml.load(text.replace("\xa0", " ").expandtabs(2), _Loader) or {}
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{file}, line {mark.line + 1}" if mark else file
        cause = getattr(error, "problem", None) or str(error).partition("\n")[0]
        hint = "" if "twice" in cause else " Put values that start with * or % in quotes."
        raise UsageError(f"{where}: {cause}.{hint}") from None
    if not isinstance(document, dict):
        raise UsageError(f"{file}: expected lines of `key: value`, such as `misfits: copy`.")
    values = {_key_name(key): value for key, value in document.items() if value is not None}
    places = {}
    for key in values.keys() & _PLACES:
        if not isinstance(values[key], str | int):
            raise UsageError(f"{file}: {key}: expected one path or URL (got {values[key]!r}).")
        place = str(values[key])
        places[key] = place if "://" in place else str(file.parent / os.path.expanduser(place))
    return Options.checked(values, str(file)), places
