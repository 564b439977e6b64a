"""The members of a plain tar, each of which is a byte range of it."""

import posixpath
import tarfile
from collections.abc import Iterator
from dataclasses import dataclass

from vstore.builder.sources.view import View
from vstore.schema.records import UnfitFileError

_END_MARK = bytes(tarfile.BLOCKSIZE)
_LONGEST_PADDING = 1 << 20
_SMALL_GAP = 1 << 17
_SMALL_GAPS_IN_A_ROW = 8
_READ_AHEAD = 1 << 22
_SPARSE = "a sparse member, which is no byte range of its tar"


@dataclass(frozen=True)
class Entry:
    """A regular file of a tar or zip."""

    name: str
    offset: int
    size: int
    packing: str = ""
    """What it is, if its content is not these bytes."""
    crc: int | None = None
    """The CRC-32 of its content, which only a zip states."""


def is_tar(view: View) -> bool:
    """By the checksum of the first header, as the oldest tars have no signature."""
    try:
        tarfile.TarInfo.frombuf(view.read(0, tarfile.BLOCKSIZE), "utf-8", "replace")
    except tarfile.HeaderError:
        return False
    return True


def entries(view: View) -> Iterator[Entry]:
    """In stored order. A name that comes again replaces the earlier file, as on unpacking."""
    seen: dict[str, Entry] = {}
    try:
        with tarfile.open(
            fileobj=view.file(), mode="r:", encoding="utf-8", errors="backslashreplace"
        ) as archive:
            for info in archive:
                name = plain_name(info.name)
                if info.isreg():
                    packing = _SPARSE if info.issparse() else ""
                    seen[name] = Entry(name, info.offset_data, info.size, packing)
                    yield seen[name]
                elif info.islnk() and (target := seen.get(plain_name(info.linkname))):
                    yield Entry(name, target.offset, target.size, target.packing)
            end = archive.offset
    except tarfile.TarError as error:
        raise _damaged(str(error)) from None
    # `tarfile` takes a damaged header, or the end of a truncated file, for the archive's end.
    rest = view.read(end, _LONGEST_PADDING)
    if len(rest) < len(_END_MARK):
        raise _damaged("it ends without a tar's end mark")
    if not rest.startswith(_END_MARK):
        raise _damaged(f"there is no header at byte {end:,}")
    if rest.strip(b"\0"):
        raise _damaged(f"more follows its end mark at byte {end:,}, as in joined tars")


def plain_name(name: str) -> str:
    return posixpath.normpath(f"/{name}").lstrip("/")


def _damaged(found: str) -> UnfitFileError:
    return UnfitFileError("Tar files cannot be read", f"truncated or damaged: {found}")


def reading_ahead(view: View) -> View:
    """For listing a tar in a bucket: among small members, a request for each header is too slow."""
    start, window, last, small_gaps = 0, b"", 0, 0

    def fetch(offset: int, length: int) -> bytes:
        nonlocal start, window, last, small_gaps
        if offset > last + _SMALL_GAP:
            small_gaps = 0
        elif offset > last + tarfile.BLOCKSIZE:
            small_gaps += 1
        last = offset
        if not start <= offset <= offset + length <= start + len(window):
            if small_gaps < _SMALL_GAPS_IN_A_ROW:
                return view.read(offset, length)
            start, window = offset, view.read(offset, max(length, _READ_AHEAD))
        return window[offset - start : offset - start + length]

    return View(view.size, fetch)
