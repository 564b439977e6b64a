"""The two ways in which a store is read: by the Reader, and by plain Zarr through Icechunk."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import xarray as xr

from vstore.read.archive import Archive
from vstore.sample.windows.contents import Contents
from vstore.schema.catalog import Variable
from vstore.schema.layout import axis_order
from vstore.schema.values import Array
from vstore.storage import repository
from vstore.storage.sessions import Address
from vstore.storage.snapshot import Snapshot


@dataclass(frozen=True)
class Place:
    """The Zarr array at `path`, which holds a variable of a group from step `start` on."""

    address: Address
    group: str
    name: str
    path: str
    start: int

    @property
    def variable(self) -> Variable:
        return _group_reader(self.address, self.group).variables[self.name]


@dataclass(frozen=True)
class Served:
    """Values with time first, and the stamps of their steps if they have any."""

    values: Array
    stamps: Array | None
    units: str
    unpacks_in_float64: bool = False
    """Zarr's attributes have no float32, so a float32 `scale_factor` loses its type."""


@lru_cache(maxsize=4)
def _group_reader(address: Address, group: str) -> Archive:
    return Archive(Snapshot(address), group, threads=1, cache_bytes=0)


@lru_cache(maxsize=4)
def _plain_dataset(address: Address, group: str) -> xr.Dataset:
    assert address.source is not None
    session = repository.session_through_manifests(
        address.store, address.snapshot_id, address.source
    )
    dataset: xr.Dataset = xr.open_zarr(
        session.store,
        group=group or None,
        chunks=None,
        consolidated=False,
        concat_characters=False,
        decode_timedelta=False,
    )
    return dataset


def from_reader(place: Place, steps: slice, space: Sequence[slice]) -> Served:
    group = _group_reader(place.address, place.group)
    variable = group.variables[place.name]
    # A dimension that occurs twice has one span, which must cover both of its parts.
    spans = {
        dim: (0, size) if variable.dims.count(dim) > 1 else (part.start, part.stop)
        for dim, size, part in zip(variable.dims, variable.shape, space, strict=True)
    }
    cut = (
        p if variable.dims.count(d) > 1 else slice(None)
        for d, p in zip(variable.dims, space, strict=True)
    )
    indices = place.start + np.arange(steps.start, steps.stop)
    stamps = None if variable.time_axis is None else group.axis.to_dates(group.axis.ticks[indices])
    values = Contents(group, [place.name], spans, {}).read(indices)[place.name]
    if values.ndim == len(space):
        values = _characters(values, variable.shape[-1])[..., space[-1]]
    return Served(values[:, *cut], stamps, str(variable.attrs.get("units")))


def _characters(texts: Array, length: int) -> Array:
    """The Reader joins a file's characters, as xarray does."""
    encoded = [text.encode() if isinstance(text, str) else text for text in texts.flat]
    return np.array(encoded, f"S{length}").view("S1").reshape(*texts.shape, length)


def from_plain_zarr(place: Place, steps: slice, space: Sequence[slice]) -> Served:
    """It follows Icechunk's manifests, where the Reader has its own index."""
    catalog = _group_reader(place.address, place.group).snapshot.catalog
    # A segment may order its dimensions otherwise than its variable does.
    dims, layout = place.variable.dims, catalog.arrays[place.path].layout
    box = layout.with_time(steps, [space[axis] for axis in axis_order(dims, layout.dims)])
    with repository.translate_errors(place.address.store), warnings.catch_warnings(action="ignore"):
        dataset = _plain_dataset(place.address, place.path.rpartition("/")[0])
        array, stamps = dataset.variables[place.name], None
        values = layout.time_first(array[box].values)
        if layout.time_axis is not None:
            stamps = dataset.variables[array.dims[layout.time_axis]][steps].values
    values = values.transpose(0, *(axis + 1 for axis in axis_order(layout.dims, dims)))
    return Served(values, stamps, str(array.attrs.get("units")), unpacks_in_float64=True)
