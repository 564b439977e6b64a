"""Chunk references from VirtualiZarr's parsers, vetted for what those overlook."""

import math
import os
import warnings
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any, BinaryIO

import h5py
import numpy as np
from obspec_utils.registry import ObjectStoreRegistry
from obstore.store import LocalStore
from virtualizarr.manifests import ManifestArray
from virtualizarr.parsers import HDFParser, NetCDF3Parser

from vstore.builder.sources.source import Chunks, FileVariable, empty_table
from vstore.schema.catalog import NATIVE
from vstore.schema.records import unreadable
from vstore.schema.values import Array

MAX_CHUNK_BYTES = 2**31 - 2**16

_HDF5_FILTERS = {
    1: "zlib",
    2: "shuffle",
    3: "fletcher32",
    307: "bz2",
    32001: "blosc",
    32015: "zstd",
}


@cache
def _registry() -> ObjectStoreRegistry[Any]:
    return ObjectStoreRegistry({"file://": LocalStore()})


def _parse(parser: Any, file: BinaryIO) -> dict[str, ManifestArray] | None:
    """The parser's arrays by name; None where it fails, as it does on Latin-1 attributes."""
    try:
        with warnings.catch_warnings(action="ignore"):
            # Naming the descriptor keeps the path's odd characters out of the URL.
            parsed = parser(f"file:///dev/fd/{file.fileno()}", _registry())
            dataset = parsed.to_virtual_dataset(loadable_variables=[], decode_times=False)
    except Exception:
        return None
    return {str(name): variable.data for name, variable in dataset.variables.items()}


def _table(variable: FileVariable, array: ManifestArray) -> tuple[tuple[int, ...], Array]:
    chunks = tuple(array.metadata.chunks)
    table = empty_table(variable, chunks)
    if found := list(array.manifest.iter_refs()):
        positions = np.array([position for position, _ in found], int).T[: len(chunks)]
        lines = [(0, entry["offset"], entry["length"]) for _, entry in found]
        table[tuple(positions)] = lines if chunks else lines[0]
    return chunks, table


def of_netcdf3(path: str, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
    """All variables are located, because netCDF-C reads zeros past the end of a short file."""
    names = {variable.name for variable in variables}
    with open(path, "rb") as file:
        arrays = _parse(NetCDF3Parser(), file)
        if arrays is None:
            arrays = _parse(NetCDF3Parser(skip_variables=names), file)
            if arrays is None:
                raise unreadable("truncated or damaged: its header cannot be parsed")
            for name in names:
                arrays |= _parse(NetCDF3Parser(skip_variables=names - {name}), file) or {}
    found, size = {}, os.path.getsize(path)
    for variable in variables:
        if variable.name not in arrays:
            found[variable.path] = Chunks(variable.nbytes, obstacle="VirtualiZarr cannot parse it")
            continue
        chunks, table = _table(variable, arrays[variable.name])
        end = int((table[..., 1] + table[..., 2]).max(initial=0))
        if end > size:
            raise unreadable(f"truncated: its data ends at byte {end:,} of {size:,}", variable.path)
        found[variable.path] = Chunks(variable.nbytes, chunks, (), table)
    return found


def _codecs(dataset: Any) -> tuple[tuple[str, ...], str]:
    """The dataset's filters as codecs, or the reason why it cannot be referenced at all."""
    properties = dataset.id.get_create_plist()
    if properties.get_layout() == h5py.h5d.COMPACT:
        return (), "HDF5's compact layout has no byte range"
    if properties.get_layout() == h5py.h5d.VIRTUAL or properties.get_external_count():
        raise unreadable("its data is in other files", dataset.name.lstrip("/"))
    if dataset.file.userblock_size:
        return (), "the file starts with an HDF5 user block"
    stored_type = dataset.id.get_type()
    if stored_type.get_class() != h5py.h5t.ENUM and stored_type != h5py.h5t.py_create(
        dataset.dtype
    ):
        return (), "its numbers are not stored in a standard type"
    codecs: list[str] = []
    for index in range(properties.get_nfilters()):
        code, _, settings, name = properties.get_filter(index)
        if code not in _HDF5_FILTERS:
            return (), f"Zarr has no codec for the filter {name.decode() or code}"
        if _HDF5_FILTERS[code] == "shuffle":
            # numcodecs shuffles whole elements only; the checksum adds four bytes.
            whole = not codecs or (codecs == ["fletcher32"] and dataset.dtype.itemsize <= 4)
            if not whole or settings[:1] != (dataset.dtype.itemsize,):
                return (), "Zarr cannot undo a shuffle that follows another filter"
        codecs.append(_HDF5_FILTERS[code])
    return tuple(codecs), ""


def of_hdf5(path: str, datasets: Sequence[tuple[FileVariable, Any]]) -> dict[str, Chunks]:
    found: dict[str, Chunks] = {}
    by_group = defaultdict(list)
    for variable, dataset in datasets:
        codecs, obstacle = _codecs(dataset)
        if not obstacle and dataset.chunks:
            empty_table(variable, dataset.chunks)
            if codecs and math.prod(dataset.chunks) * variable.itemsize > MAX_CHUNK_BYTES:
                raise unreadable("its compressed chunks hold over 2 GiB each", variable.path)
        found[variable.path] = Chunks(dataset.id.get_storage_size(), (), codecs, None, obstacle)
        if not obstacle:
            by_group[variable.group].append((variable, dataset))
    for group, members in by_group.items():
        names = [dataset.name.rpartition("/")[2] for _, dataset in members]
        others = set(members[0][1].parent) - set(names)
        with open(path, "rb") as file:
            parser = HDFParser(group or None, others, reader_factory=lambda *_: file)
            arrays = _parse(parser, file) or {}
        for name, (variable, dataset) in zip(names, members, strict=True):
            chunks = _vetted(variable, dataset, arrays.get(name), found[variable.path])
            assert chunks.table is not None
            if (chunks.table[..., 1] + chunks.table[..., 2]).max(initial=0) > os.path.getsize(path):
                raise unreadable("truncated: its chunks end after the file does", variable.path)
            found[variable.path] = chunks
    return found


def _vetted(
    variable: FileVariable, dataset: Any, parsed: ManifestArray | None, chunks: Chunks
) -> Chunks:
    stored: list[Any] = []
    if dataset.chunks:
        dataset.id.chunk_iter(stored.append)
    if parsed is not None and parsed.shape == variable.shape and chunks.stored_bytes:
        shape, table = _table(variable, parsed)
    else:
        shape, table = _table_from_index(variable, dataset, stored)
    obstacle = ""
    for info in stored:
        if info.filter_mask:
            table[tuple(np.floor_divide(info.chunk_offset, shape))] = NATIVE, 0, 0
            obstacle = "a chunk's filter mask skips a filter"
    for axis, (written, size) in enumerate(zip(dataset.shape, variable.shape, strict=True)):
        # Past the dataset's end, its last chunk may hold anything.
        if written < size and written % shape[axis]:
            np.moveaxis(table, axis, 0)[written // shape[axis]] = NATIVE, 0, 0
            obstacle = "it ends within a chunk, before its dimension does"
    return replace(chunks, shape=shape, table=table, obstacle=obstacle)


def _table_from_index(
    variable: FileVariable, dataset: Any, stored: Sequence[Any]
) -> tuple[tuple[int, ...], Array]:
    """HDF5's own index, for the datasets that VirtualiZarr cannot parse."""
    shape = dataset.chunks or tuple(max(size, 1) for size in dataset.shape)
    table = empty_table(variable, shape)
    for info in stored:
        table[tuple(np.floor_divide(info.chunk_offset, shape))] = 0, info.byte_offset, info.size
    if not dataset.chunks and table.size and dataset.id.get_storage_size():
        table[(0,) * len(shape)] = 0, dataset.id.get_offset(), dataset.id.get_storage_size()
    return shape, table
