"""Names for GRIB variables: cfgrib's, made longer only where two would be the same.

The parser applies the rule to one file, and the planner again to the whole archive.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple, Self

from vstore.schema.values import Attrs

CODEC = "vstore.grib"
ADDRESS = "@"
"""Begins the name by which a file's variable is known with any version of ecCodes."""
GRID_NAMES = ("latitude", "longitude", "y", "x", "values")
TOTAL, SINGLE = "total", "single"

_RESERVED = {*GRID_NAMES, "time", "step", "valid_time", "number"}
_ATTRIBUTES = {
    "quantity": "GRIB_quantity",
    "level_type": "GRIB_typeOfLevel",
    "step_type": "GRIB_stepType",
    "variant": "GRIB_variant",
    "process": "GRIB_process",
    "parameter": "GRIB_paramId",
    "grid": "GRIB_grid",
}
_PLAIN = {"level_type": ("isobaricInhPa", "hybrid", "surface"), "step_type": ("instant",)}
"""The values that add nothing to a name, best first. For the other aspects that is none."""

_PRESSURE = {"standard_name": "air_pressure", "positive": "down", "stored_direction": "decreasing"}
_DEPTH = {"standard_name": "depth", "units": "m", "positive": "down"}
COORDINATES: dict[str, Attrs] = {
    "latitude": {"standard_name": "latitude", "units": "degrees_north"},
    "longitude": {"standard_name": "longitude", "units": "degrees_east"},
    "number": {"standard_name": "realization", "long_name": "ensemble member", "units": "1"},
    "directionNumber": {"long_name": "direction bin", "units": "1"},
    "frequencyNumber": {"long_name": "frequency bin", "units": "1"},
}
LEVELS: dict[str, Attrs] = {
    "isobaricInhPa": _PRESSURE | {"units": "hPa"},
    "isobaricInPa": _PRESSURE | {"units": "Pa"},
    "heightAboveGround": {"standard_name": "height", "units": "m", "positive": "up"},
    "heightAboveSea": {"standard_name": "altitude", "units": "m", "positive": "up"},
    "hybrid": {"standard_name": "model_level_number", "units": "1", "positive": "down"},
    "theta": {"standard_name": "air_potential_temperature", "units": "K", "positive": "up"},
    "depthBelowSea": _DEPTH,
}
ABOVE_THE_SURFACE = {
    **dict.fromkeys(("167", "168"), ("heightAboveGround", 2.0)),
    **dict.fromkeys(("165", "166", "207"), ("heightAboveGround", 10.0)),
    **dict.fromkeys(("228246", "228247"), ("heightAboveGround", 100.0)),
    "151": ("meanSea", 0.0),
}
"""By parameter, the level in edition 2 of fields that ECMWF's edition 1 puts on the surface."""


def level_attributes(level_type: str) -> Attrs:
    return {"long_name": level_type, "axis": "Z"} | LEVELS.get(level_type, {})


class Identity(NamedTuple):
    """What the fields of one variable share, in the order in which it enters their name."""

    quantity: str
    level_type: str
    step_type: str
    variant: str = ""
    process: str = ""
    layer: str = ""
    single: str = ""
    """Marks a forecast without a member's number, beside an ensemble."""
    period: str = ""
    parameter: str = "0"
    grid: str = ""

    @classmethod
    def from_attributes(cls, attrs: Attrs) -> Self:
        """Without the aspects that depend on which other fields there are."""
        return cls(**{aspect: str(attrs.get(key, "")) for aspect, key in _ATTRIBUTES.items()})

    def attributes(self) -> Attrs:
        attrs: Attrs = {key: getattr(self, aspect) for aspect, key in _ATTRIBUTES.items()}
        attrs["GRIB_paramId"] = int(self.parameter)
        return {key: value for key, value in attrs.items() if value != ""}

    def longer_names(self) -> tuple[str, ...]:
        """Every name but the bare quantity that it may get among other variables."""
        *aspects, grid = self[1:]
        choices = [*(("", part) for part in aspects if part), ("", grid.partition("_")[0], grid)]
        names = (_joined(self.quantity, *parts) for parts in itertools.product(*choices))
        return tuple(dict.fromkeys(name for name in names if name != self.quantity))


def _joined(*parts: str) -> str:
    return "_".join(filter(None, parts))


def layer_word(bottom: float | None) -> str:
    return "" if bottom is None else f"to{bottom:g}".replace("-", "m").replace(".", "p")


def period_word(seconds: int) -> str:
    hours, rest = divmod(seconds, 3600)
    return f"{seconds}s" if rest else f"{hours}h"


def with_any_period(name: str) -> str:
    """One file cannot tell a field's pattern of periods, so it has `TOTAL` stand for each."""
    return re.sub(r"_\d+[hs]_*?(?=_[^_]|$)", f"_{TOTAL}", name)


def grid_suffixes(labels: Iterable[str]) -> dict[str, str]:
    """By label: nothing for the only grid, else its shape, and its hash where shapes agree."""
    shapes = {label: label.partition("_")[0] for label in labels if label}
    if len(shapes) == 1:
        return dict.fromkeys(shapes, "")
    counts = Counter(shapes.values())
    return {label: label if counts[shape] > 1 else shape for label, shape in shapes.items()}


def with_suffix(name: str, suffix: str) -> str:
    return _joined(name, suffix)


def shortest_names(identities: Collection[Identity]) -> dict[Identity, str]:
    """Aspect by aspect, variables that still share a name add that in which they differ."""
    reserved = _RESERVED | {identity.level_type for identity in identities}
    suffixes = grid_suffixes(identity.grid for identity in identities)
    names = {i: f"{i.quantity}_field" if i.quantity in reserved else i.quantity for i in identities}
    for at, aspect in enumerate(Identity._fields[1:], start=1):
        values = defaultdict(set)
        for identity, name in names.items():
            values[name].add(identity[at])
        for identity, name in names.items():
            value = identity[at]
            best = next((plain for plain in _PLAIN.get(aspect, ()) if plain in values[name]), None)
            if len(values[name]) > 1 and value != best:
                names[identity] = _joined(name, suffixes.get(value, value))
    return names
