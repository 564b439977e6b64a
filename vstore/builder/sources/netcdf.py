"""One NetCDF file: netCDF-C reads its header, as it does for the file's other readers."""

import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import h5py
import hdf5plugin  # noqa: F401  Registers zstd, Blosc and bzip2 with h5py.
import netCDF4
import numpy as np
import xxhash

from vstore.builder.sources import cf, references
from vstore.builder.sources.source import MAGIC, Chunks, FileVariable
from vstore.builder.sources.view import View
from vstore.schema.records import unreadable
from vstore.schema.values import Array, Attrs, Fingerprint, decode_text, join_path

_HASHED_AT_ONCE = 1 << 16


def open_hdf5(view: View) -> Any:
    try:
        return h5py.File(view.file())
    except OSError as error:
        raise unreadable(f"truncated, damaged or being written ({error})") from None


@contextmanager
def open_view(view: View) -> Iterator["NetCDFSource"]:
    with tempfile.NamedTemporaryFile(suffix=".nc") as copy:
        shutil.copyfileobj(view.file(), copy)
        copy.flush()
        with open_netcdf(copy.name) as source:
            yield source


@contextmanager
def open_netcdf(path: str) -> Iterator["NetCDFSource"]:
    with open(path, "rb") as file:
        magic = file.read(8)
    if not magic:
        raise unreadable("the file is empty")
    with ExitStack() as stack:
        try:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                dataset = stack.enter_context(netCDF4.Dataset(path))
        except OSError as error:
            if not magic.startswith(MAGIC):
                raise unreadable(f"not a NetCDF file: it starts with {magic!r}") from None
            raise unreadable(f"truncated, damaged or being written ({error.strerror})") from None
        if dataset.disk_format not in ("HDF5", "NETCDF3"):
            raise unreadable(f"its format is {dataset.disk_format}")
        hdf5 = stack.enter_context(h5py.File(path)) if dataset.disk_format == "HDF5" else None
        skipped = [str(w.message).split("'")[1] for w in caught if "variable '" in str(w.message)]
        yield NetCDFSource(path, dataset, hdf5, skipped)


def _attributes(owner: Any) -> Attrs:
    def text(value: Any) -> Any:
        return decode_text(value.encode("latin-1")) if isinstance(value, str) else value

    attrs = {}
    for name in owner.ncattrs():
        try:
            value = owner.getncattr(name, encoding="latin-1")
        except (KeyError, AttributeError):
            continue  # Of a user-defined type, which no reader decodes values with.
        attrs[name] = [text(item) for item in value] if isinstance(value, list) else text(value)
    return attrs


class NetCDFSource:
    def __init__(self, path: str, dataset: Any, hdf5: Any, skipped: Sequence[str]) -> None:
        self._path, self._hdf5 = path, hdf5
        self._handles: dict[str, Any] = {}
        self._datasets: dict[str, Any] = {}
        self.groups: dict[str, Attrs] = {}
        self.variables = {name: FileVariable("", name, (), (), None, {}) for name in skipped}
        self.record_dims: set[str] = set()
        self.targets: tuple[Fingerprint, ...] = ()
        dataset.set_auto_maskandscale(False)
        dataset.set_auto_chartostring(False)
        self._collect(dataset, {})
        claimed, size = sum(v.nbytes for v in self.variables.values()), os.path.getsize(path)
        if hdf5 is None and claimed > size:
            raise unreadable(f"truncated: its header claims {claimed:,} bytes, it has {size:,}")

    def _collect(self, group: Any, inherited: dict[str, int]) -> None:
        path = group.path.strip("/")
        self.groups[path] = _attributes(group)
        # Asking an unlimited dimension's length visits every variable, so ask once.
        sizes = inherited | {name: len(dim) for name, dim in group.dimensions.items()}
        self.record_dims |= {name for name, dim in group.dimensions.items() if dim.isunlimited()}
        for name, handle in group.variables.items():
            dims = handle.dimensions
            shape = handle.shape if path else tuple(sizes[dim] for dim in dims)
            variable = FileVariable(path, name, dims, shape, None, _attributes(handle))
            self._handles[variable.path] = handle
            variable.dtype = self._dtype(handle, variable)
            self.variables[variable.path] = variable
        for child in group.groups.values():
            self._collect(child, sizes)

    def _dtype(self, handle: Any, variable: FileVariable) -> np.dtype[Any] | None:
        if handle.dtype is str:
            return np.dtype(object)
        if isinstance(handle.datatype, netCDF4.VLType | netCDF4.CompoundType):
            return None
        dtype: np.dtype[Any] = np.dtype(handle.dtype)
        if dtype.kind == "S":
            return dtype
        if self._hdf5 is None:
            return dtype.newbyteorder(">")
        return np.dtype(str(self._dataset(variable).dtype.str))

    def _dataset(self, variable: FileVariable) -> Any:
        if variable.path not in self._datasets:
            # netCDF-C renames a variable that shares its name with a dimension that it is not.
            renamed = join_path(variable.group, f"_nc4_non_coord_{variable.name}")
            name = renamed if renamed in self._hdf5 else variable.path
            self._datasets[variable.path] = self._hdf5[name]
        return self._datasets[variable.path]

    def read(self, path: str, region: Sequence[slice]) -> Array:
        variable = self.variables[path]
        shape = tuple(part.stop - part.start for part in region)
        if 0 in shape:
            return np.zeros(shape, variable.dtype)
        if self._hdf5 is None or not variable.is_number:
            values = self._handles[path][tuple(region) or ...]
            return np.asarray(values, variable.dtype).reshape(shape)
        # HDF5 leaves the buffer alone where a file without fill was never written, and a
        # dataset may end before its unlimited dimension does.
        dataset = self._dataset(variable)
        values = np.full(shape, cf.unwritten_value(variable), variable.dtype)
        present = [
            slice(part.start, min(part.stop, size))
            for part, size in zip(region, dataset.shape, strict=True)
        ]
        if all(part.stop > part.start for part in present):
            into = tuple(slice(0, part.stop - part.start) for part in present)
            dataset.read_direct(values, tuple(present) or None, into or None)
        return values

    def stored_digest(self, table: Array) -> str | None:
        if (table[..., 0] < 0).any():
            return None
        digest = xxhash.xxh3_128()
        with open(self._path, "rb", buffering=0) as file:
            for _, offset, length in table.reshape(-1, 3).tolist():
                for at in range(offset, offset + length, _HASHED_AT_ONCE):
                    digest.update(
                        os.pread(file.fileno(), min(_HASHED_AT_ONCE, offset + length - at), at)
                    )
        return digest.hexdigest()

    @cached_property
    def _netcdf3_chunks(self) -> dict[str, Chunks]:
        return references.of_netcdf3(self._path, list(self.variables.values()))

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        if self._hdf5 is None:
            return self._netcdf3_chunks
        return references.of_hdf5(self._path, [(v, self._dataset(v)) for v in variables])
