"""What surrounds the fields of a composite: its times, its grid and the links to both."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Any

import numpy as np
from virtualizarr.manifests import ManifestArray, ManifestGroup

from vstore.builder.sources.arrays import inlined
from vstore.builder.sources.manifests import ParsedStore
from vstore.builder.sources.radar import grids
from vstore.schema.periods import period_attributes
from vstore.schema.values import Attrs

RAIN_AMOUNT = {"standard_name": "lwe_thickness_of_precipitation_amount", "units": "mm"}
RAIN_RATE = {"standard_name": "lwe_precipitation_rate", "units": "mm h-1"}
REFLECTIVITY = {"standard_name": "equivalent_reflectivity_factor", "units": "dBZ"}

_SECONDS = {"units": "seconds since 1970-01-01 00:00:00", "calendar": "proleptic_gregorian"}


def _nearest_minute(time: datetime) -> datetime:
    return (time + timedelta(seconds=30)).replace(second=0)


def accumulation(start: datetime, end: datetime, valid: datetime) -> Attrs:
    """The attributes of rain that fell between two times, if they span a period.

    Producers give the times of their scans, whose odd seconds would leave gaps between periods.
    """
    first, last = (int((_nearest_minute(time) - valid).total_seconds()) for time in (start, end))
    if first >= last:
        return {}
    return {"accumulation_minutes": (last - first) // 60} | period_attributes("sum", first, last)


def all_refused(refused: Mapping[str, str], registry: Any) -> ParsedStore:
    """A sound file with nothing that can be read exactly, which `variables` can then pass over."""
    return ParsedStore(ManifestGroup({}, attributes={}), registry=registry, refused=refused)


@dataclass(frozen=True)
class Frame:
    """When and where a file's fields are.

    `valid` is one time, or one for each step of fields that have the dimension `time`. `run` is
    the start of a forecast. `grid` is None if the file does not say where its cells lie.
    """

    grid: grids.Grid | None
    valid: datetime | Sequence[datetime]
    run: datetime | None = None

    def links(self) -> Attrs:
        """The attributes with which a field names its coordinates."""
        names = ["time"]
        if self.run:
            names += ["forecast_reference_time", "forecast_period"]
        if not self.grid:
            return {"coordinates": " ".join(names)}
        return {"coordinates": " ".join([*names, "lat", "lon"]), "grid_mapping": "crs"}

    def store(
        self,
        fields: Mapping[str, ManifestArray],
        attrs: Attrs,
        registry: Any,
        refused: Mapping[str, str] | None = None,
    ) -> ParsedStore:
        arrays = {**fields, **self._times(), **(grids.coordinates(self.grid) if self.grid else {})}
        root = ManifestGroup(arrays, attributes=attrs)
        return ParsedStore(root, registry=registry, refused=refused)

    def _times(self) -> dict[str, ManifestArray]:
        valid = np.array(self.valid, "M8[s]").astype("i8")
        dims = ("time",) if valid.ndim else ()
        times = {"time": inlined(valid, dims, {"standard_name": "time", **_SECONDS})}
        if self.run:
            run = np.array(self.run, "M8[s]").astype("i8")
            times["forecast_reference_time"] = inlined(
                run, (), {"standard_name": "forecast_reference_time", **_SECONDS}
            )
            times["forecast_period"] = inlined(
                valid - run, dims, {"standard_name": "forecast_period", "units": "seconds"}
            )
        return times
