"""A read-only zarr Store that works in any process, forked ones included."""

import asyncio
import warnings
from collections.abc import AsyncIterator, Iterable

import numpy as np
from zarr.abc.buffer import Buffer, BufferPrototype
from zarr.abc.store import ByteRequest, OffsetByteRequest, RangeByteRequest, Store

from vstore.storage.location import PathLike
from vstore.storage.snapshot import Chunk, Snapshot


def open_store(store: PathLike, ref: str = "main", source_root: PathLike | None = None) -> Store:
    """A read-only zarr Store on one snapshot, for `xr.open_zarr` or `zarr.open`.

    Parameters
    ----------
    store
        The path or URL of the store.
    ref
        A branch, tag or snapshot id. It is resolved now, once.
    source_root
        Where the source files are, if not where the store says.

    Returns
    -------
    zarr.abc.store.Store
        It can be pickled, and works in forked processes, where Icechunk's own store hangs.

    See Also
    --------
    open_dataset : Faster, and joins segments.

    Examples
    --------
    >>> import xarray as xr
    >>> xr.open_zarr(vstore.open_store("radklim.icechunk")).RR.shape
    (240, 220, 180)
    """
    # zarr 3.1 warns at every array with HDF5's deflate, which no core codec can express.
    warnings.filterwarnings("ignore", "Numcodecs codecs are not in the Zarr version 3")
    return SnapshotStore(Snapshot.open(store, ref, source_root))


class SnapshotStore(Store):
    supports_writes = False
    supports_deletes = False
    supports_listing = True
    supports_consolidated_metadata = False

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__(read_only=True)
        self._snapshot = snapshot

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SnapshotStore) and other._snapshot == self._snapshot

    def __hash__(self) -> int:
        return hash(self._snapshot)

    def __repr__(self) -> str:
        address = self._snapshot.address
        return f"<vstore Store {address.store} at {address.snapshot_id}>"

    def _locate(self, key: str) -> tuple[bool, Chunk]:
        """Whether the key names a chunk of an indexed array, and where that chunk is."""
        parts = key.split("/")
        if "c" not in parts:
            return False, None
        cut = len(parts) - 1 - parts[::-1].index("c")
        path, position = "/".join(parts[:cut]), parts[cut + 1 :]
        entry = self._snapshot.catalog.arrays.get(path)
        if entry is None or not all(map(str.isdigit, position)):
            return False, None
        indices = [int(index) for index in position]
        grid = entry.layout.with_time(entry.rows, entry.grid)
        if len(indices) != len(grid) or any(np.greater_equal(indices, grid)):
            return True, None
        row = 0 if entry.layout.time_axis is None else indices.pop(entry.layout.time_axis)
        return True, self._snapshot.locate(path, row, [entry.column(indices)])[0]

    def _read(self, key: str) -> memoryview | None:
        is_chunk, chunk = self._locate(key)
        (data,) = self._snapshot.fetch([chunk]) if is_chunk else self._snapshot.get([key])
        return None if data is None else memoryview(data)

    async def get(
        self, key: str, prototype: BufferPrototype, byte_range: ByteRequest | None = None
    ) -> Buffer | None:
        data = await asyncio.to_thread(self._read, key)
        if data is None:
            return None
        if isinstance(byte_range, RangeByteRequest):
            data = data[byte_range.start : byte_range.end]
        elif isinstance(byte_range, OffsetByteRequest):
            data = data[byte_range.offset :]
        elif byte_range is not None:
            data = data[max(0, len(data) - byte_range.suffix) :]
        return prototype.buffer.from_bytes(data)

    async def get_partial_values(
        self, prototype: BufferPrototype, key_ranges: Iterable[tuple[str, ByteRequest | None]]
    ) -> list[Buffer | None]:
        return await asyncio.gather(*(self.get(key, prototype, part) for key, part in key_ranges))

    async def exists(self, key: str) -> bool:
        is_chunk, chunk = await asyncio.to_thread(self._locate, key)
        return (chunk if is_chunk else await asyncio.to_thread(self._read, key)) is not None

    async def set(self, key: str, value: Buffer) -> None:
        raise ValueError("A vstore Store is read-only; `vstore build` updates it.")

    async def delete(self, key: str) -> None:
        raise ValueError("A vstore Store is read-only; `vstore build --prune` drops steps.")

    async def _keys(self, prefix: str, *, deep: bool) -> AsyncIterator[str]:
        for key in await asyncio.to_thread(self._snapshot.list_keys, prefix, deep=deep):
            yield key

    def list(self) -> AsyncIterator[str]:
        return self._keys("", deep=True)

    def list_prefix(self, prefix: str) -> AsyncIterator[str]:
        return self._keys(prefix, deep=True)

    def list_dir(self, prefix: str) -> AsyncIterator[str]:
        return self._keys(prefix, deep=False)
