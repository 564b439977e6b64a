"""The members of a zip. Those that are stored as they are, are byte ranges of it."""

import posixpath
import stat
import struct
import zipfile
import zlib
from collections.abc import Iterator
from itertools import batched

from vstore.builder.sources.containers.tar import Entry, plain_name
from vstore.builder.sources.view import View
from vstore.builder.sources.zarr import MARKERS
from vstore.schema.records import UnfitFileError

_SIGNATURE = b"PK\x03\x04"
_HEADER = struct.Struct("<4s22xHH")
_ENCRYPTED = 1
_HEADERS_AT_ONCE = 1024
_CHECKED_AT_ONCE = 1 << 23


def is_zip(view: View) -> bool:
    return view.read(0, len(_SIGNATURE)) == _SIGNATURE


def _files(view: View) -> list[zipfile.ZipInfo]:
    try:
        with view.failures_first(), zipfile.ZipFile(view.file()) as archive:
            infos = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError) as error:
        raise _damaged(str(error)) from None
    return [
        i for i in infos if not (i.filename.endswith("/") or stat.S_ISLNK(i.external_attr >> 16))
    ]


def _packing(info: zipfile.ZipInfo) -> str:
    if info.flag_bits & _ENCRYPTED:
        return "an encrypted member of a zip"
    return "" if info.compress_type == zipfile.ZIP_STORED else "a compressed member of a zip"


def packing_of(view: View) -> str:
    """What the zip is, if none of it can be read in place. Damage is left for `entries` to tell."""
    try:
        files = _files(view)
    except UnfitFileError:
        return ""
    if any(posixpath.basename(info.filename) in MARKERS for info in files):
        return "a zipped Zarr store"
    return "a zip archive" if all(_packing(info) for info in files if info.file_size) else ""


def entries(view: View) -> Iterator[Entry]:
    """In stored order. A member's bytes follow its own header, whose length only that tells."""
    for batch in batched(_files(view), _HEADERS_AT_ONCE):
        view.expect([(max(info.header_offset, 0), _HEADER.size) for info in batch])
        for info in batch:
            header = view.read(info.header_offset, _HEADER.size) if info.header_offset >= 0 else b""
            if len(header) < _HEADER.size or not header.startswith(_SIGNATURE):
                raise _damaged(f"there is no header at byte {info.header_offset:,}")
            offset = info.header_offset + _HEADER.size + sum(_HEADER.unpack(header)[1:])
            packing, size = _packing(info), info.compress_size
            if offset + size > view.size or not (packing or size == info.file_size):
                raise _damaged(f"the member at byte {info.header_offset:,} does not fit it")
            # Some programs on Windows write its separator.
            name = plain_name(info.filename.replace("\\", "/"))
            yield Entry(name, offset, size, packing, info.CRC)


def crc_refusal(content: View, entry: Entry) -> UnfitFileError | None:
    """For a member whose bytes are not those that were put into its zip."""
    if entry.crc is None:
        return None
    crc = 0
    for offset in range(0, content.size, _CHECKED_AT_ONCE):
        crc = zlib.crc32(content.buffer(offset, _CHECKED_AT_ONCE), crc)
    return None if crc == entry.crc else _damaged("a member's bytes do not match their CRC")


def _damaged(found: str) -> UnfitFileError:
    return UnfitFileError("Zip files cannot be read", f"truncated or damaged: {found}")
