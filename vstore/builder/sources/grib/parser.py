"""The VirtualiZarr parser of GRIB files."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import numpy as np
from virtualizarr.manifests import ManifestArray, ManifestGroup

from vstore.builder.sources.arrays import inlined, referenced
from vstore.builder.sources.grib import headers, names
from vstore.builder.sources.grib.headers import Field
from vstore.builder.sources.grib.remote import header_reader
from vstore.builder.sources.grib.variables import grouped, into_variables
from vstore.builder.sources.manifests import ParsedStore, view_at
from vstore.builder.sources.source import MAX_CHUNKS
from vstore.builder.sources.view import View, ViewStore
from vstore.codecs import grib
from vstore.codecs.grib import framing
from vstore.schema.layout import Coding, FieldCodec, Layout
from vstore.schema.periods import UNKNOWN, period_attributes
from vstore.schema.records import GribRecord, UnfitFileError
from vstore.schema.values import Array, Attrs, Ints

_SINCE_1970 = {"units": "seconds since 1970-01-01 00:00:00", "calendar": "proleptic_gregorian"}
_KEPT_KEYS = 4
"""One key that a store knows is enough to find a variable's name."""


@dataclass(frozen=True)
class GribParser:
    """Gives each variable as float32 along (time, number, level, *grid), one field a chunk.

    `time` is the valid time. With `forecasts` it is the run's start, and `step` follows it.
    """

    forecasts: bool = False

    def __call__(self, url: str, registry: Any) -> ParsedStore:
        store, _ = registry.resolve(url)
        view = store.view if isinstance(store, ViewStore) else view_at(url, registry)
        read = header_reader(view)
        try:
            variables = into_variables(_fields(read), partial(_same_values, view))
        except ValueError as error:
            raise _unreadable(str(error)) from None
        named = names.shortest_names(variables)
        refused = {
            named[identity]: reason
            for identity, fields in variables.items()
            if (reason := _refusal(fields))
        }
        readable = {named[i]: fields for i, fields in variables.items() if named[i] not in refused}
        if not self.forecasts:
            for name, fields in readable.items():
                _require_no_overlap(name, fields)
        everything = [field for fields in variables.values() for field in fields]
        frame = _Frame([f for fields in readable.values() for f in fields], self.forecasts)
        arrays = frame.coordinates()
        for name, fields in readable.items():
            attrs, _ = headers.attributes(fields[0], read)
            arrays[name] = frame.array(url, fields, attrs)
        root = ManifestGroup(arrays, attributes=dict(headers.attributes(everything[0], read)[1]))
        aliases = {name: i.longer_names() for i, name in named.items() if name in refused}
        aliases |= {name: _aliases(fields) for name, fields in readable.items()}
        records = {name: frame.record(fields) for name, fields in readable.items()}
        return ParsedStore(root, registry=registry, refused=refused, aliases=aliases, grib=records)


def _aliases(fields: Sequence[Field]) -> tuple[str, ...]:
    """Every name that some of the fields may get among those of other files."""
    identity = fields[0].identity
    bottoms = {field.bottom for field in fields}
    single = "" if "number" in fields[0].place else names.SINGLE
    period = names.TOTAL if fields[0].timing.statistic else ""
    choices = (
        identity._replace(layer=names.layer_word(bottom), single=single, period=period)
        for bottom in bottoms
    )
    return _address(fields), identity.quantity, *_longer_names(frozenset(choices))


@lru_cache(maxsize=1024)
def _longer_names(choices: frozenset[names.Identity]) -> tuple[str, ...]:
    """There are dozens for each variable, and the next file has the same variables."""
    return tuple(sorted({name for choice in choices for name in choice.longer_names()}))


def _address(fields: Sequence[Field]) -> str:
    return f"{names.ADDRESS}{fields[0].frame.stop}"


def _unreadable(found: str) -> UnfitFileError:
    return UnfitFileError("Files cannot be read as GRIB", found)


def _fields(read: framing.Read) -> list[Field]:
    fields = []
    for frame in framing.frames(read):
        try:
            fields.append(headers.describe(frame, read))
        except ValueError as error:
            raise ValueError(f"{error} (in the message at byte {frame.start:,})") from None
    if not fields:
        raise ValueError("it holds no GRIB message")
    return fields


def _same_values(view: View, a: Field, b: Field) -> bool:
    assert a.grid is not None
    values = np.empty((2, *a.grid.shape), "f4")
    for frame, out in zip((a.frame, b.frame), values, strict=True):
        grib.decode_into(frame.message(view.read), out)
    return np.array_equal(values[0], values[1], equal_nan=True)


def _refusal(fields: Sequence[Field]) -> str:
    if len({tuple(field.place) for field in fields}) > 1:
        return "only some of its fields name a member or level"
    return next((field.refusal for field in fields if field.refusal), "")


def _require_no_overlap(name: str, fields: Sequence[Field]) -> None:
    for alike in grouped(fields, lambda f: (f.timing.valid, *f.place.values())).values():
        if len(alike) > 1:
            a, b = (field.timing for field in alike[:2])
            valid, first, second = np.array([a.valid, a.run, b.run], "M8[s]")
            raise UnfitFileError(
                "Forecast runs overlap",
                f"the runs of {first} and {second} both reach {valid}",
                "Keep every run and lead with --forecasts.",
                name,
            )


class _Frame:
    """The dimensions that the variables of one file share."""

    def __init__(self, fields: Sequence[Field], forecasts: bool) -> None:
        self._forecasts = forecasts
        self._has_leads = any(field.lead for field in fields)
        self._grids = {field.grid.label: field.grid for field in fields if field.grid}
        self._suffixes = names.grid_suffixes(self._grids)
        values = defaultdict(set)
        for field in fields:
            for dim, value in self._place(field).items():
                values[dim].add(value)
        self._positions = {
            dim: {v: i for i, v in enumerate(sorted(found, reverse=_is_decreasing(dim)))}
            for dim, found in values.items()
        }

    def _place(self, field: Field) -> dict[str, float]:
        if field.is_static:
            return field.place
        if self._forecasts:
            return {"time": field.timing.run, "step": field.lead, **field.place}
        return {"time": field.timing.valid, **field.place}

    def _is_dimension(self, name: str) -> bool:
        return name in ("time", "step") or len(self._positions[name]) > 1

    def _attributes(self, name: str) -> Attrs:
        if name == "step":
            return {"standard_name": "forecast_period", "units": "seconds"}
        if name == "time" and self._forecasts:
            return {"standard_name": "forecast_reference_time"} | _SINCE_1970
        if name == "time":
            remark = {"GRIB_forecast": 1} if self._has_leads else {}
            return {"standard_name": "time", **_SINCE_1970, **remark}
        return names.COORDINATES.get(name, names.level_attributes(name)) | {"_stack": 1}

    def coordinates(self) -> dict[str, ManifestArray]:
        arrays = {}
        for name, positions in self._positions.items():
            dims: tuple[str, ...] = (name,) if self._is_dimension(name) else ()
            values = np.array(list(positions))
            arrays[name] = inlined(values if dims else values[0], dims, self._attributes(name))
        if "step" in arrays:
            valid = np.add.outer(list(self._positions["time"]), list(self._positions["step"]))
            attrs = {"standard_name": "time"} | _SINCE_1970
            arrays["valid_time"] = inlined(valid, ("time", "step"), attrs)
        for label, grid in self._grids.items():
            own = partial(names.with_suffix, suffix=self._suffixes[label])
            for name, (dims, values) in grid.coordinates.items():
                arrays[own(name)] = inlined(values, tuple(map(own, dims)), names.COORDINATES[name])
        return arrays

    def array(self, url: str, fields: Sequence[Field], attrs: Attrs) -> ManifestArray:
        first, grid = fields[0], fields[0].grid
        assert grid is not None
        own = partial(names.with_suffix, suffix=self._suffixes[grid.label])
        dims = [name for name in self._place(first) if self._is_dimension(name)]
        sizes = [len(self._positions[dim]) for dim in dims]
        if math.prod(sizes) > MAX_CHUNKS:
            raise _unreadable(f"its fields are scattered over {math.prod(sizes):,} places")
        spans = np.zeros((*sizes, *(1 for _ in grid.shape), 2), np.int64)
        for field in fields:
            place, frame = self._place(field), field.frame
            position = tuple(self._positions[dim][place[dim]] for dim in dims)
            spans[position] = frame.start, frame.stop - frame.start
        linked = [name for name in first.place if name not in dims]
        linked += ["valid_time"] if "step" in dims else []
        linked += [own(name) for name in grid.coordinates if name not in grid.dims]
        attrs = attrs | first.identity.attributes() | self._periods(fields)
        settings = first.product.codec_settings() if first.product else {}
        if linked:
            attrs["coordinates"] = " ".join(linked)
        layout = Layout(
            dtype="<f4",
            dims=(*dims, *map(own, grid.dims)),
            chunks=(*(1 for _ in dims), *grid.shape),
            time_axis=None,
            time_chunk=1,
            codecs=(FieldCodec.of(names.CODEC, **settings),),
        )
        return referenced(url, spans, layout, (*sizes, *grid.shape), Coding(), attrs)

    def _by_time(self, fields: Sequence[Field], values: Sequence[Any]) -> Array:
        """A value of each field along time and lead; `UNKNOWN` where none is, or they differ."""
        dims = ("time", "step") if self._forecasts else ("time",)
        found = defaultdict(set)
        for field, value in zip(fields, values, strict=True):
            place = self._place(field)
            found[tuple(self._positions[dim][place[dim]] for dim in dims)].add(value)
        shape = *(len(self._positions[dim]) for dim in dims), *np.shape(values[0])
        table = np.full(shape, UNKNOWN)
        for position, own in found.items():
            if len(own) == 1:
                table[position] = own.pop()
        return table

    def _periods(self, fields: Sequence[Field]) -> Attrs:
        if not (statistic := fields[0].timing.statistic):
            return {}
        offsets = [
            (t.period[0] - t.valid, t.period[1] - t.valid) if t.period else (UNKNOWN, UNKNOWN)
            for t in (field.timing for field in fields)
        ]
        table = self._by_time(fields, offsets)
        return period_attributes(statistic, table[..., 0], table[..., 1])

    def record(self, fields: Sequence[Field]) -> GribRecord:
        first, ages = fields[0], None
        assert first.grid is not None
        if not self._forecasts and any(field.lead for field in fields):
            ages = Ints.pack(self._by_time(fields, [field.lead * 10**6 for field in fields]))
        level_type = first.identity.level_type
        sides = {(f.place.get(level_type, 0.0), f.bottom) for f in fields if f.bottom is not None}
        return GribRecord(
            keys=tuple(sorted({field.key for field in fields})[:_KEPT_KEYS]),
            alias=_address(fields),
            ages=ages,
            bottoms=tuple(sorted(sides)),
            places=first.grid.places,
            edition=max(field.frame.edition for field in fields),
            is_repeat=first.identity.period == names.TOTAL,
        )


def _is_decreasing(dim: str) -> bool:
    return names.LEVELS.get(dim, {}).get("stored_direction") == "decreasing"
