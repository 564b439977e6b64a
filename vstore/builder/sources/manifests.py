"""The adapter from what a VirtualiZarr parser returns to a `Source`."""

import base64
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import zarr
from obspec_utils.registry import ObjectStoreRegistry
from virtualizarr.manifests import ManifestArray, ManifestGroup, ManifestStore

from vstore.builder.sources.source import (
    Chunks,
    FileVariable,
    digest_of_chunks,
    empty_table,
    require_readable,
    require_within,
)
from vstore.builder.sources.view import View, ViewStore
from vstore.schema.catalog import NATIVE
from vstore.schema.codecs import CODECS
from vstore.schema.values import Array, Attrs, Fingerprint, join_path

URL = "view://source/file"
"""What a parser is told that it reads: a real path's odd characters never enter a URL."""

_INLINED = "__inlined__"


class ParsedStore(ManifestStore):
    """What our parsers return: a `ManifestStore` that also names what it leaves out.

    `refused` gives, for each variable that cannot be read exactly, the reason.
    """

    def __init__(
        self, root: ManifestGroup, *, registry: Any, refused: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(root, registry=registry)
        self.root, self.refused = root, dict(refused or {})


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


def _declared_attributes(array: ManifestArray) -> Attrs:
    """The attributes as a NetCDF file has them: xarray keeps a float's fill value in base64."""
    attrs: Attrs = dict(array.metadata.attributes)
    if array.dtype.kind == "f" and isinstance(fill := attrs.get("_FillValue"), str):
        if fill.lstrip("-") in ("NaN", "Infinity"):
            attrs["_FillValue"] = float(fill)
        else:
            attrs["_FillValue"] = np.frombuffer(base64.b64decode(fill), "<f8")[0]
    return attrs


def _codec_documents(array: ManifestArray) -> list[Any]:
    return [codec.to_dict() for codec in array.metadata.codecs]


def _stored_dtype(array: ManifestArray) -> np.dtype[Any] | None:
    dtype = array.dtype
    if dtype.kind not in "iuf":
        return dtype if dtype == "S1" else np.dtype(object) if dtype.kind in "SUOT" else None
    settings = [document.get("configuration", {}) for document in _codec_documents(array)]
    is_big = any(setting.get("endian") == "big" for setting in settings)
    return dtype.newbyteorder(">" if is_big else "<")


def _codecs(array: ManifestArray) -> tuple[Any, ...] | None:
    """The array's codecs as a layout names them, if it can."""
    first, *others = _codec_documents(array)
    names = tuple(document["name"].removeprefix("numcodecs.") for document in others)
    itemsize = array.dtype.itemsize
    sizes = {other.get("configuration", {}).get("elementsize", itemsize) for other in others}
    if first["name"] != "bytes" or set(names) - set(CODECS) or sizes - {itemsize}:
        return None
    return names


class ManifestSource:
    def __init__(self, store: ParsedStore, view: View) -> None:
        self._store, self._view = store, view
        self._arrays: dict[str, ManifestArray] = {}
        self.groups: dict[str, Attrs] = {}
        self.variables: dict[str, FileVariable] = {}
        self.record_dims: set[str] = set()
        self.targets: tuple[Fingerprint, ...] = ()
        self._collect("", store.root)
        for path, reason in store.refused.items():
            group, _, name = path.rpartition("/")
            self.variables[path] = FileVariable(group, name, (), (), None, {}, refusal=reason)

    def _collect(self, path: str, group: ManifestGroup) -> None:
        self.groups[path] = dict(group.metadata.attributes)
        for name, array in group.arrays.items():
            dims = tuple(map(str, array.metadata.dimension_names or ()))
            attrs = _declared_attributes(array)
            variable = FileVariable(path, name, dims, array.shape, _stored_dtype(array), attrs)
            self._arrays[variable.path], self.variables[variable.path] = array, variable
        for name, child in group.groups.items():
            self._collect(join_path(path, name), child)

    def read(self, path: str, region: Sequence[slice]) -> Array:
        variable = self.variables[path]
        require_readable([variable])
        with warnings.catch_warnings(action="ignore"):  # Of codecs that are not in Zarr's spec.
            array = zarr.open_array(self._store, path=path, mode="r", zarr_format=3)
            return np.asarray(array[tuple(region)]).astype(variable.dtype, copy=False)

    def stored_digest(self, table: Array) -> str | None:
        return digest_of_chunks(self._view, table)

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        require_readable(variables)
        return {variable.path: self._chunks(variable) for variable in variables}

    def _chunks(self, variable: FileVariable) -> Chunks:
        array = self._arrays[variable.path]
        codecs = _codecs(array)
        if codecs is None:
            names = tuple(document["name"] for document in _codec_documents(array))
            return Chunks(variable.nbytes, obstacle=f"vstore cannot reference the codecs {names}")
        shape = tuple(array.metadata.chunks)
        table, obstacle, stored_bytes = empty_table(variable, shape), "", 0
        for position, entry in array.manifest.iter_refs():
            stored_bytes += entry["length"]
            if entry["path"] == _INLINED:
                table[position[: len(shape)]] = NATIVE, 0, 0
                obstacle = "its values are computed or held inline"
            else:
                table[position[: len(shape)]] = 0, entry["offset"], entry["length"]
        require_within(self._view, variable, table)
        return Chunks(stored_bytes, shape, codecs, table, obstacle)
