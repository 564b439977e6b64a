"""Files of one archive repeat most of their headers, and a process decodes each only once.

A dataset's declaration is kept with every byte that HDF5 read for it. It serves another file only
if that file has the same bytes at the same places, from which HDF5 could give nothing else.

HDF5 does not read again what it has in its cache. So nothing is kept of a dataset that was met
before in its file, or that draws on what datasets share: texts of variable length, named types
and the table of shared messages.
"""

from collections.abc import Buffer
from typing import Any

from h5py import h5d, h5g, h5o

from vstore.builder.sources.netcdf.declarations import Declaration, declaration_of
from vstore.builder.sources.view import View

_MOST_KEPT = 4096
_MOST_BYTES_OF_ONE = 1 << 14

_SUPERBLOCK_SETTINGS = 8, 20
"""After the signature: versions, the sizes of numbers and, from version 2, two addresses."""
_NO_EXTENSION = b"\xff" * 8

type _Reads = list[tuple[int, bytes]]

_kept: dict[tuple[bytes, int], tuple[_Reads, Declaration]] = {}


class Declarations:
    """Of the datasets of one file, which HDF5 must read through `watched`."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.watched = View(view.size, self._fetch)
        self._reads: _Reads | None = None
        self._met: set[int] = set()
        self._settings = settings = view.read(*_SUPERBLOCK_SETTINGS)
        # Only a superblock with an extension can have a table of shared messages.
        self._may_keep = settings[:1] < b"\2" or settings.endswith(_NO_EXTENSION)

    def _fetch(self, offset: int, length: int) -> Buffer:
        data = self._view.buffer(offset, length)
        if self._reads is not None:
            self._reads.append((offset, bytes(data)))
        return data

    def known_at(self, address: int) -> Declaration | None:
        """The declaration of a sibling's dataset, if this file has the same at `address`."""
        reads, declaration = _kept.get((self._settings, address), ((), None))
        is_same = all(self._view.read(offset, len(data)) == data for offset, data in reads)
        return declaration if is_same else None

    def read(
        self, group: h5g.GroupID, name: bytes, address: int | None
    ) -> tuple[Any, Declaration | None]:
        """A group's member, with its declaration if it is a dataset. Soft links have no address."""
        reads: _Reads = []
        self._reads = reads
        try:
            member = h5o.open(group, name)
            declaration = declaration_of(member) if isinstance(member, h5d.DatasetID) else None
        finally:
            self._reads = None
        if address is None:
            self._may_keep = False  # Any dataset may be the one that was met.
        elif address not in self._met:
            self._met.add(address)
            if self._may_keep and declaration and declaration.is_self_contained:
                self._keep(address, reads, declaration)
        return member, declaration

    def _keep(self, address: int, reads: _Reads, declaration: Declaration) -> None:
        is_whole = any(offset == address for offset, _ in reads)
        if is_whole and sum(len(data) for _, data in reads) <= _MOST_BYTES_OF_ONE:
            if len(_kept) >= _MOST_KEPT:
                _kept.clear()
            _kept[self._settings, address] = reads, declaration
