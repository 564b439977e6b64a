"""Where the chunks of a Zarr array are, and how they are encoded.

VirtualiZarr's parser gets one checked document at a time. It cannot list for us, since it keeps no
fingerprints, takes a shard for one chunk, and stops at the first array that it does not know.
"""

import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from obspec_utils.registry import ObjectStoreRegistry
from virtualizarr.manifests import ManifestArray

from vstore.builder.sources import manifests
from vstore.builder.sources.source import Chunks, FileVariable, empty_table
from vstore.builder.sources.zarr.metadata import ArrayMetadata, codec_name
from vstore.schema.catalog import MISSING
from vstore.schema.codecs import codec
from vstore.schema.layout import TRANSPOSE
from vstore.schema.records import unreadable
from vstore.schema.values import Array, Attrs, Fingerprint
from vstore.storage.files import ByteSource

type Placed = tuple[tuple[int, ...], int, Fingerprint]
"""A file with its position in the grid of files, and its number among the source's targets."""

_URL = "memory://store"
_ROUNDING = ("bitround", "quantize")
"""They change values before these are stored, and leave nothing to undo."""
_CHECKSUM_BYTES = 4


@lru_cache(maxsize=256)
def _parsed(name: str, document: str) -> ManifestArray:
    from obstore.store import MemoryStore
    from virtualizarr.parsers import ZarrParser

    store = MemoryStore()
    if name == ".zarray":
        store.put(".zgroup", b'{"zarr_format": 2}')
        dims = [f"d{axis}" for axis in range(len(json.loads(document)["shape"]))]
        store.put("v/.zattrs", json.dumps({"_ARRAY_DIMENSIONS": dims}).encode())
    else:
        store.put("zarr.json", b'{"zarr_format": 3, "node_type": "group"}')
    store.put(f"v/{name}", document.encode())
    with warnings.catch_warnings(action="ignore"):
        parsed = ZarrParser()(_URL, ObjectStoreRegistry({_URL: store}))
    return manifests.root_of(parsed).arrays["v"]


def _changes_nothing(one: Attrs | str) -> bool:
    settings: Any = {} if isinstance(one, str) else one.get("configuration", one)
    return codec_name(one) in _ROUNDING and settings.get("astype") in (None, settings.get("dtype"))


def _stored_axes(array: ArrayMetadata) -> list[int]:
    """The axes along which a chunk is longer than one, from the slowest to the fastest."""
    axes = list(range(len(array.shape)))
    if array.is_version_2 and array.document.get("order") == "F":
        axes.reverse()
    for one in (array.sharding or array.document).get("codecs", ()):
        if codec_name(one) == "transpose":
            axes = [axes[at] for at in one["configuration"]["order"]]
    return [axis for axis in axes if array.chunk_shape[axis] > 1]


def _encoding(array: ArrayMetadata, variable: FileVariable) -> Chunks:
    """The shape and the codecs of the chunks, with a table in which none is written."""
    assert variable.dtype is not None
    shape, given = list(array.chunk_shape), array.document
    before: tuple[str, ...] = ()
    if (axes := _stored_axes(array)) != sorted(axes):
        if axes != sorted(axes, reverse=True):
            return Chunks(variable.nbytes, obstacle="its chunks are neither in C nor Fortran order")
        before = (TRANSPOSE,)
    if array.is_version_2:
        filters = [one for one in given.get("filters") or () if not _changes_nothing(one)]
        # The parser takes no filter that works on bytes.
        if filters == [{"id": "shuffle", "elementsize": variable.itemsize}]:
            before += ("shuffle",)
        elif filters:
            names = ", ".join(map(codec_name, filters))
            return Chunks(variable.nbytes, obstacle=f"vstore cannot reference the filters {names}")
        plain = {"dtype": variable.dtype.str, "fill_value": None, "filters": None, "order": "C"}
        document = given | plain | {"shape": shape, "chunks": shape}
    else:
        codecs = [c for c in (array.sharding or given)["codecs"] if codec_name(c) != "transpose"]
        document = given | {
            "shape": shape,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shape}},
            "data_type": variable.dtype.name,
            "fill_value": 0,
            "codecs": [one for one in codecs if not _changes_nothing(one)],
            "dimension_names": [f"d{axis}" for axis in range(len(shape))],
        }
    try:
        parsed = _parsed(array.document_name, json.dumps(document))
    except (ValueError, TypeError) as error:
        return Chunks(variable.nbytes, obstacle=f"its codecs cannot be referenced ({error})")
    found = manifests.chunks_of(variable, parsed)
    return replace(found, codecs=(*before, *found.codecs))


def chunks_of(
    array: ArrayMetadata, variable: FileVariable, placed: Sequence[Placed], files: ByteSource
) -> Chunks:
    """The references of `variable`, which is the array or a stretch of its files."""
    found = _encoding(array, variable)
    index_codecs = [*map(codec_name, (array.sharding or {}).get("index_codecs", ["bytes"]))]
    if index_codecs not in (["bytes"], ["bytes", "crc32c"]):
        found = Chunks(variable.nbytes, obstacle=f"its shards' index has the codecs {index_codecs}")
    if found.table is None:
        return replace(found, stored_bytes=sum(file.size for _, _, file in placed))
    table = empty_table(variable, found.shape)
    if array.sharding:
        _enter_shards(table, array, placed, files)
    elif placed:
        positions = np.array([position for position, _, _ in placed], int)
        lines = [(number, 0, file.size) for _, number, file in placed]
        table[tuple(positions.T)] = lines if variable.shape else lines[0]
    written = table[table[..., 0] != MISSING]
    raw_bytes = math.prod(found.shape) * variable.itemsize
    is_raw = found.codecs in ((), (TRANSPOSE,))
    is_odd = written[:, 2] != raw_bytes if is_raw else written[:, 2] <= 0
    if is_odd.any():
        number, _, size = written[is_odd][0].tolist()
        path = next(file.path for _, own, file in placed if own == number)
        raise unreadable(f"truncated: a chunk in {path} has {size:,} bytes", variable.path)
    return replace(found, stored_bytes=int(written[:, 2].sum()), table=table)


def _enter_shards(
    table: Array, array: ArrayMetadata, placed: Sequence[Placed], files: ByteSource
) -> None:
    """Each shard has an index of the offset and the length of its chunks."""
    assert array.sharding is not None
    grid = [whole // side for whole, side in zip(array.file_shape, array.chunk_shape, strict=True)]
    index_codecs = array.sharding["index_codecs"]
    has_checksum = len(index_codecs) > 1
    size = 16 * math.prod(grid) + _CHECKSUM_BYTES * has_checksum
    order = ">" if '"endian": "big"' in json.dumps(index_codecs) else "<"
    is_first = array.sharding.get("index_location") == "start"

    def damaged(file: Fingerprint) -> Exception:
        return unreadable(f"the index of the shard {file.path} is damaged or cut off", array.path)

    if short := [file for _, _, file in placed if file.size < size]:
        raise damaged(short[0])
    wanted = ((file, [(0 if is_first else file.size - size, size)]) for _, _, file in placed)
    for (position, number, file), data in zip(placed, files.read_ranges(wanted), strict=True):
        try:
            data = codec("crc32c", 1).decode(bytes(data)) if has_checksum else data
        except RuntimeError:
            raise damaged(file) from None
        index = np.frombuffer(data, f"{order}i8").reshape(*grid, 2)
        is_written = (index != -1).any(axis=-1)
        spans = index[is_written]
        if ((spans < 0) | (spans > file.size)).any() or (spans.sum(axis=1) > file.size).any():
            raise damaged(file)
        sides = zip(position, grid, strict=True)
        box = table[tuple(slice(at * count, (at + 1) * count) for at, count in sides)]
        within = tuple(map(slice, box.shape[:-1]))
        box[..., 0] = np.where(is_written[within], number, MISSING)
        box[..., 1:] = index[within] * is_written[within][..., None]
