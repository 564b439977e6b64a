"""A NetCDF4 file, or any HDF5 file read as one."""

import math
from collections.abc import Sequence
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  Registers zstd, Blosc and bzip2 with h5py.
import numpy as np
from h5py import h5s

from vstore.builder.sources import cf
from vstore.builder.sources.netcdf import references
from vstore.builder.sources.netcdf.header import Header
from vstore.builder.sources.netcdf.siblings import Declarations
from vstore.builder.sources.source import Chunks, FileVariable, require_readable
from vstore.builder.sources.view import View
from vstore.schema.records import unreadable
from vstore.schema.values import Array, Fingerprint, decode_text


def open_hdf5(view: View) -> h5py.File:
    try:
        return h5py.File(view.file())
    except OSError as error:
        raise unreadable(f"truncated, damaged or being written ({error})") from None


class HDF5Source:
    """`view` is the file from its signature on, which a user block of `start` bytes precedes."""

    def __init__(self, file: h5py.File, declarations: Declarations, view: View, start: int) -> None:
        self._view, self._start = view, start
        self._header = header = Header(file, declarations)
        self.groups, self.variables = header.groups, header.variables
        self.record_dims = header.record_dims
        self.targets: tuple[Fingerprint, ...] = ()

    def read(self, path: str, region: Sequence[slice]) -> Array:
        variable = self.variables[path]
        require_readable([variable])
        stored = self._header.stored[path]
        storage, shape = stored.storage, tuple(part.stop - part.start for part in region)
        is_whole = shape == storage.shape and not any(part.start for part in region)
        if is_whole and storage.span and storage.is_raw and variable.is_number:
            data = self._view.buffer(storage.span[0], math.prod(shape) * variable.itemsize)
            return np.frombuffer(data, variable.dtype).reshape(shape).copy()
        # HDF5 leaves the buffer alone where a file without fill was never written, and a
        # dataset may end before its unlimited dimension does.
        blank = cf.unwritten_value(variable) if variable.is_number else ""
        values = np.full(shape, blank, variable.dtype)
        present = tuple(
            slice(part.start, min(part.stop, size))
            for part, size in zip(region, storage.shape, strict=True)
        )
        if any(part.stop <= part.start for part in present):
            return values
        into = tuple(slice(0, part.stop - part.start) for part in present)
        if self._view.is_remote:
            self._view.expect(references.spans_within(stored, present))
        if not variable.is_number:
            texts = np.asarray(h5py.Dataset(stored.id)[present])
            values[into or ...] = texts if variable.dtype == "S1" else _decoded(texts)
        elif is_whole:
            stored.id.read(h5s.ALL, h5s.ALL, values)
        else:
            h5py.Dataset(stored.id).read_direct(values, present, into)
        return values

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        require_readable(variables)
        found = {}
        for variable in variables:
            stored = self._header.stored[variable.path]
            found[variable.path] = chunks = references.locate(self._view, stored)
            if self._start and chunks.table is not None:
                chunks.table[..., 1] += self._start * (chunks.table[..., 0] == 0)
        return found


def _decoded(texts: Array) -> Any:
    return np.vectorize(decode_text, [object])(texts)
