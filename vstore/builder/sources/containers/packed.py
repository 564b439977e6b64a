"""Compressed files. One that holds a single field is one chunk; the others must be unpacked."""

import bz2
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from vstore.builder.sources import formats
from vstore.builder.sources.containers.tar import is_tar
from vstore.builder.sources.source import Source
from vstore.builder.sources.view import View
from vstore.schema.records import UnfitFileError, unreadable

UNPACK = "Unpack them first, for example with `gunzip` or `unzip`; a plain tar may stay as it is."

_HEAD_BYTES = 1 << 12
_LARGEST_FIELD = 1 << 30
_ARCHIVES = {
    b"PK\x03\x04": "a zip archive",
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


def inflated(view: View, compression: Compression) -> View:
    """The whole content, its checksum verified."""
    decompressor = compression.decompressor()
    try:
        content = decompressor.decompress(view.read(0, _LARGEST_FIELD), _LARGEST_FIELD)
    except (zlib.error, OSError) as error:
        raise unreadable(f"a damaged {compression.adjective} file ({error})") from None
    if max(len(content), view.size) >= _LARGEST_FIELD:
        raise must_be_unpacked(f"a {compression.adjective} file of more than 1 GiB")
    if not decompressor.eof:
        raise unreadable(f"a truncated {compression.adjective} file")
    if decompressor.unused_data:
        raise must_be_unpacked(f"a {compression.adjective} file with more after its first stream")
    return View.of_bytes(content)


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
