"""The chunk addresses of HDF5 datasets: VirtualiZarr's, with checks for what it overlooks.

Its parser takes ten times as long as the rest of a file's scan, so a process has it parse one
dataset of each kind. Others with the same type, layout and filters need only their chunk index.
"""

import math
import posixpath
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import h5py
import numpy as np
from h5py import h5d

from vstore.builder.sources.netcdf.declarations import storage_of
from vstore.builder.sources.netcdf.header import ELSEWHERE, Stored
from vstore.builder.sources.source import Chunks, FileVariable, empty_table, within_view
from vstore.builder.sources.view import Span, View
from vstore.schema.catalog import NATIVE
from vstore.schema.layout import Codecs
from vstore.schema.records import unreadable
from vstore.schema.values import Array

MAX_CHUNK_BYTES = 2**31 - 2**16

_BUILT_IN_FILTERS = {1: "zlib", 2: "shuffle", 3: "fletcher32"}
_FILTERS = _BUILT_IN_FILTERS | {307: "bz2", 32001: "blosc", 32015: "zstd"}
_NUMBER_ATTRIBUTES = ("_FillValue", "missing_value", "scale_factor", "add_offset")
_TEXT_ATTRIBUTES = ("units", "bounds", "_Unsigned")

_parsed_kinds: dict[object, Codecs] = {}


def of_dataset(view: View, dataset: h5py.Dataset) -> Chunks:
    """For parsers of other kinds of HDF5, which have read the header in their own way."""
    variable = FileVariable("", dataset.name, (), dataset.shape, np.dtype(dataset.dtype.str), {})
    storage = storage_of(dataset.id)
    if storage.is_elsewhere:
        raise unreadable(ELSEWHERE, dataset.name)
    if dataset.file.userblock_size:
        return Chunks(variable.nbytes, obstacle="the file starts with an HDF5 user block")
    return locate(view, Stored(variable, storage, lambda: dataset.id, is_plain=False))


def locate(view: View, stored: Stored) -> Chunks:
    variable, storage = stored.variable, stored.storage
    if obstacle := _obstacle(stored):
        return Chunks(stored.id.get_storage_size(), obstacle=obstacle)
    if storage.filters and math.prod(storage.chunk_shape) * variable.itemsize > MAX_CHUNK_BYTES:
        raise unreadable("its compressed chunks hold over 2 GiB each", variable.path)
    kind = variable.dtype, storage.layout, storage.filters
    if kind in _parsed_kinds and storage.span:
        table = np.array((0, *storage.span), np.int64, ndmin=len(storage.shape) + 1)
        return within_view(view, variable, Chunks(storage.span[1], storage.shape, (), table))
    index = _ChunkIndex(stored)
    if kind in _parsed_kinds:
        chunks = index.chunks(_parsed_kinds[kind])
    elif _parser_fails_on(stored, index):
        chunks = index.chunks(tuple(_FILTERS[number] for number, *_ in storage.filters))
    else:
        chunks = _parse(view, stored)
        _parsed_kinds[kind] = chunks.codecs
    return within_view(view, variable, _checked(stored, chunks, index))


def spans_within(stored: Stored, region: Sequence[slice]) -> list[Span]:
    """Where the chunks of a region lie. Those of time bounds are often strewn among the data's."""
    if stored.storage.layout != h5d.CHUNKED:
        return []
    index = _ChunkIndex(stored)
    starts, stops = [part.start for part in region], [part.stop for part in region]
    within = ((index.corners < stops) & (index.corners + index.shape > starts)).all(axis=1)
    return list(zip(index.offsets[within].tolist(), index.sizes[within].tolist(), strict=True))


def _obstacle(stored: Stored) -> str:
    """Why none of the dataset's chunks can be referenced."""
    variable, storage = stored.variable, stored.storage
    if storage.layout == h5d.COMPACT:
        return "HDF5's compact layout has no byte range"
    if storage.layout == h5d.CONTIGUOUS and storage.shape != variable.shape:
        return "its shape is not that of its dimensions"
    if not storage.is_raw:
        return "its numbers are not stored in a standard type"
    earlier: list[str] = []
    for number, _, settings, name in storage.filters:
        if number not in _FILTERS:
            return f"Zarr has no codec for the filter {name.decode() or number}"
        if _FILTERS[number] == "shuffle":
            # numcodecs shuffles whole elements only; the checksum adds four bytes.
            whole = not earlier or (earlier == ["fletcher32"] and variable.itemsize <= 4)
            if not whole or settings[:1] != (variable.itemsize,):
                return "Zarr cannot undo a shuffle that follows another filter"
        earlier.append(_FILTERS[number])
    return ""


class _ChunkIndex:
    """HDF5's own list of the written chunks, which alone has their filter masks."""

    def __init__(self, stored: Stored) -> None:
        variable, storage = stored.variable, stored.storage
        self.shape = storage.chunk_shape
        self._table = empty_table(variable, self.shape)
        entries: list[Any] = []
        if storage.layout == h5d.CHUNKED:
            stored.id.chunk_iter(entries.append)
        elif storage.span:
            entries.append(((0,) * len(self.shape), 0, *storage.span))
        rank = len(self.shape)
        numbers = chain.from_iterable(entry[0] + entry[1:] for entry in entries)
        lines = np.fromiter(numbers, np.int64).reshape(-1, rank + 3)
        lines = lines[(lines[:, :rank] < variable.shape).all(axis=1)]
        self.corners = lines[:, :rank]
        self.masks, self.offsets, self.sizes = lines[:, rank:].T

    def mark(self, table: Array, chosen: Any, line: Any) -> None:
        positions = self.corners[chosen] // np.array(self.shape, np.int64)
        # The leading axis lets a scalar's table be indexed like any other.
        table[None][(np.zeros(len(positions), int), *positions.T)] = line

    def chunks(self, codecs: Codecs) -> Chunks:
        lines = np.stack([np.zeros_like(self.sizes), self.offsets, self.sizes], axis=1)
        self.mark(self._table, ..., lines)
        return Chunks(int(self.sizes.sum()), self.shape, codecs, self._table)


def _has_usual_attributes(variable: FileVariable) -> bool:
    """Whether xarray, through which the parser hands out its arrays, can decode them."""
    attrs = variable.attrs
    return (
        all(isinstance(attrs.get(name, np.int8(0)), np.number) for name in _NUMBER_ATTRIBUTES)
        and all(isinstance(attrs.get(name, ""), str) for name in _TEXT_ATTRIBUTES)
        and ("_FillValue" not in attrs or attrs["_FillValue"].dtype.str[1:] == _type(variable))
        and not attrs.keys() & {"dtype", "_Encoding"}
    )


def _type(variable: FileVariable) -> str:
    return np.dtype(variable.dtype).str[1:]


def _has_sound_scales(dataset: h5py.Dataset) -> bool:
    try:
        return all(len(axis) == 1 and axis[0].name for axis in dataset.dims if len(axis))
    except (RuntimeError, OSError):
        return False  # Copying a dataset to another file leaves its references dangling.


def _parser_fails_on(stored: Stored, index: _ChunkIndex) -> bool:
    """The known cases in which VirtualiZarr 2.8 raises, or gives another array than netCDF-C."""
    variable, storage, dataset = stored.variable, stored.storage, h5py.Dataset(stored.id)
    return (
        # It cannot decode Latin-1 text, hold references and compound values, or follow links.
        not stored.is_plain
        or not _has_usual_attributes(variable)
        # It has no codec for bzip2, and takes the settings of other plugins for granted.
        or any(number not in _BUILT_IN_FILTERS for number, *_ in storage.filters)
        # It applies a repeated filter only once.
        or len({number for number, *_ in storage.filters}) < len(storage.filters)
        # It leaves out a variable that was never written.
        or not len(index.sizes)
        # It does not know that an unlimited dimension may outgrow a variable.
        or storage.shape != variable.shape
        # It trims an uncompressed chunk that is larger than its array.
        or (not storage.filters and any(np.greater(index.shape, storage.shape)))
        # It needs each axis's scale, and reads all values of a dataset that is one.
        or not _has_sound_scales(dataset)
        or dataset.is_scale
        # It takes enumerations for booleans, and cannot find a name that is not UTF-8.
        or storage.is_enum
        or not isinstance(dataset.name, str)
    )


def _parse(view: View, stored: Stored) -> Chunks:
    from virtualizarr.parsers import HDFParser

    from vstore.builder.sources import manifests

    dataset = h5py.Dataset(stored.id)
    group, name = posixpath.split(dataset.name)
    others = set(dataset.parent) - {name}
    parser = HDFParser(group, others, reader_factory=lambda *_: view.file())
    array = manifests.arrays_of(parser, view)[name]
    return manifests.chunks_of(stored.variable, array)


def _checked(stored: Stored, chunks: Chunks, index: _ChunkIndex) -> Chunks:
    """The chunks, with those marked for copying that Zarr would read otherwise than HDF5."""
    assert chunks.table is not None
    variable, storage = stored.variable, stored.storage
    ends = index.corners + np.array(index.shape, np.int64)
    is_partial = ends > storage.shape
    if not (is_partial.any() or index.masks.any()):
        return chunks
    raw_bytes = math.prod(index.shape) * variable.itemsize
    faults = {
        "a chunk's filter mask skips a filter": index.masks != 0,
        # h5py does not show this option, but such a chunk has its full size.
        "HDF5 may have left its partial chunks unfiltered": (
            is_partial.any(axis=1) & (index.sizes == raw_bytes) & bool(chunks.codecs)
        ),
        # Past the dataset's end, its last chunk may hold anything.
        "it ends within a chunk, before its dimension does": (
            is_partial & np.less(storage.shape, variable.shape)
        ).any(axis=1),
    }
    for obstacle, affected in faults.items():
        if affected.any():
            index.mark(chunks.table, affected, (NATIVE, 0, 0))
            chunks = replace(chunks, obstacle=obstacle)
    return chunks
