"""A NetCDF file as netCDF-C reads it and xarray decodes it."""

import itertools
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import h5py
import netCDF4
import numpy as np

from vstore.builder.sources.source import SLAB_BYTES
from vstore.builder.sources.view import View
from vstore.commands.deep.direct import DirectFile, Truth, as_dates, decoded, unpacked, within
from vstore.schema.records import VariableRecord
from vstore.schema.values import Array, lineage


@contextmanager
def open_netcdf(
    view: View, path: str | None, time_names: Sequence[str], fallback: DirectFile
) -> Iterator[DirectFile]:
    """netCDF-C needs a file with a plain name: a link to `path`, or else a copy of the view."""
    with tempfile.TemporaryDirectory(prefix="vstore-") as folder:
        name = os.path.join(folder, "source.nc")
        if path:
            os.symlink(path, name)
        else:
            with open(name, "wb") as copy:
                copy.writelines(view.read(at, SLAB_BYTES) for at in range(0, view.size, SLAB_BYTES))
        try:
            dataset = netCDF4.Dataset(name)
        except (OSError, UnicodeError):
            yield fallback
            return
        with dataset:
            dataset.set_auto_maskandscale(False)
            dataset.set_auto_chartostring(False)
            yield NetcdfFile(dataset, time_names, fallback)


class NetcdfFile:
    """There are no `time_names` where the time does not come from the variables as they are."""

    def __init__(self, dataset: Any, time_names: Sequence[str], fallback: DirectFile) -> None:
        self._dataset, self._time_names, self._fallback = dataset, time_names, fallback

    def read(self, variable: VariableRecord, box: Sequence[slice]) -> Truth | None:
        try:
            declared = self._dataset[variable.source]
            stored = _stored(declared, within(box, declared.shape))
        except (IndexError, RuntimeError, UnicodeError):
            # netCDF-C hides some HDF5 datasets and lacks some filters. Damage fails there too.
            return self._fallback.read(variable, box)
        attrs = vars(declared)
        default = netCDF4.default_fillvals.get(stored.dtype.str[1:])
        if stored.dtype.kind not in "iuf" or "_FillValue" in attrs or default is None:
            return decoded(stored, attrs, variable)
        is_default = stored == stored.dtype.type(default)
        if stored.itemsize == 1 and is_default.any():
            is_default &= self._unwritten(variable.source, box)
        if variable.coding.time_units:
            stored = np.where(is_default, stored.dtype.type(0), stored)
        truth = decoded(stored, attrs, variable)
        return truth and replace(truth, may_be_missing=is_default)

    def _unwritten(self, path: str, box: Sequence[slice]) -> Array:
        """For bytes, the default fill is a number wherever someone wrote it."""
        cells = np.zeros([part.stop - part.start for part in box], bool)
        if not self._dataset.data_model.startswith("NETCDF4"):
            return cells
        with h5py.File(self._dataset.filepath(), "r", locking=False) as file:
            array = file[path]
            if array.chunks is None:
                return np.full(cells.shape, array.id.get_storage_size() == 0)
            sides = list(zip(box, array.chunks, strict=True))
            for corner in itertools.product(
                *(range(p.start // n * n, p.stop, n) for p, n in sides)
            ):
                if array.id.get_chunk_info_by_coord(corner).byte_offset is None:
                    cut = (
                        slice(max(at - part.start, 0), at + side - part.start)
                        for at, (part, side) in zip(corner, sides, strict=True)
                    )
                    cells[tuple(cut)] = True
        return cells

    def stamps(self, variable: VariableRecord, steps: slice) -> list[Truth]:
        for path in lineage(variable.source.rpartition("/")[0]):
            variables = (self._dataset[path] if path else self._dataset).variables
            time = next((variables[name] for name in self._time_names if name in variables), None)
            if time is None:
                continue
            if _dates(time, steps) is None:
                return []
            along = (v for v in variables.values() if v.dimensions == time.dimensions)
            return [found for other in along if (found := _dates(other, steps))]
        return []


def _stored(declared: Any, box: tuple[slice, ...]) -> Array:
    values = np.asarray(declared[box or ...])
    return values.astype(values.dtype.newbyteorder("="))


def _dates(declared: Any, steps: slice) -> Truth | None:
    attrs = vars(declared)
    if declared.ndim > 1 or " since " not in str(attrs.get("units")):
        return None
    stored = np.atleast_1d(_stored(declared, (steps,) * declared.ndim))
    if stored.dtype.kind not in "iuf" or len(stored) != steps.stop - steps.start:
        return None
    return as_dates(unpacked(stored, attrs), attrs["units"], attrs.get("calendar", "standard"))
