"""What a Reader takes from xarray: the types that are no plain numbers, and coordinates."""

from typing import TYPE_CHECKING, Any

import numpy as np

from vstore.read.archive import Archive
from vstore.sample.regions import Spans
from vstore.schema import dates
from vstore.schema.values import Array, lineage

if TYPE_CHECKING:
    import xarray as xr


def dataset_of(archive: Archive, name: str | None = None) -> "xr.Dataset":
    """The lazy dataset of the group, or of the ancestor from which it inherits a variable."""
    # Importing xarray takes longer than opening a store, and most readers never need it.
    from vstore.read.dataset import open_group

    groups = archive.snapshot.catalog.groups
    paths = (path for path in lineage(archive.group) if name in groups[path].variables)
    path = next(paths, archive.group)
    return archive.cached(("dataset", path), lambda: open_group(archive.snapshot, path))


def time_dim(archive: Archive) -> str:
    axis = archive.snapshot.catalog.groups[archive.group].axis
    assert axis is not None
    return axis.dim


def decoded_dtype(archive: Archive, name: str) -> np.dtype[Any] | None:
    """The dtype that xarray gives to dates, durations, booleans and text; None for numbers."""
    variable = archive.variables[name]
    coding = archive.snapshot.catalog.entries(variable)[0].coding
    is_marked = "dtype" in variable.attrs or str(variable.attrs.get("units")) in dates.UNITS
    if not (is_marked or coding.time_units or archive.dtype(name).kind in "SO"):
        return None
    dtype: np.dtype[Any] = dataset_of(archive, name).variables[name].dtype
    return None if dtype.kind in "iuf" else dtype


def selection(variable: Any, spans: Spans) -> dict[Any, Any]:
    """Indexers for a region. Negative indices take xarray across the seam."""
    own = {dim: span for dim, span in spans.items() if dim in variable.dims}
    return {dim: slice(*span) if span[0] >= 0 else np.arange(*span) for dim, span in own.items()}


def read_decoded(archive: Archive, name: str, steps: Array, spans: Spans) -> Array:
    """As `open_dataset` gives the values, after the axes of `steps`. A step of -1 is NaT or ""."""
    variable, dim = dataset_of(archive, name).variables[name], time_dim(archive)
    variable = variable.isel(selection(variable, spans))
    if dim not in variable.dims:
        return np.array(np.broadcast_to(variable.to_numpy(), (*steps.shape, *variable.shape)))
    stored = variable.isel({dim: steps[steps >= 0]}).to_numpy()
    stored = np.moveaxis(stored, variable.dims.index(dim), 0)
    values = np.zeros((*steps.shape, *stored.shape[1:]), stored.dtype)
    values[steps >= 0] = stored
    if values.dtype.kind in "mM":
        values[steps < 0] = "NaT"
    elif values.dtype.kind == "O":
        values[steps < 0] = "" if archive.dtype(name).kind in "SO" else np.nan
    return values
