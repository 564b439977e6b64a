"""The table of formats. A format's module is imported only when one of its files is met."""

import pkgutil
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from vstore.builder.sources import foreign
from vstore.builder.sources.source import Source
from vstore.builder.sources.tiff.selection import SIGNATURE
from vstore.builder.sources.view import View
from vstore.schema.records import UnfitFileError, unreadable

_HEAD_BYTES = 1 << 12
_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_SMALLEST_USER_BLOCK = 512


@dataclass(frozen=True)
class Format:
    name: str
    parser: str
    """Its VirtualiZarr parser, as "module:class" below this package; NetCDF has its own opener."""
    start: bytes | None = None
    """A pattern that the first bytes match."""
    in_hdf5: Callable[[Any], bool] | None = None
    """For a kind of HDF5: whether an open `h5py.File` is of this kind."""
    suffixes: tuple[str, ...] = ()
    """A file with such a name that is of no format is a problem, and not passed over."""
    may_be_gzipped: bool = False
    """Its codec takes a whole file, so a gzipped file of one field can be one chunk."""
    has_runs: bool = False
    """Its parser takes `forecasts`, which lays fields out by run and lead."""


def _has(file: Any, *names: bytes) -> bool:
    return all(map(file.id.links.exists, names))


# Each has two marks, so that a file with one damaged name does not pass for NetCDF.
def _is_odim(file: Any) -> bool:
    has_object = _has(file, b"what") and "object" in file["what"].attrs
    if has_object or not _has(file, b"dataset1"):
        return has_object
    return _has(file, b"where") or "dataset1/data1/what" in file


def _is_knmi(file: Any) -> bool:
    if not _has(file, b"overview"):
        return _has(file, b"image1", b"geographic")
    return (
        "geographic" in file or "scan1" in file or "product_datetime_end" in file["overview"].attrs
    )


NETCDF3 = Format("NetCDF3", "", rb"CDF[\x01\x02\x05]", suffixes=(".nc", ".nc3", ".netcdf"))
NETCDF4 = Format("NetCDF4", "", in_hdf5=lambda _: True, suffixes=(".nc4",))
GEOTIFF = Format("GeoTIFF", "tiff.parser:TiffParser", SIGNATURE, suffixes=(".tif", ".tiff"))
FORMATS = (
    NETCDF3,
    GEOTIFF,
    Format(
        "RADOLAN", "radar.radolan:RadolanParser", rb"[A-Z%][A-Z0-9]\d{15}BY", may_be_gzipped=True
    ),
    Format("ODIM", "radar.odim:OdimParser", in_hdf5=_is_odim),
    Format("KNMI", "radar.knmi:KnmiParser", in_hdf5=_is_knmi),
    NETCDF4,
    # A bulletin's header may come before the first message.
    Format(
        "GRIB",
        "grib.parser:GribParser",
        rb".{0,1024}?GRIB...[\x01\x02]",
        suffixes=(".grib", ".grib1", ".grib2", ".grb", ".grb1", ".grb2", ".gb2"),
        may_be_gzipped=True,
        has_runs=True,
    ),
)
"""The first that fits a file is its format."""

SUFFIXES = tuple(suffix for row in FORMATS for suffix in row.suffixes)


def _hdf5_start(view: View) -> int | None:
    """Where the signature is: a user block, whose size is a power of two, may come first."""
    offset = 0
    while offset < view.size:
        if view.read(offset, len(_HDF5_SIGNATURE)) == _HDF5_SIGNATURE:
            return offset
        offset = 2 * offset or _SMALLEST_USER_BLOCK
    return None


def recognise(view: View) -> Format | None:
    """The format by the first bytes alone, so that nothing can crash: all HDF5 is `NETCDF4`."""
    head = view.read(0, _HEAD_BYTES)
    if not head.startswith(_HDF5_SIGNATURE):
        for row in FORMATS:
            if row.start and re.match(row.start, head, re.DOTALL):
                return row
    return None if _hdf5_start(view) is None else NETCDF4


@contextmanager
def open_source(view: View, *, forecasts: bool = False) -> Iterator[Source]:
    """The variables that the bytes hold. Chunk offsets count from the view's start."""
    with view.failures_first(), ExitStack() as stack:
        yield _open(view, stack, forecasts)


def _open(view: View, stack: ExitStack, forecasts: bool) -> Source:
    found = recognise(view)
    if found is None:
        if not view.size:
            raise unreadable("the file is empty")
        if name := foreign.foreign_format(view):
            raise foreign.refusal(f"{name}, by its first bytes")
        raise unreadable(f"not a NetCDF file: it starts with {view.read(0, 8)!r}")
    if found is NETCDF3:
        from vstore.builder.sources.netcdf.classic import ClassicSource

        return ClassicSource(view)
    if found is NETCDF4:
        from vstore.builder.sources.netcdf.hdf5 import HDF5Source, open_hdf5
        from vstore.builder.sources.netcdf.siblings import Declarations

        # HDF5's versions disagree on whether addresses count the user block, so it is cut off.
        start = _hdf5_start(view) or 0
        content = view.part(start, view.size) if start else view
        declarations = Declarations(content)
        file = stack.enter_context(open_hdf5(declarations.watched))
        found = next(row for row in FORMATS if row.in_hdf5 and row.in_hdf5(file))
        if found is NETCDF4:
            return HDF5Source(file, declarations, content, start)
    from vstore.builder.sources.manifests import parse

    parser = pkgutil.resolve_name(f"{__package__}.{found.parser}")
    try:
        return parse(parser(forecasts=forecasts) if found.has_runs else parser(), view)
    except UnfitFileError as error:
        cause, *details = error.args
        raise UnfitFileError(cause.replace("as NetCDF", f"as {found.name}"), *details) from None
