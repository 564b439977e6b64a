"""Compressed files. GRIB, or a single field, is read in place; the others must be unpacked."""

import bz2
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from vstore.builder.sources import formats
from vstore.builder.sources.containers import zip as zip_file
from vstore.builder.sources.containers.tar import is_tar
from vstore.builder.sources.source import Source
from vstore.builder.sources.view import Span, View
from vstore.codecs.grib.packed import LARGEST_CONTENT, Unpacker, chunks_of
from vstore.schema.records import UnfitFileError, unreadable

UNPACK = "Unpack them first."
"""`unpacking.with_commands` adds the command."""

_HEAD_BYTES = 1 << 12
_READ_AT_ONCE, _KEPT_UNMEASURED = 1 << 23, 1 << 27
_EMPTY_BZIP2 = bz2.compress(b"")[4:]
_ARCHIVES = {
    b"7z\xbc\xaf\x27\x1c": "a 7-Zip archive",
    b"Rar!\x1a\x07": "a RAR archive",
    b"\xfd7zXZ\x00": "a file packed with xz",
    b"\x28\xb5\x2f\xfd": "a file packed with zstd",
    b"\x1f\x9d\x90": "a file packed with compress",
}


@dataclass(frozen=True)
class Compression:
    codec: str
    adjective: str
    signature: tuple[bytes, ...]
    decompressor: Callable[[], Any]
    head_bytes: int
    """Enough compressed bytes to give the first bytes of the content."""


_COMPRESSIONS = (
    Compression("gzip", "gzipped", (b"\x1f\x8b",), lambda: zlib.decompressobj(31), 1 << 13),
    Compression(
        "bz2",
        "bzip2-packed",
        tuple(b"BZh%d1AY&SY" % level for level in range(1, 10)),
        bz2.BZ2Decompressor,
        1 << 20,
    ),
)


def compression_of(view: View) -> Compression | None:
    head = view.read(0, 16)
    return next((row for row in _COMPRESSIONS if head.startswith(row.signature)), None)


def inflated_head(view: View, compression: Compression) -> View | None:
    """The first bytes of the content, or None if the file is too damaged to give any."""
    try:
        packed = view.read(0, compression.head_bytes)
        decompressor = compression.decompressor()
        head = decompressor.decompress(packed, _HEAD_BYTES)
    except (zlib.error, OSError):
        return None
    return View.of_bytes(head) if head or decompressor.eof else None


def packing_of(view: View) -> str:
    """What the file is, such as "a zip archive", if only unpacking can make it readable."""
    if zip_file.is_zip(view):
        return zip_file.packing_of(view)
    head = view.read(0, 16)
    for signature, description in _ARCHIVES.items():
        if head.startswith(signature):
            return description
    compression = compression_of(view)
    content = inflated_head(view, compression) if compression else None
    if compression is None or content is None:
        return ""
    if is_tar(content):
        return f"a {compression.adjective} tar"
    found = formats.recognise(content)
    if found is formats.NETCDF4:
        return f"{compression.adjective} NetCDF or HDF5"
    return f"{compression.adjective} {found.name}" if found and not found.may_be_gzipped else ""


def must_be_unpacked(found: str) -> UnfitFileError:
    return UnfitFileError("Packed files cannot be read in place", found, UNPACK)


def _pieces(view: View, unpacker: Unpacker, compression: Compression) -> Iterator[bytes]:
    size = 0
    for offset in range(0, view.size, _READ_AT_ONCE):
        try:
            for piece in unpacker.feed(view.read(offset, _READ_AT_ONCE)):
                size += len(piece)
                if max(size, view.size) > LARGEST_CONTENT:
                    raise must_be_unpacked(f"a {compression.adjective} file of more than 1 GiB")
                yield piece
        except ValueError as error:
            if unpacker.streams > 1 and not unpacker.stream_start.startswith(compression.signature):
                raise _has_more(compression) from None
            raise unreadable(f"a damaged {compression.adjective} file ({error})") from None
    if not unpacker.is_at_end:
        raise unreadable(f"a truncated {compression.adjective} file")


def _has_more(compression: Compression) -> UnfitFileError:
    return must_be_unpacked(f"a {compression.adjective} file with more after its first stream")


def inflated(view: View, compression: Compression) -> View:
    """The whole content, its checksums verified. A large one is measured before it is kept."""
    unpacker, content = Unpacker(compression.codec), bytearray()
    pieces = _pieces(view, unpacker, compression)
    for piece in pieces:
        content += piece
        if len(content) > _KEPT_UNMEASURED:
            content.clear()
            deque(pieces, maxlen=0)
            for again in _pieces(view, Unpacker(compression.codec), compression):
                content += again
    found = View.of_bytes(content)
    if unpacker.streams > 1:
        ends_empty = view.read(view.size - len(_EMPTY_BZIP2), len(_EMPTY_BZIP2)) == _EMPTY_BZIP2
        if ends_empty or not is_grib(found):
            raise _has_more(compression)
    return found


def is_grib(content: View) -> bool:
    found = formats.recognise(content)
    return found is not None and found.name == "GRIB"


def grib_chunks(view: View, content: View, compression: Compression) -> dict[int, Span]:
    """By the end of each field in the content, the bytes of the file that stand for it."""
    try:
        return chunks_of(compression.codec, view.read(0, view.size), content.read)
    except ValueError as error:
        raise must_be_unpacked(f"a {compression.adjective} file with {error}") from None


def require_one_field(source: Source, content: View, compression: Compression) -> None:
    """A codec is handed the whole content, and would give the first of several fields."""
    variables = source.variables.values()
    readable = [variable for variable in variables if variable.is_number and not variable.refusal]
    tables = [found.table for found in source.chunks(readable).values() if found.table is not None]
    ranges = [line[1:] for table in tables for line in table[table[..., 0] >= 0].tolist()]
    fields = len(ranges) + sum(1 for variable in variables if variable.refusal)
    if len(ranges) == fields == 1:
        # A parser may have passed over a message that repeats another.
        ((offset, length),) = ranges
        around = content.part(0, offset), content.part(offset + length, content.size)
        fields += any(formats.recognise(part) for part in around)
    if fields > 1:
        raise must_be_unpacked(f"a {compression.adjective} file of several fields or messages")
