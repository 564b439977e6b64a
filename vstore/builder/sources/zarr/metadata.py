"""The groups and arrays of a Zarr store, as their own documents declare them.

Consolidated metadata serves only to find names, because a later write may have left it stale.
"""

import json
import posixpath
import re
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.storage import MemoryStore

from vstore.builder.sources import manifests
from vstore.builder.sources.source import FileVariable
from vstore.errors import AccessError, SourceError
from vstore.schema.catalog import RECORDS_GROUP
from vstore.schema.records import UnfitFileError, unreadable
from vstore.schema.values import Attrs, join_path
from vstore.storage.files import ByteSource
from vstore.storage.files.globs import Selector, Start

_LARGEST_DOCUMENT = 1 << 28
_TIME_UNITS = {
    "D": "days",
    "h": "hours",
    "m": "minutes",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}


@dataclass(frozen=True)
class ArrayMetadata:
    """`document` is a `.zarray` or a `zarr.json`, without the attributes."""

    path: str
    document: Attrs
    attrs: Attrs

    @property
    def is_version_2(self) -> bool:
        return bool(self.document.get("zarr_format") == 2)

    @property
    def document_name(self) -> str:
        return ".zarray" if self.is_version_2 else "zarr.json"

    @cached_property
    def declared(self) -> "_Declared | str":
        """What zarr makes of the document, or why it cannot be used."""
        if re.search(r'"(id|name)": "(numcodecs\.)?pickle"', json.dumps(self.document)):
            return "it is pickled, and decoding it could run code"
        content = default_buffer_prototype().buffer.from_bytes(json.dumps(self.document).encode())
        try:
            with warnings.catch_warnings(action="ignore"):
                array = zarr.open_array(MemoryStore({self.document_name: content}), mode="r")
                return _Declared(array.shape, array.dtype, array.shards or array.chunks)
        except Exception as error:  # zarr answers what it does not know with errors of every kind.
            return f"zarr cannot read it ({error})"

    @property
    def shape(self) -> tuple[int, ...]:
        return () if isinstance(self.declared, str) else self.declared.shape

    @property
    def file_shape(self) -> tuple[int, ...]:
        """The cells that one file holds: those of a shard, or else of a chunk."""
        sides = () if isinstance(self.declared, str) else self.declared.file_shape
        return tuple(max(side, 1) for side in sides)

    @property
    def sharding(self) -> Attrs | None:
        """The settings of shards whose chunks are byte ranges of the file."""
        codecs = self.document.get("codecs", ())
        is_sharded = len(codecs) == 1 and codec_name(codecs[0]) == "sharding_indexed"
        return codecs[0]["configuration"] if is_sharded else None

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return tuple(self.sharding["chunk_shape"]) if self.sharding else self.file_shape

    @cached_property
    def _key_form(self) -> tuple[str, str]:
        """What a chunk's key begins with, and what parts its indices."""
        if self.is_version_2:
            return "", self.document.get("dimension_separator") or "."
        encoding = self.document["chunk_key_encoding"]
        given = {} if isinstance(encoding, str) else encoding.get("configuration", {})
        if codec_name(encoding) == "v2":
            return "", given.get("separator", ".")
        separator = given.get("separator", "/")
        return f"c{separator}", separator

    def key(self, position: Sequence[int]) -> str:
        start, separator = self._key_form
        return start + separator.join(map(str, position)) if position else start[:1] or "0"

    def position(self, key: str) -> tuple[int, ...] | None:
        """None for a file that is no chunk, or one that a larger shape has left behind."""
        start, separator = self._key_form
        indices = key.removeprefix(start).split(separator) if self.shape else []
        if len(indices) != len(self.shape) or not all(map(str.isdecimal, indices)):
            return None
        position = tuple(map(int, indices))
        sides = zip(position, self.file_shape, self.shape, strict=True)
        is_chunk = self.key(position) == key and all(at * side < size for at, side, size in sides)
        return position if is_chunk else None

    def variable(self) -> FileVariable:
        """The array as xarray shows it before decoding, in the terms of a NetCDF file."""
        group, name = posixpath.split(self.path)
        attrs = {k: v for k, v in self.attrs.items() if not k.lower().startswith("_nczarr")}
        dims = attrs.pop("_ARRAY_DIMENSIONS", None)
        dims = self.document.get("dimension_names") or dims or ()
        if isinstance(self.declared, str):
            return FileVariable(group, name, (), (), None, attrs, refusal=self.declared)
        if not self.shape:
            dims = ()
        elif len(dims) != len(self.shape) or not all(isinstance(dim, str) for dim in dims):
            where = "_ARRAY_DIMENSIONS" if self.is_version_2 else "dimension_names"
            refusal = f"it does not name its dimensions in {where}"
            return FileVariable(group, name, (), (), None, attrs, refusal=refusal)
        dtype, meaning = self._stored_type(self.declared.dtype)
        fill = self.document.get("fill_value")
        # In Zarr 2, and only there, the fill value is what xarray masks. But zarr sets 0 unasked,
        # and an axis has no missing values: its 0 is the equator, or the first step.
        is_masked = self.is_version_2 and fill is not None and (fill != 0 or list(dims) != [name])
        if is_masked and self.declared.dtype.kind in "iuf":
            attrs["_FillValue"] = self.declared.dtype.type(fill)
        attrs = manifests.with_decoded_fill(attrs) if self.declared.dtype.kind in "iuf" else attrs
        attrs |= meaning
        return FileVariable(
            group, name, tuple(dims), self.shape, dtype, attrs, has_default_fill=False
        )

    def _stored_type(self, dtype: np.dtype[Any]) -> tuple[np.dtype[Any] | None, Attrs]:
        """With the attributes that stand for a type which NetCDF lacks."""
        if dtype.kind == "b":
            return np.dtype("i1"), {"dtype": "bool"}
        if dtype.kind in "SUOT":
            return dtype if dtype == "S1" else np.dtype(object), {}
        if dtype.kind not in "iufmM":
            return None, {}
        codecs = json.dumps((self.sharding or self.document).get("codecs"))
        dtype = dtype.newbyteorder(">") if '"endian": "big"' in codecs else dtype
        if dtype.kind in "iuf":
            return dtype, {}
        unit, count = np.datetime_data(dtype)
        if unit not in _TIME_UNITS or count != 1:
            return None, {}
        units = _TIME_UNITS[unit] + (" since 1970-01-01" if dtype.kind == "M" else "")
        return np.dtype(f"{dtype.str[0]}i8"), {"units": units, "_FillValue": np.int64(-(2**63))}


@dataclass(frozen=True)
class _Declared:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    file_shape: tuple[int, ...]


def codec_name(codec: Attrs | str) -> str:
    """Of a codec, or of another extension, in either version."""
    name = codec if isinstance(codec, str) else codec.get("name") or codec.get("id") or ""
    return name.removeprefix("numcodecs.")


@dataclass(frozen=True)
class Metadata:
    groups: dict[str, Attrs] = field(default_factory=dict)
    arrays: dict[str, ArrayMetadata] = field(default_factory=dict)


class _Children(Selector):
    """Notes the folders in the root, and lets nothing be listed."""

    def __init__(self) -> None:
        self.names = set[str]()

    def admits(self, path: str) -> bool:
        return False

    def enters(self, folder: str) -> bool:
        self.names.add(folder)
        return False

    def starts(self, folder: str) -> list[Start]:
        return [Start("")]


def _documents(files: ByteSource, paths: Sequence[str]) -> dict[str, Attrs]:
    """Those that exist."""
    found = [file for file in files.stat_each(paths) if file]
    if large := [file.path for file in found if file.size > _LARGEST_DOCUMENT]:
        raise unreadable(f"{large[0]} is too large to be metadata")
    documents = {}
    contents = files.read_ranges((file, [(0, file.size)]) for file in found)
    for file, content in zip(found, contents, strict=True):
        try:
            documents[file.path] = dict(json.loads(bytes(content)))
        except (ValueError, TypeError, RecursionError) as error:
            raise unreadable(f"{file.path} is no JSON object ({error})") from None
    return documents


def _consolidated_paths(top: dict[str, Attrs]) -> set[str]:
    keys = top.get(".zmetadata", {}).get("metadata", {})
    nodes = (top.get("zarr.json", {}).get("consolidated_metadata") or {}).get("metadata", {})
    return {*map(posixpath.dirname, keys), *nodes} - {""}


def _children(files: ByteSource, group: str, consolidated: set[str]) -> Iterator[str]:
    folders = _Children()
    try:
        list(files.below(group).list(folders))
    except (SourceError, AccessError):
        if not files.root.is_web:
            raise
        if not consolidated:
            raise unreadable(
                "it has no consolidated metadata, and the server no index pages, so that its "
                "arrays cannot be found"
            ) from None
    names = (path.rpartition("/") for path in consolidated)
    for name in sorted(folders.names.union(name for above, _, name in names if above == group)):
        if name and not name.startswith(".") and name != RECORDS_GROUP:
            yield join_path(group, name)


def load_metadata(files: ByteSource) -> Metadata:
    """Of the store that is the root of `files`."""
    is_version_3 = files.is_file("zarr.json")
    names = ["zarr.json"] if is_version_3 else [".zgroup", ".zarray", ".zattrs"]
    metadata, nodes, consolidated = Metadata(), [""], set[str]()
    while nodes:
        wanted = [join_path(node, name) for node in nodes for name in names]
        found = _documents(files, wanted if metadata.groups else [*wanted, ".zmetadata"])
        consolidated |= _consolidated_paths(found)
        groups = []
        for node in nodes:
            own = {name: found.get(join_path(node, name)) for name in names}
            document = dict(own.get("zarr.json") or own.get(".zarray") or own.get(".zgroup") or {})
            attrs = dict(document.pop("attributes", None) or own.get(".zattrs") or {})
            if own.get(".zarray") or document.get("node_type") == "array":
                metadata.arrays[node] = ArrayMetadata(node, document, attrs)
            elif document:
                metadata.groups[node] = attrs
                groups.append(node)
        nodes = [child for group in groups for child in _children(files, group, consolidated)]
    if "" in metadata.arrays:
        raise UnfitFileError(
            "A Zarr array has no coordinates",
            "one array, and no group",
            "Give the group that holds it, and choose the array with --variables.",
        )
    if not metadata.arrays:
        raise unreadable("it has no arrays" if metadata.groups else "it has no Zarr metadata")
    return metadata
