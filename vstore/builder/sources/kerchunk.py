"""Kerchunk references as a source: their chunks are taken over, and no NetCDF file is scanned."""

import base64
import json
import os
import posixpath
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from msgspec.structs import replace

from vstore.builder.sources.cf import unwritten_value
from vstore.builder.sources.source import Chunks, FileVariable, empty_table
from vstore.errors import SourceError, require_extra
from vstore.schema.catalog import NATIVE
from vstore.schema.codecs import CODECS
from vstore.schema.records import UnfitFileError
from vstore.schema.values import Array, Attrs, Fingerprint, join_path
from vstore.storage import files
from vstore.storage.location import Location

type _Reference = bytes | tuple[str, int, int | None]


def is_references(source: Location) -> bool:
    if not source.is_local:
        return False
    if os.path.isdir(source.path):
        return os.path.isfile(source.child(".zmetadata"))
    return source.path.lower().endswith(".json") and os.path.isfile(source.path)


def fingerprint_of(source: Location) -> Fingerprint:
    path = Path(source.path)
    digest, size = xxhash.xxh3_128(), 0
    for part in sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]:
        content = part.read_bytes()
        digest.update(content)
        size += len(content)
    return Fingerprint(source.path, size, digest=digest.hexdigest())


def unusable(found: str) -> UnfitFileError:
    way_out = "Make them anew with Kerchunk, or build from the NetCDF files."
    return UnfitFileError("Kerchunk references cannot be used", found, way_out)


@lru_cache(maxsize=1)
def open_references(fingerprint: Fingerprint, root: Location) -> "KerchunkSource":
    if fingerprint_of(Location("file", fingerprint.path)) != fingerprint:
        raise SourceError(
            f"The references {fingerprint.path} have changed. Run `vstore build` again."
        )
    return KerchunkSource(fingerprint.path, root)


def _load(path: str) -> dict[str, Any]:
    """Every key with its text or [url, offset, length], by fsspec's reading of both formats."""
    import fsspec
    from fsspec.implementations.reference import LazyReferenceMapper

    if not os.path.isdir(path):
        document = json.loads(Path(path).read_bytes())
        # A file system for the remote side keeps fsspec from making one for each protocol.
        local = fsspec.filesystem("file")
        made = fsspec.filesystem("reference", fo=document, fs=local, skip_instance_cache=True)
        return dict(made.references)
    require_extra("fastparquet", "parquet")
    mapper = LazyReferenceMapper(path, fs=fsspec.filesystem("file"))
    loaded = {}
    for key in mapper:
        try:
            loaded[key] = mapper[key]
        except KeyError:
            continue  # A chunk that was never written.
    return loaded


def _reference(value: Any) -> _Reference:
    if isinstance(value, dict):
        return json.dumps(value).encode()
    if isinstance(value, str | bytes):
        data = value.encode() if isinstance(value, str) else value
        return base64.b64decode(data[7:]) if data.startswith(b"base64:") else data
    return (value[0], 0, None) if len(value) == 1 else (value[0], int(value[1]), int(value[2]))


class KerchunkSource:
    def __init__(self, path: str, root: Location | None) -> None:
        self._references = {key: _reference(value) for key, value in _load(path).items()}
        self._arrays: dict[str, Attrs] = {}
        self.groups: dict[str, Attrs] = {"": self._document(".zattrs")}
        self.variables: dict[str, FileVariable] = {}
        self.record_dims: set[str] = set()
        for key in self._references:
            folder, name = posixpath.split(key)
            if name == ".zgroup":
                self.groups[folder] = self._document(join_path(folder, ".zattrs"))
            elif name == ".zarray":
                self._arrays[folder] = self._document(key)
                self.variables[folder] = self._variable(folder)
        urls = sorted({ref[0] for ref in self._references.values() if isinstance(ref, tuple)})
        if not self.variables or not urls:
            raise unusable("it refers to no array in any file")
        self.root, relative = _common_root(urls, os.path.dirname(path), root)
        self.targets = tuple(files.fingerprint_of(self.root, name) for name in relative)
        self._file_of = {url: number for number, url in enumerate(urls)}

    def _document(self, key: str) -> Attrs:
        content = self._references.get(key, b"{}")
        return dict(json.loads(content)) if isinstance(content, bytes) else {}

    def _variable(self, path: str) -> FileVariable:
        array, attrs = self._arrays[path], self._document(f"{path}/.zattrs")
        dims = tuple(attrs.pop("_ARRAY_DIMENSIONS"))
        shape = tuple(array["shape"])
        dtype = np.dtype(array["dtype"]) if isinstance(array["dtype"], str) else None
        if dtype is not None and dtype.kind in "iuf":
            # In Zarr 2 the fill value is what xarray masks.
            if array.get("fill_value") is not None and "_FillValue" not in attrs:
                attrs["_FillValue"] = dtype.type(array["fill_value"])
            if isinstance(encoded := attrs.get("_FillValue"), str):
                is_word = encoded.lstrip("-") in ("NaN", "Infinity")
                attrs["_FillValue"] = (
                    float(encoded)
                    if is_word
                    else np.frombuffer(base64.b64decode(encoded), "<f8")[0]
                )
        elif dtype is not None and dtype != "S1":
            dtype = np.dtype(object) if dtype.kind in "SUO" else None
        group, name = posixpath.split(path)
        return FileVariable(group, name, dims[: len(shape)], shape, dtype, attrs)

    def _chunk(self, path: str, position: Sequence[int]) -> _Reference | None:
        separator = self._arrays[path].get("dimension_separator") or "."
        return self._references.get(f"{path}/{separator.join(map(str, position)) or 0}")

    def _range(self, reference: tuple[str, int, int | None]) -> tuple[int, int, int]:
        url, offset, length = reference
        number = self._file_of[url]
        size = self.targets[number].size
        if offset + (length or 0) > size:
            raise unusable(f"a chunk ends after its file {url} does")
        return number, offset, size if length is None else length

    def _codec_configs(self, path: str) -> list[Attrs]:
        array = self._arrays[path]
        return [*(array.get("filters") or []), *filter(None, [array.get("compressor")])]

    def _decode(self, path: str, reference: _Reference) -> Array:
        import numcodecs

        array = self._arrays[path]
        data: Any = reference
        if isinstance(reference, tuple):
            number, *span = self._range(reference)
            file, wanted = self.targets[number], (span[0], span[1])
            if self.root.is_local:
                (data,) = files.read_local(self.root, file, [wanted])
            else:
                (data,) = files.read_remote(self.root, [(file, wanted)])
        for config in reversed(self._codec_configs(path)):
            if config["id"] == "pickle":
                raise unusable(f"{path} is pickled, and decoding it could run code")
            data = numcodecs.get_codec(config).decode(data)
        flat: Array = (
            np.ravel(data) if array["dtype"] == "|O" else np.frombuffer(data, array["dtype"])
        )
        if flat.dtype.kind == "S" and flat.dtype != "S1":
            flat = np.char.decode(flat, "utf-8", "replace")
        return flat.reshape(array["chunks"], order=array.get("order", "C"))

    def read(self, path: str, region: Sequence[slice]) -> Array:
        variable, sides = self.variables[path], self._arrays[path]["chunks"]
        blank = unwritten_value(variable) if variable.is_number else ""
        first = [part.start // side for part, side in zip(region, sides, strict=True)]
        counts = [-(-p.stop // side) - at for p, side, at in zip(region, sides, first, strict=True)]
        block = np.full(
            [n * side for n, side in zip(counts, sides, strict=True)], blank, variable.dtype
        )
        for index in np.ndindex(*counts):
            reference = self._chunk(path, [i + at for i, at in zip(index, first, strict=True)])
            if reference is not None:
                cell = (
                    slice(i * side, (i + 1) * side) for i, side in zip(index, sides, strict=True)
                )
                block[tuple(cell)] = self._decode(path, reference)
        inside = (
            slice(part.start - at * side, part.stop - at * side)
            for part, side, at in zip(region, sides, first, strict=True)
        )
        return np.array(block[tuple(inside)], variable.dtype)

    def stored_digest(self, table: Array) -> None:
        return None

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        return {variable.path: self._chunks(variable) for variable in variables}

    def _chunks(self, variable: FileVariable) -> Chunks:
        array, configs = self._arrays[variable.path], self._codec_configs(variable.path)
        codecs = tuple(config["id"] for config in configs)
        sizes = {config.get("elementsize", variable.itemsize) for config in configs}
        if set(codecs) - set(CODECS) or sizes - {variable.itemsize} or array.get("order") == "F":
            return Chunks(variable.nbytes, obstacle=f"vstore cannot reference the codecs {codecs}")
        table, obstacle = empty_table(variable, array["chunks"]), ""
        for position in np.ndindex(*table.shape[:-1]):
            reference = self._chunk(variable.path, position)
            if isinstance(reference, tuple):
                table[position] = self._range(reference)
            elif reference is not None:
                table[position], obstacle = (NATIVE, 0, 0), "the references hold chunks inline"
        stored_bytes = int(table[..., 2].sum()) or variable.nbytes
        return Chunks(stored_bytes, tuple(array["chunks"]), codecs, table, obstacle)


def _common_root(
    urls: Sequence[str], folder: str, known: Location | None
) -> tuple[Location, list[str]]:
    """The deepest folder above all files, or the store's `known` one, and their paths in it."""
    places = []
    for url in urls:
        scheme, separator, rest = url.partition("://")
        if not separator or scheme == "file":
            places.append(Location("file", os.path.abspath(os.path.join(folder, rest or url))))
        elif scheme in ("http", "https"):
            raise unusable(f"vstore reads local files and object storage, not {url}")
        else:
            bucket, _, key = rest.partition("/")
            places.append(replace(Location.parse(f"{scheme}://{bucket}"), path=key))
    if len({(place.scheme, place.bucket) for place in places}) > 1:
        raise unusable("its files are in more than one bucket or file system")
    root = replace(
        places[0], path=posixpath.commonpath([posixpath.dirname(p.path) for p in places])
    )
    if known and root.show("").startswith(known.show("")):
        root = known
    return root, [place.path.removeprefix(root.child("")) for place in places]
