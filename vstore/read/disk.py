"""The cache of decoded chunks on disk.

An entry is named by a hash of all that decides its values: the source file, the place in it, the
array's layout and coding, and the decoder. It has a header, a checksum for each *unit* of its
payload, the offsets of its tiles if it is compressed, and the payload. A crop reads and checks only
the units that it needs.
"""

import os
import struct
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata, resources
from importlib.resources.abc import Traversable

import msgspec
import numpy as np
from xxhash import xxh3_64_intdigest, xxh3_128, xxh3_128_intdigest

from vstore.read.decode import scratch
from vstore.read.folder import CacheFolder, DiskSettings
from vstore.read.index import StoredArray
from vstore.read.tiles import Tiles
from vstore.schema.values import Array, Fingerprint
from vstore.storage.snapshot import Chunk, Reference, Snapshot

_HEADER = struct.Struct("<QQQQq")
"""Its checksum, its length with the tables, the bytes of the payload and a unit, the tiling."""
_RAW = -1
_FIRST_READ = 1 << 12
_RAW_UNIT_BYTES, _LEAST_UNIT_BYTES, _MOST_UNITS = 1 << 18, 1 << 14, 256
_HITS_TO_STOP_ASKING = 64
_TRUSTED_SECONDS = 600.0
_MOST_TRUSTED_FILES = 1 << 16
_DECODER_CODE = ("codecs", "read", "schema/codecs.py", "schema/layout.py")
_DECODER_LIBRARIES = ("numpy", "imagecodecs", "numcodecs", "eccodes", "eccodeslib", "tifffile")


def _sources(path: Traversable) -> Iterable[bytes]:
    if path.is_dir():
        for child in sorted(path.iterdir(), key=lambda child: child.name):
            yield from _sources(child)
    elif path.name.endswith(".py"):
        yield path.read_bytes()


def decoder_identity() -> str:
    """A hash of the code that decodes, so that nobody has to remember to raise a version."""
    digest = xxh3_128()
    for part in _DECODER_CODE:
        for source in _sources(resources.files("vstore") / part):
            digest.update(source)
    for name in ("vstore", *_DECODER_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            digest.update(f"{name} {metadata.version(name)}".encode())
    return digest.hexdigest()


class DiskCache:
    """Entries hold what the cache in memory would: tiles, or else the values as they are."""

    def __init__(self, snapshot: Snapshot, settings: DiskSettings) -> None:
        self._snapshot, self.folder = snapshot, CacheFolder(settings)
        self._decoder = decoder_identity()
        self._prefixes: dict[StoredArray, bytes] = {}
        self._trusted: dict[Fingerprint, float] = {}
        self._hits_in_a_row = 0

    def key(self, array: StoredArray, place: Chunk) -> int | None:
        """None for what is not kept: text, and chunks that do not exist."""
        if place is None or array.dtype.hasobject:
            return None
        address = self._snapshot.address
        if array not in self._prefixes:
            root = address.source and (address.source.url_prefix, address.source.endpoint)
            parts = self._decoder, root, array.entry.layout, array.entry.coding, array.order
            self._prefixes[array] = msgspec.msgpack.encode(parts)
        where: object = place if isinstance(place, Reference) else (address.snapshot_id, place)
        if address.source is None and isinstance(place, str):
            # Any tool can write to an exported copy, which keeps its identity all the same.
            try:
                status = os.stat(address.store.child(place))
            except OSError:
                return None
            where = where, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return xxh3_128_intdigest(self._prefixes[array] + msgspec.msgpack.encode(where))

    def holds(self, key: int) -> bool:
        """Whether it seems to have the chunk. Only loading it can tell for certain."""
        # Once all are hits, asking costs more than the few local reads that it would start early.
        if self._hits_in_a_row >= _HITS_TO_STOP_ASKING and not self._snapshot.is_remote:
            return True
        return os.access(self.folder.path(key), os.F_OK)

    def require_unchanged(self, files: Iterable[Fingerprint]) -> None:
        """Check remote files whose chunks it serves. As that takes a request, it is done seldom."""
        source, now = self._snapshot.source, time.monotonic()
        due = [file for file in set(files) if self._trusted.get(file, now) <= now]
        if source and due:
            for file, found in zip(due, source.stat_each([f.path for f in due]), strict=True):
                source.require_unchanged(file, found)
            if len(self._trusted) > _MOST_TRUSTED_FILES:
                self._trusted.clear()
            self._trusted.update(dict.fromkeys(due, now + _TRUSTED_SECONDS))

    def save(self, array: StoredArray, key: int, values: Array | Tiles) -> None:
        if isinstance(values, Tiles):
            payload, offsets = values.data, values.offsets.tobytes()
            tiling, unit = array.tilings.index(values.tiling), _LEAST_UNIT_BYTES
        else:
            payload, offsets = np.ascontiguousarray(values).reshape(-1).view("u1").data, b""
            tiling, unit = _RAW, _RAW_UNIT_BYTES
        unit = max(unit, len(payload) // _MOST_UNITS)
        sums = [xxh3_64_intdigest(payload[at : at + unit]) for at in range(0, len(payload), unit)]
        tables = np.array(sums, np.uint64).tobytes() + offsets
        fields = _HEADER.size + len(tables), len(payload), unit, tiling
        header = _HEADER.pack(0, *fields)[8:] + tables
        self.folder.write(key, struct.pack("<Q", _checksum(key, header)), header, payload)

    def load(
        self,
        array: StoredArray,
        key: int,
        sources: Sequence[tuple[slice, ...]] | None,
        out: Array | None = None,
    ) -> Array | Tiles | None:
        """The chunk, or None if its entry is absent or damaged.

        With `sources` only those parts of it are valid, and only until this thread loads another.
        `out`, which must be contiguous, is used if the entry is not compressed.
        """
        try:
            descriptor = os.open(self.folder.path(key), os.O_RDONLY | os.O_NONBLOCK)
            try:
                values = _load(descriptor, array, key, sources, out)
            finally:
                os.close(descriptor)
        except OSError:
            values = None
        self._hits_in_a_row = 0 if values is None else self._hits_in_a_row + 1
        return values


def _checksum(key: int, header: bytes | memoryview) -> int:
    """It depends on the key, so that no entry can pass for another."""
    return xxh3_64_intdigest(header, key >> 64)


def _load(
    descriptor: int,
    array: StoredArray,
    key: int,
    sources: Sequence[tuple[slice, ...]] | None,
    out: Array | None,
) -> Array | Tiles | None:
    header = os.pread(descriptor, _FIRST_READ, 0)
    if len(header) < _HEADER.size:
        return None
    checksum, length, size, unit, tiling = _HEADER.unpack_from(header)
    if len(header) < length <= array.chunk_bytes:
        header = os.pread(descriptor, length, 0)
    if _checksum(key, memoryview(header)[8:length]) != checksum:
        return None
    units = -(-size // unit)
    sums = memoryview(header)[_HEADER.size : _HEADER.size + 8 * units].cast("Q")
    values: Array | Tiles
    if tiling == _RAW and out is not None:
        values, payload, sources = out, out.reshape(-1).view("u1").data, None
    else:
        payload = (np.empty(size, "u1") if sources is None else scratch("entry", size)).data
        if tiling == _RAW:
            values = np.ndarray(array.chunk_shape, array.dtype, payload)
        else:
            offsets = memoryview(header[_HEADER.size + 8 * units : length]).cast("I")
            values = Tiles(array.tilings[tiling], offsets, payload)
    first, stop = 0, units
    if sources is not None and units > 1:
        measure = values if isinstance(values, Tiles) else array.tilings[False]
        starts, stops = zip(*map(measure.byte_span, sources), strict=True)
        first, stop = min(starts) // unit, -(-max(stops) // unit)
    needed = payload[first * unit : stop * unit]
    if os.preadv(descriptor, [needed], length + first * unit) != len(needed):
        return None
    for number in range(first, stop):
        if xxh3_64_intdigest(payload[number * unit : (number + 1) * unit]) != sums[number]:
            return None
    return values
