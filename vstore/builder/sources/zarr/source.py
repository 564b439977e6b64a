"""A Zarr store, or a stretch of its time, as a `Source`. zarr itself reads the values."""

import asyncio
import itertools
import json
import math
import warnings
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import zarr
from zarr.abc.store import OffsetByteRequest, RangeByteRequest, Store

from vstore.builder.sources.source import MAX_CHUNKS, Chunks, FileVariable, require_readable
from vstore.builder.sources.zarr import references
from vstore.builder.sources.zarr.metadata import ArrayMetadata, Metadata, load_metadata
from vstore.errors import MissingFileError
from vstore.schema.records import FileRecord, ZarrPart, unreadable
from vstore.schema.values import Array, Fingerprint, join_path, signature
from vstore.storage.files import ByteSource, byte_source
from vstore.storage.location import Location

type ChunkFiles = dict[tuple[int, ...], Fingerprint]
"""The files of one array that exist, by their position in its grid of files."""

_WHOLE = ZarrPart()
_FETCHED_TOGETHER = 1 << 27


def folder_of(path: str) -> str:
    """Of a store whose record has this path. The root itself goes by a dot."""
    return "" if path == "." else path


def _positions(array: ArrayMetadata, region: Sequence[slice]) -> Iterable[tuple[int, ...]]:
    sides = zip(region, array.file_shape, strict=True)
    ranges = [range(part.start // side, -(-part.stop // side)) for part, side in sides]
    if (count := math.prod(map(len, ranges))) > MAX_CHUNKS:
        raise unreadable(f"it has {count:,} chunks; at most {MAX_CHUNKS:,} are read", array.path)
    return itertools.product(*ranges)


def _stat_files(
    files: ByteSource, folder: str, array: ArrayMetadata, region: Sequence[slice]
) -> ChunkFiles:
    positions = list(_positions(array, region))
    found = files.stat_each([join_path(folder, array.path, array.key(at)) for at in positions])
    return {position: file for position, file in zip(positions, found, strict=True) if file}


def list_files(files: ByteSource, folder: str, array: ArrayMetadata) -> ChunkFiles:
    """A web server is asked for each chunk: an index page, if there is one, has no ETags."""
    if files.root.is_web:
        return _stat_files(files, folder, array, [slice(0, size) for size in array.shape])
    prefix, found = join_path(folder, array.path), {}
    for file in files.below(prefix).list():
        if (position := array.position(file.path)) is not None:
            path = f"{prefix}/{file.path}"
            if file.size < 0:
                raise MissingFileError.of(files.root.show(path))
            found[position] = Fingerprint(path, file.size, file.mtime_ns, file.ctime_ns, file.etag)
    return found


class _ArrayStore(Store):
    """One array's document and some of its files. Any other chunk was never written."""

    supports_writes = supports_deletes = supports_listing = False

    def __init__(self, array: ArrayMetadata, chunks: ChunkFiles, files: ByteSource) -> None:
        super().__init__(read_only=True)
        self._files, self._chunks = files, {array.key(at): file for at, file in chunks.items()}
        self._held: dict[str, Any] = {array.document_name: json.dumps(array.document).encode()}
        if not array.sharding and sum(file.size for file in chunks.values()) <= _FETCHED_TOGETHER:
            contents = files.read_ranges((file, [(0, file.size)]) for file in chunks.values())
            self._held |= zip(self._chunks, contents, strict=True)

    def __eq__(self, other: object) -> bool:
        return self is other

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if key not in self._chunks:
            return prototype.buffer.from_bytes(self._held[key]) if key in self._held else None
        file = self._chunks[key]
        start, end = 0, file.size
        if isinstance(byte_range, RangeByteRequest):
            start, end = byte_range.start, min(byte_range.end, end)
        elif isinstance(byte_range, OffsetByteRequest):
            start = byte_range.offset
        elif byte_range is not None:
            start = max(end - byte_range.suffix, 0)
        if key in self._held:
            return prototype.buffer.from_bytes(self._held[key][start:end])
        wanted = [(file, [(start, end - start)])]
        (data,) = await asyncio.to_thread(self._files.read_ranges, wanted)
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(self, prototype: Any, key_ranges: Any) -> list[Any]:
        return [await self.get(key, prototype, part) for key, part in key_ranges]

    async def exists(self, key: str) -> bool:
        return key in self._chunks or key in self._held

    async def set(self, key: str, value: Any) -> None:
        raise NotImplementedError

    async def delete(self, key: str) -> None:
        raise NotImplementedError

    def list_prefix(self, prefix: str = "") -> AsyncIterator[str]:
        raise NotImplementedError

    list = list_dir = list_prefix


class ZarrSource:
    """`known` has all files of some arrays, as they were listed. Others are looked up when read."""

    def __init__(
        self,
        files: ByteSource,
        folder: str,
        metadata: Metadata,
        known: Mapping[str, ChunkFiles],
        part: ZarrPart = _WHOLE,
    ) -> None:
        self._files, self._folder, self._arrays = files, folder, metadata.arrays
        self._known, self._part = known, part
        self.groups = {path: dict(attrs) for path, attrs in metadata.groups.items()}
        self.variables = {path: array.variable() for path, array in metadata.arrays.items()}
        self.record_dims: set[str] = set()
        self.targets: tuple[Fingerprint, ...] = ()
        for variable in self.variables.values():
            sides = zip(variable.dims, variable.shape, strict=True)
            variable.shape = tuple(part.length_of(dim, size) for dim, size in sides)

    def _starts(self, path: str) -> list[int]:
        return [self._part.start * (dim == self._part.dim) for dim in self.variables[path].dims]

    def read(self, path: str, region: Sequence[slice]) -> Array:
        array, variable = self._arrays[path], self.variables[path]
        require_readable([variable])
        sides = zip(region, variable.shape, self._starts(path), strict=True)
        spans = [(part.indices(size), start) for part, size, start in sides]
        region = [slice(start + first, start + stop, step) for (first, stop, step), start in spans]
        if (known := self._known.get(path)) is None:
            chunks = _stat_files(self._files, self._folder, array, region)
        else:
            chunks = {at: known[at] for at in _positions(array, region) if at in known}
        with warnings.catch_warnings(action="ignore"):
            store = _ArrayStore(array, chunks, self._files)
            values = np.asarray(zarr.open_array(store, mode="r")[tuple(region)])
        if values.dtype.kind == "S" and variable.dtype != "S1":
            values = np.asarray(np.char.decode(values, "utf-8", "replace"))
        return values.astype(variable.dtype, copy=False)

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        """Also sets `targets`, which are the files of these variables."""
        require_readable(variables)
        self.targets = targets_of({v.path: self._known[v.path] for v in variables})
        numbers = {file.path: number for number, file in enumerate(self.targets)}
        return {variable.path: self._chunks(variable, numbers) for variable in variables}

    def _chunks(self, variable: FileVariable, numbers: Mapping[str, int]) -> Chunks:
        array, known = self._arrays[variable.path], self._known[variable.path]
        sides = zip(self._starts(variable.path), array.file_shape, strict=True)
        corner = [start // side for start, side in sides]
        placed = [
            (tuple(map(int.__sub__, position, corner)), numbers[file.path], file)
            for position, file in known.items()
        ]
        found = references.chunks_of(array, variable, placed, self._files)
        place = self._files.root, json.dumps(array.document)
        return replace(found, stored_digest=lambda: str(signature(place, list(known.values()))))


def targets_of(arrays: Mapping[str, ChunkFiles]) -> tuple[Fingerprint, ...]:
    return tuple(arrays[path][at] for path in sorted(arrays) for at in sorted(arrays[path]))


@lru_cache(maxsize=2)
def _metadata(files: ByteSource, _part: ZarrPart) -> Metadata:
    """Copying and comparing open a store many times over."""
    return load_metadata(files)


def open_part(root: Location, record: FileRecord) -> ZarrSource:
    """A stretch that was scanned before. Reading checks that its chunks are still the same."""
    part, files, folder = record.zarr, byte_source(root), folder_of(record.fingerprint.path)
    assert part is not None
    metadata = _metadata(files.below(folder), part)
    known: dict[str, ChunkFiles] = defaultdict(dict, {path: {} for path in part.referenced})
    prefixes = {path: f"{join_path(folder, path)}/" for path in part.referenced}
    path = ""
    for file in record.targets:
        if not (path and file.path.startswith(prefixes[path])):
            path = next(path for path, prefix in prefixes.items() if file.path.startswith(prefix))
        array = metadata.arrays.get(path)
        position = array.position(file.path.removeprefix(prefixes[path])) if array else None
        if position is None:
            raise unreadable(f"{file.path} is no longer a chunk of it")
        known[path][position] = file
    return ZarrSource(files, folder, metadata, known, part)
