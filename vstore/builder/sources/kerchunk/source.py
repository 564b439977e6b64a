"""The arrays of a set of references. VirtualiZarr translates their chunks, and zarr reads them.

VirtualiZarr's parser is given one checked array at a time. On a whole set it skips templates,
`gen` entries and subgroups, and ignores Fortran order.
"""

import asyncio
import base64
import json
import math
import os
import posixpath
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import numcodecs
import numpy as np
import zarr
from virtualizarr.parsers import KerchunkJSONParser
from zarr.storage import MemoryStore

from vstore.builder.sources import manifests
from vstore.builder.sources.cf import unwritten_value
from vstore.builder.sources.kerchunk.keys import Reference, chunk_grid, load, unusable
from vstore.builder.sources.kerchunk.targets import common_root
from vstore.builder.sources.source import Chunks, FileVariable, require_readable
from vstore.builder.sources.view import View
from vstore.errors import MissingFileError
from vstore.schema.codecs import CODECS
from vstore.schema.values import Array, Attrs, join_path, plain_attribute
from vstore.storage.files import byte_source
from vstore.storage.location import Location


def _codec_configs(array: Attrs) -> list[Attrs]:
    return [*(array.get("filters") or []), *filter(None, [array.get("compressor")])]


def _dtype(declared: Any) -> np.dtype[Any] | None:
    dtype = np.dtype(declared) if isinstance(declared, str) else np.dtype("V")
    if dtype.kind in "iuf" or dtype == "S1":
        return dtype
    return np.dtype(object) if dtype.kind in "SUO" else None


class _FetchingStore(MemoryStore):
    def __init__(self, fetch: Callable[[str], bytes | None]) -> None:
        super().__init__(read_only=True)
        self.fetch = fetch

    async def get(self, key: str, prototype: Any = None, byte_range: Any = None) -> Any:
        data = await asyncio.to_thread(self.fetch, key)
        return None if data is None else prototype.buffer.from_bytes(data)


class KerchunkSource:
    def __init__(self, path: str, root: Location | None, settings: str = "") -> None:
        self._references, lost = load(path)
        self.groups: dict[str, Attrs] = {"": self._document(".zattrs")}
        self.variables: dict[str, FileVariable] = {}
        self.record_dims: set[str] = set()
        self._arrays: dict[str, Attrs] = {}
        for folder, name in map(posixpath.split, self._references):
            if name == ".zgroup":
                self.groups[folder] = self._document(join_path(folder, ".zattrs"))
            elif name == ".zarray":
                self._arrays[folder] = self._document(join_path(folder, name))
                self.variables[folder] = self._variable(folder, lost.get(folder, ""))
        urls = sorted({ref[0] for ref in self._references.values() if isinstance(ref, tuple)})
        if not self.variables or not urls:
            require_readable(self.variables.values())
            found = "all its chunks are inline" if self.variables else "it has no Zarr 2 array"
            raise unusable(f"{found}, so it refers to no data in a file")
        self.root, relative = common_root(urls, os.path.dirname(path), root, settings)
        targets = byte_source(self.root).stat_each(relative)
        if None in targets:
            raise MissingFileError.of(self.root.show(relative[targets.index(None)]))
        self.targets = tuple(filter(None, targets))
        self._file_of = {url: number for number, url in enumerate(urls)}
        self._chunks: dict[str, dict[str, Reference]] = {name: {} for name in self._arrays}
        for key, reference in self._references.items():
            self._file_chunk(key, reference)

    def _document(self, key: str) -> Attrs:
        content = self._references.get(key, b"{}")
        if not isinstance(content, bytes):
            raise unusable(f"its {key} is in another file")
        return dict(json.loads(content))

    def _variable(self, path: str, refusal: str) -> FileVariable:
        array, attrs = self._arrays[path], self._document(f"{path}/.zattrs")
        chunk_grid(path, array)
        shape, dtype = tuple(array["shape"]), _dtype(array["dtype"])
        dims = tuple(attrs.pop("_ARRAY_DIMENSIONS", ()))[: len(shape)]
        if len(dims) < len(shape):
            raise unusable(f"{path} does not name its dimensions in _ARRAY_DIMENSIONS")
        if dtype is not None and dtype.kind in "iuf":
            # In Zarr 2 the fill value is what xarray masks.
            if array.get("fill_value") is not None:
                attrs.setdefault("_FillValue", dtype.type(array["fill_value"]))
            attrs = manifests.with_decoded_fill(attrs)
        if "pickle" in json.dumps(_codec_configs(array)):
            refusal = "it is pickled, and decoding it could run code"
        group, name = posixpath.split(path)
        return FileVariable(group, name, dims, shape, dtype, attrs, refusal=refusal)

    def _file_chunk(self, key: str, reference: Reference) -> None:
        """File a chunk under its array, by a key with dots. Zarr would pass over a wrong key."""
        path, _, leaf = key.rpartition("/")
        while path and path not in self._arrays:
            path = path.rpartition("/")[0]
        if not path or leaf.startswith("."):
            return
        array = self._arrays[path]
        indices = key[len(path) + 1 :].split(array.get("dimension_separator") or ".")
        if len(indices) != max(len(array["shape"]), 1) or not all(map(str.isdecimal, indices)):
            raise unusable(f"{key} is no chunk of an array of the shape {array['shape']}")
        self._chunks[path][".".join(indices)] = reference

    def _range(self, reference: tuple[str, int, int | None]) -> tuple[int, int, int]:
        url, offset, length = reference
        number = self._file_of[url]
        size = self.targets[number].size
        if offset + (length or 1) > size:
            raise unusable(f"a chunk ends after its file {url} does")
        return number, offset, length or size

    def _metadata(self, path: str) -> Attrs:
        """The `.zarray` in one spelling, with the fill value that NetCDF would read."""
        array, variable = self._arrays[path], self.variables[path]
        is_text = array["dtype"] == "|O"
        return {
            "zarr_format": 2,
            "shape": array["shape"],
            "chunks": [max(side, 1) for side in array["chunks"]],
            "dtype": array["dtype"],
            "order": array.get("order", "C"),
            "fill_value": plain_attribute(unwritten_value(variable)) if variable.is_number else "",
            "filters": [{"id": "vlen-utf8"}] if is_text else _codec_configs(array) or None,
            "compressor": None,
        }

    def _fetch(self, path: str, key: str) -> bytes | None:
        if key == ".zarray":
            return json.dumps(self._metadata(path)).encode()
        data: Any = self._chunks[path].get(key)
        if isinstance(data, tuple):
            number, offset, length = self._range(data)
            wanted = [(self.targets[number], [(offset, length)])]
            data = bytes(byte_source(self.root).read_ranges(wanted)[0])
        if data is not None and self._arrays[path]["dtype"] == "|O":
            # Kerchunk holds text as JSON, which zarr 3 does not read.
            for config in reversed(_codec_configs(self._arrays[path])):
                data = numcodecs.get_codec(config).decode(data)
            data = numcodecs.VLenUTF8().encode(np.ravel(data))
        return None if data is None else bytes(data)

    def read(self, path: str, region: Sequence[slice]) -> Array:
        variable = self.variables[path]
        require_readable([variable])
        with warnings.catch_warnings(action="ignore"):
            store = _FetchingStore(partial(self._fetch, path))
            values = np.asarray(zarr.open_array(store, mode="r", zarr_format=2)[tuple(region)])
        if values.dtype.kind == "S" and variable.dtype != "S1":
            values = np.asarray(np.char.decode(values, "utf-8", "replace"))
        return values.astype(variable.dtype)

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        require_readable(variables)
        return {variable.path: self._translated(variable) for variable in variables}

    def _translated(self, variable: FileVariable) -> Chunks:
        metadata = self._metadata(variable.path)
        codecs = tuple(config["id"] for config in metadata["filters"] or ())
        if set(codecs) - set(CODECS):
            return Chunks(variable.nbytes, obstacle=f"vstore cannot reference the codecs {codecs}")
        if metadata["order"] == "F":
            return Chunks(variable.nbytes, obstacle="its chunks are in Fortran order")
        raw_bytes = None if codecs else math.prod(metadata["chunks"]) * variable.itemsize
        refs = dict(self._entries(variable, raw_bytes))
        if not variable.shape and not refs:
            return Chunks(variable.nbytes, obstacle="it was never written")
        dims = [f"d{axis}" for axis in range(len(variable.shape))]
        refs["v/.zarray"] = json.dumps(metadata)
        refs["v/.zattrs"] = json.dumps({"_ARRAY_DIMENSIONS": dims})
        view = View.of_bytes(json.dumps({"refs": refs}).encode())
        array = manifests.arrays_of(KerchunkJSONParser(), view)["v"]
        numbers = {f"file:///{number}": number for number in range(len(self.targets))}
        return manifests.chunks_of(variable, array, numbers)

    def _entries(self, variable: FileVariable, raw_bytes: int | None) -> Iterator[tuple[str, Any]]:
        """The chunks within the array, with numbers for the files' names."""
        grid = chunk_grid(variable.path, self._arrays[variable.path]) or [1]
        for key, reference in self._chunks[variable.path].items():
            if any(int(index) >= count for index, count in zip(key.split("."), grid, strict=True)):
                continue
            if isinstance(reference, bytes):
                yield f"v/{key}", f"base64:{base64.b64encode(reference).decode()}"
                continue
            number, offset, length = self._range(reference)
            if raw_bytes not in (None, length):
                raise unusable(f"{variable.path}/{key} has {length} bytes, not {raw_bytes}")
            yield f"v/{key}", [f"file:///{number}", offset, length]
