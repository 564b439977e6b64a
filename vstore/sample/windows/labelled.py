"""What a Reader takes from xarray: the types that are no plain numbers, and coordinates."""

from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from vstore.read.archive import Archive
from vstore.sample.regions import Spans
from vstore.schema import dates
from vstore.schema.values import Array, lineage
from vstore.storage.snapshot import Snapshot

if TYPE_CHECKING:
    import xarray as xr


@lru_cache(maxsize=8)
def _dataset(snapshot: Snapshot, path: str) -> "xr.Dataset":
    # Importing xarray takes longer than opening a store, and most readers never need it.
    from vstore.read.dataset import open_group

    return open_group(snapshot, path)


def dataset_of(group: Archive, name: str | None = None) -> "xr.Dataset":
    """The lazy dataset of the group, or of the ancestor from which it inherits a variable."""
    groups = group.snapshot.catalog.groups
    paths = (path for path in lineage(group.group) if name in groups[path].variables)
    return _dataset(group.snapshot, next(paths, group.group))


def time_dim(group: Archive) -> str:
    axis = group.snapshot.catalog.groups[group.group].axis
    assert axis is not None
    return axis.dim


def decoded_dtype(group: Archive, name: str) -> np.dtype[Any] | None:
    """The dtype that xarray gives to dates, durations, booleans and text; None for numbers."""
    variable = group.variables[name]
    coding = group.snapshot.catalog.entries(variable)[0].coding
    is_marked = "dtype" in variable.attrs or str(variable.attrs.get("units")) in dates.UNITS
    if not (is_marked or coding.time_units or group.dtype(name).kind in "SO"):
        return None
    dtype: np.dtype[Any] = dataset_of(group, name).variables[name].dtype
    return None if dtype.kind in "iuf" else dtype


def selection(variable: Any, spans: Spans) -> dict[Any, Any]:
    """Indexers for a region. Negative indices take xarray across the seam."""
    own = {dim: span for dim, span in spans.items() if dim in variable.dims}
    return {dim: slice(*span) if span[0] >= 0 else np.arange(*span) for dim, span in own.items()}


def read_decoded(group: Archive, name: str, steps: Array, spans: Spans) -> Array:
    """Time first, as `open_dataset` gives the values. A step of -1 is a missing date, or ''."""
    variable, dim = dataset_of(group, name).variables[name], time_dim(group)
    variable = variable.isel(selection(variable, spans))
    if dim not in variable.dims:
        return np.array(variable.to_numpy())[None]
    stored = variable.isel({dim: steps[steps >= 0]}).to_numpy()
    stored = np.moveaxis(stored, variable.dims.index(dim), 0)
    values = np.zeros((len(steps), *stored.shape[1:]), stored.dtype)
    values[steps >= 0] = stored
    if values.dtype.kind in "mM":
        values[steps < 0] = "NaT"
    elif values.dtype.kind == "O":
        values[steps < 0] = "" if group.dtype(name).kind in "SO" else np.nan
    return values
