"""The adapter from what a VirtualiZarr parser returns to a `Source`."""

import base64
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np
import xxhash
import zarr
from obspec_utils.registry import ObjectStoreRegistry
from virtualizarr.manifests import ManifestArray, ManifestGroup, ManifestStore

from vstore.builder.sources.source import (
    Chunks,
    FileVariable,
    empty_table,
    require_readable,
    within_view,
)
from vstore.builder.sources.view import View, ViewStore
from vstore.schema.catalog import NATIVE
from vstore.schema.codecs import from_zarr
from vstore.schema.records import GribRecord
from vstore.schema.values import Array, Attrs, Fingerprint, join_path

URL = "view://source/file"
"""What a parser is told that it reads: a real path's odd characters never enter a URL."""

_INLINED = "__inlined__"


class ParsedStore(ManifestStore):
    """What our parsers return: a `ManifestStore` that also names what it leaves out.

    `refused` gives, for each variable that cannot be read exactly, the reason. `aliases` gives
    other names by which a variable can be chosen. `grib` differs from file to file, so as an
    attribute it would keep arrays from sharing their metadata.
    """

    def __init__(
        self,
        root: ManifestGroup,
        *,
        registry: Any,
        refused: Mapping[str, str] | None = None,
        aliases: Mapping[str, Sequence[str]] | None = None,
        grib: Mapping[str, GribRecord] | None = None,
    ) -> None:
        super().__init__(root, registry=registry)
        self.root, self.refused, self.aliases = root, dict(refused or {}), dict(aliases or {})
        self.grib = dict(grib or {})


def view_at(url: str, registry: Any) -> View:
    """For parsers: the bytes at `url`, in any store that VirtualiZarr takes."""
    store, path = registry.resolve(url)
    return View(
        store.head(path)["size"],
        lambda offset, length: store.get_range(path, start=offset, length=length),
    )


def registry_of(view: View) -> Any:
    store: Any = ViewStore(view)
    return ObjectStoreRegistry({URL: store})


def parse(parser: Any, view: View) -> "ManifestSource":
    return ManifestSource(parser(URL, registry_of(view)), view)


def arrays_of(parser: Any, view: View) -> dict[str, ManifestArray]:
    """The arrays of one of VirtualiZarr's own parsers, whose store shows them only to xarray."""
    with warnings.catch_warnings(action="ignore"):
        store = parser(URL, registry_of(view))
        dataset = store.to_virtual_dataset(loadable_variables=[], decode_times=False)
    arrays = {}
    for name, variable in dataset.variables.items():
        metadata = replace(variable.data.metadata, dimension_names=variable.dims)
        arrays[str(name)] = ManifestArray(metadata, variable.data.manifest)
    return arrays


def root_of(store: ManifestStore) -> ManifestGroup:
    """The groups and arrays of any parser's store, which shows its manifests only to xarray."""
    if isinstance(store, ParsedStore):
        return store.root

    def joined(group: Any, node: Any) -> ManifestGroup:
        arrays = {
            name: ManifestArray(array.metadata, node.variables[name].data.manifest)
            for name, array in group.arrays()
        }
        groups = {name: joined(child, node[name]) for name, child in group.groups()}
        return ManifestGroup(arrays, groups, dict(group.attrs))

    with warnings.catch_warnings(action="ignore"):
        tree = store.to_virtual_datatree(loadable_variables=[], decode_times=False)
        return joined(zarr.open_group(store, mode="r", zarr_format=3), tree)


def with_decoded_fill(attrs: Attrs) -> Attrs:
    """A number's attributes as a NetCDF file has them: xarray keeps a float's fill in base64."""
    fill = attrs.get("_FillValue")
    if not isinstance(fill, str):
        return attrs
    if fill.lstrip("-") in ("NaN", "Infinity"):
        return attrs | {"_FillValue": float(fill)}
    return attrs | {"_FillValue": np.frombuffer(base64.b64decode(fill), "<f8")[0]}


def _codec_documents(array: ManifestArray) -> list[Any]:
    return [codec.to_dict() for codec in array.metadata.codecs]


def _stored_dtype(array: ManifestArray) -> np.dtype[Any] | None:
    dtype = array.dtype
    if dtype.kind not in "iuf":
        return dtype if dtype == "S1" else np.dtype(object) if dtype.kind in "SUOT" else None
    settings = [document.get("configuration", {}) for document in _codec_documents(array)]
    is_big = any(setting.get("endian") == "big" for setting in settings)
    return dtype.newbyteorder(">" if is_big else "<")


def variable_of(group: str, name: str, array: ManifestArray) -> FileVariable:
    dims = tuple(map(str, array.metadata.dimension_names or ()))
    attrs: Attrs = dict(array.metadata.attributes)
    if array.dtype.kind == "f":
        attrs = with_decoded_fill(attrs)
    return FileVariable(group, name, dims, array.shape, _stored_dtype(array), attrs)


def chunks_of(
    variable: FileVariable, array: ManifestArray, files: Mapping[str, int] = {URL: 0}
) -> Chunks:
    """The array's references. `files` numbers the URLs that they may hold."""
    documents = _codec_documents(array)
    try:
        codecs = from_zarr(documents)
    except ValueError as error:
        return Chunks(variable.nbytes, obstacle=str(error))
    settings = [document.get("configuration", {}) for document in documents]
    if any(one.get("elementsize", variable.itemsize) != variable.itemsize for one in settings):
        return Chunks(variable.nbytes, obstacle="its shuffle is not by whole values")
    shape = tuple(array.metadata.chunks)
    table, obstacle, stored_bytes = empty_table(variable, shape), "", 0
    for position, entry in array.manifest.iter_refs():
        stored_bytes += entry["length"]
        if entry["path"] == _INLINED:
            table[position[: len(shape)]] = NATIVE, 0, 0
            obstacle = "its values are computed or held inline"
        else:
            table[position[: len(shape)]] = files[entry["path"]], entry["offset"], entry["length"]
    return Chunks(stored_bytes, shape, codecs, table, obstacle)


def _whole_inlined(array: ManifestArray) -> bytes | None:
    """The bytes of an array of numbers that is one uncompressed chunk in memory."""
    metadata = array.metadata
    if array.dtype.kind not in "iuf" or len(metadata.codecs) > 1 or metadata.chunks != array.shape:
        return None
    if _codec_documents(array)[0]["name"] != "bytes":
        return None
    key: Any = ".".join("0" * array.ndim) or "c"
    return array.manifest[key].get("data")


@lru_cache(maxsize=8)
def _inlined_digest(data: bytes) -> str:
    """Parsers give every file of a grid the same object, whose own hash Python remembers."""
    return xxhash.xxh3_128_hexdigest(data)


class ManifestSource:
    """Any parser's store, whose references point into `view`."""

    def __init__(self, store: ManifestStore, view: View) -> None:
        self._store, self._view = store, view
        self._arrays: dict[str, ManifestArray] = {}
        self.groups: dict[str, Attrs] = {}
        self.variables: dict[str, FileVariable] = {}
        self.record_dims: set[str] = set()
        self.targets: tuple[Fingerprint, ...] = ()
        self._collect("", root_of(store))
        if isinstance(store, ParsedStore):
            self._annotate(store)

    def _annotate(self, store: ParsedStore) -> None:
        for path, reason in store.refused.items():
            group, _, name = path.rpartition("/")
            self.variables[path] = FileVariable(group, name, (), (), None, {}, refusal=reason)
        for path in store.aliases.keys() & self.variables.keys():
            self.variables[path].aliases = tuple(store.aliases[path])
        for path, record in store.grib.items():
            self.variables[path].grib = record

    def _collect(self, path: str, group: ManifestGroup) -> None:
        self.groups[path] = dict(group.metadata.attributes)
        for name, array in group.arrays.items():
            variable = replace(variable_of(path, name, array), has_default_fill=False)
            self._arrays[variable.path], self.variables[variable.path] = array, variable
        for name, child in group.groups.items():
            self._collect(join_path(path, name), child)

    def read(self, path: str, region: Sequence[slice]) -> Array:
        variable = self.variables[path]
        require_readable([variable])
        if data := _whole_inlined(self._arrays[path]):
            whole = np.frombuffer(data, variable.dtype).reshape(variable.shape)
            return np.array(whole[tuple(region)], variable.dtype)
        with warnings.catch_warnings(action="ignore"):  # Of codecs that are not in Zarr's spec.
            array = zarr.open_array(self._store, path=path, mode="r", zarr_format=3)
            return np.asarray(array[tuple(region)]).astype(variable.dtype, copy=False)

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        require_readable(variables)
        return {variable.path: self._chunks(variable) for variable in variables}

    def _chunks(self, variable: FileVariable) -> Chunks:
        array = self._arrays[variable.path]
        chunks = chunks_of(variable, array)
        if data := _whole_inlined(array):
            return replace(chunks, stored_digest=partial(_inlined_digest, data))
        return within_view(self._view, variable, chunks)
