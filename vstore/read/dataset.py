"""A group of a snapshot as a lazy xarray Dataset on the tuned read path."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends import BackendArray
from xarray.core import indexing  # The module that xarray's guide to backends prescribes.

from vstore.errors import UsageError
from vstore.read.archive import Archive
from vstore.read.lazy_dates import with_missing_dates
from vstore.read.plan import Request
from vstore.schema.catalog import Variable
from vstore.schema.layout import Coding
from vstore.schema.values import Array, Attrs
from vstore.storage.snapshot import Snapshot

_MOST_BYTES_AT_ONCE = 1 << 28


class LazyVariable(BackendArray):
    """Physical values if `decoded`; else stored ones, for xarray to decode."""

    def __init__(
        self, archive: Archive, name: str, steps: int, dtype: np.dtype[Any], decoded: bool
    ) -> None:
        self._archive, self._name, self._decoded = archive, name, decoded
        variable = archive.variables[name]
        self.shape, self.dtype = variable.with_time(steps, variable.shape), dtype

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Array:
        support = indexing.IndexingSupport.OUTER
        return np.asarray(indexing.explicit_indexing_adapter(key, self.shape, support, self._read))

    def _read(self, key: tuple[int | slice | Array, ...]) -> Array:
        variable = self._archive.variables[self._name]
        wanted = [_indices(part, size) for part, size in zip(key, self.shape, strict=True)]
        steps = np.zeros(1, int) if variable.time_axis is None else wanted.pop(variable.time_axis)
        out = np.empty((len(steps), *map(len, wanted)), self.dtype)
        if out.size:
            self._gather(steps, wanted, out)
        out = out[0, ...] if variable.time_axis is None else np.moveaxis(out, 0, variable.time_axis)
        return out[
            (*(0 if isinstance(part, int | np.integer) else slice(None) for part in key), ...)
        ]

    def _gather(self, steps: Array, wanted: list[Array], out: Array) -> None:
        starts = [int(indices.min()) for indices in wanted]
        if all((np.diff(indices) == 1).all() for indices in wanted):
            self._fill(steps, starts, out)
            return
        # Scattered cells are picked from their bounding box, a few steps at a time.
        picks = np.ix_(*(indices - indices.min() for indices in wanted))
        box = [int(pick.max()) + 1 for pick in picks]
        batch = max(1, _MOST_BYTES_AT_ONCE // (int(np.prod(box)) * self.dtype.itemsize))
        for at in range(0, len(steps), batch):
            own = steps[at : at + batch]
            part = self._archive.executor.buffers.empty((len(own), *box), self.dtype)
            self._fill(own, starts, part)
            out[at : at + batch] = part[(slice(None), *picks)]

    def _fill(self, steps: Array, starts: list[int], out: Array) -> None:
        request = Request(self._name, steps, starts, out.shape[1:])
        self._archive.fill([request], [out], decoded=self._decoded)


def _indices(part: int | slice | Array, size: int) -> Array:
    return np.arange(*part.indices(size)) if isinstance(part, slice) else np.atleast_1d(part) % size


def _time_chunks(archive: Archive, variable: Variable, steps: int) -> int | tuple[int, ...]:
    """Dask's chunks follow the stored ones, across segments and the holes between them."""
    entries = archive.snapshot.catalog.entries(variable)
    if entries[0].steps == steps:
        return entries[0].layout.time_chunk
    edges = {0, steps}
    for segment, entry in zip(variable.segments, entries, strict=True):
        stop = segment.start + entry.steps
        edges.update(range(segment.start, stop, entry.layout.time_chunk), [stop])
    return tuple(np.diff(sorted(edges)).tolist())


def _lazy(archive: Archive, name: str, dim: str, steps: int, unmask: bool) -> Any:
    variable, catalog = archive.variables[name], archive.snapshot.catalog
    layout, uniform = catalog.entries(variable)[0].layout, catalog.stored_form(variable, steps)
    stored, coding = uniform or (archive.dtype(name), Coding())
    own = dict(variable.attrs)
    if unmask and own.get("dtype") == "bool" and archive.dtype(name).kind == "f":
        del own["dtype"]  # As a boolean, what is missing would be true.
    # Dates and durations are masked by xarray, which keeps their integers exact.
    is_plain = stored.kind in "iuf" and not coding.time_units and "dtype" not in own
    decoded = not uniform or (unmask and is_plain)
    if not uniform and not unmask:
        raise UsageError(
            f"The segments of {name} differ in type, packing or fill value, so it has no one raw "
            "form. Leave mask_and_scale on, or open a segment's group with xr.open_zarr."
        )
    packing = coding.packing_attributes(layout.dtype)
    attrs: Attrs = own | coding.time_attributes() | ({} if decoded else packing)
    chunks = dict(zip(layout.dims, layout.chunks, strict=True))
    time_chunks = (
        {} if variable.time_axis is None else {dim: _time_chunks(archive, variable, steps)}
    )
    encoding: Attrs = {"preferred_chunks": chunks | time_chunks}
    if decoded and uniform:
        encoding |= packing | {"dtype": stored}
        encoding.pop("missing_value", None)  # xarray writes no variable with two fill values.
    array = LazyVariable(archive, name, steps, archive.dtype(name) if decoded else stored, decoded)
    dims = variable.with_time(dim, variable.dims)
    return xr.Variable(dims, indexing.LazilyIndexedArray(array), attrs, encoding)


def open_group(
    snapshot: Snapshot, path: str, *, mask_and_scale: Any = True, **decoding: Any
) -> xr.Dataset:
    group = snapshot.catalog.groups[path]
    # Dask's chunks and xarray's own cache do the keeping here.
    archive = Archive(snapshot, path, threads=None, cache_bytes=0)
    dim, steps = group.axis.dim if group.axis else "", group.steps
    dropped = decoding.pop("drop_variables", None)
    dropped = {dropped} if isinstance(dropped, str) else set(dropped or ())
    variables = {
        name: _lazy(archive, name, dim, steps, _choice(mask_and_scale, name))
        for name in group.variables
        if name not in dropped
    }
    indexed = {
        name: variables.pop(name) for name in list(variables) if variables[name].dims == (name,)
    }
    options: Attrs = {
        key: decoding[key] for key in ("decode_times", "use_cftime") if key in decoding
    }
    bounds = {str(variable.attrs.get("bounds")) for variable in group.variables.values()}
    for name in variables.keys() - bounds:
        coding = _coding_of_dates(archive, name, variables[name])
        if (
            coding
            and _choice(mask_and_scale, name)
            and _choice(options.get("decode_times", True), name)
        ):
            variables[name] = with_missing_dates(name, variables[name], coding, options)
    raw = xr.Dataset(variables, xr.Coordinates(indexed, indexes={}), dict(group.attrs))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Unable to decode time axis into full numpy.datetime64")
        decoded = xr.decode_cf(raw, mask_and_scale=mask_and_scale, **decoding)
    for key, variable in raw.variables.items():
        # decode_cf records the dtype that it was given, which for decoded values is not the file's.
        decoded.variables[key].encoding |= variable.encoding
    return decoded


def _coding_of_dates(archive: Archive, name: str, stored: Any) -> Coding | None:
    """None unless the variable holds dates, of which some may be missing."""
    coding = archive.snapshot.catalog.entries(archive.variables[name])[0].coding
    is_dates = coding.time_units and stored.attrs.get("units") == coding.time_units
    return (
        coding if is_dates and stored.size and (coding.fills or stored.dtype.kind == "f") else None
    )


def _choice(option: Any, name: str) -> bool:
    return bool(option.get(name, True) if isinstance(option, Mapping) else option)
