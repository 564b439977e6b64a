"""Which TIFF files are sources. Many are only pictures beside an archive of another format.

This works without tifffile, so that pictures do not call for the extra.
"""

import posixpath
import re
import struct
from collections.abc import Callable

from vstore.builder.options import Options
from vstore.builder.sources.view import View

SIGNATURE = rb"II[*+]\0|MM\0[*+]"
SIDECAR_SUFFIXES = (".aux.xml", ".msk", ".tfw", ".TFW", ".tifw", ".tiffw", ".wld")
UNDATED = "TIFF without --time-from-name"
PICTURE = "TIFF in colour without a place"
WAYS_OUT = {
    UNDATED: "Date them by their names, as in --time-from-name '%Y%m%d%H%M'. For a fixed field "
    "beside other files, give --static band_data.",
    PICTURE: "If they are more than pictures, give --variables band_data.",
}

_PHOTOMETRIC, _GREYS = 262, (0, 1)
_PLACING_TAGS = {33550, 33922, 34264, 34735}
_MOST_TAGS = 1 << 10


def can_be_sources(options: Options) -> bool:
    return bool(options.time_from_name) or _are_named(options)


def _are_named(options: Options) -> bool:
    return any(name.startswith("band_") for name in (*options.variables, *options.static))


def reason_to_pass_over(view: View, options: Options) -> str:
    """One of `WAYS_OUT`, or '' for a source."""
    if _are_named(options):
        return ""
    if not options.time_from_name:
        return UNDATED
    try:
        tags = _first_tags(view)
    except struct.error:
        return ""  # The scan says what is wrong with it.
    is_grey = tags.get(_PHOTOMETRIC, _GREYS[0]) in _GREYS
    return "" if is_grey or not _PLACING_TAGS.isdisjoint(tags) else PICTURE


def sidecars_of(path: str) -> list[str]:
    """Where GDAL looks for an image's mask, its auxiliary metadata, and then its world file."""
    stem = posixpath.splitext(path)[0]
    worlds = f"{stem}.tfw", f"{stem}.TFW", f"{path}w", f"{stem}.wld"
    return [f"{path}.msk", f"{path}.aux.xml", *worlds]


def check_sidecars(view: View, path: str, find: Callable[[str], View | None]) -> None:
    """Refuse a TIFF that depends on a file beside it. `find` gives the file at a path, if any."""
    if re.match(SIGNATURE, view.read(0, 4)):
        from vstore.builder.sources.tiff.sidecars import require_independent

        require_independent(view, sidecars_of(path), find)


def _first_tags(view: View) -> dict[int, int]:
    """The tags of the first image, each with its value if that is one short number."""
    head = view.read(0, 16)
    order = "<" if head.startswith(b"II") else ">"
    forms = ("8xQ", "Q", "H10xH6x") if b"+" in head[2:4] else ("4xI", "H", "H6xH2x")
    header, counter, entry = (struct.Struct(order + form) for form in forms)
    (start,) = header.unpack_from(head)
    (count,) = counter.unpack(view.read(start, counter.size))
    entries = view.read(start + counter.size, min(count, _MOST_TAGS) * entry.size)
    return dict(entry.iter_unpack(entries))
