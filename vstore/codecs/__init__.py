"""Codecs that turn one field of a GRIB, RADOLAN, ODIM or TIFF file into a chunk's numbers.

Zarr finds the classes by entry point. They load on first use, because vstore's own reads
go through `fields` and need not import Zarr.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vstore.codecs.plugins import GribCodec, OdimCodec, RadolanCodec, TiffCodec

__all__ = ["GribCodec", "OdimCodec", "RadolanCodec", "TiffCodec"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'vstore.codecs' has no attribute {name!r}")
    return getattr(import_module("vstore.codecs.plugins"), name)
