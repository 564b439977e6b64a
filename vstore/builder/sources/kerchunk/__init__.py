"""Kerchunk references as a source: their chunks are taken over, and no NetCDF file is scanned."""

from functools import lru_cache

from vstore.builder.sources.kerchunk.keys import fingerprint_of, is_references
from vstore.builder.sources.source import Source
from vstore.errors import SourceError
from vstore.schema.values import Fingerprint
from vstore.storage.location import Location

__all__ = ["is_references", "open_references"]


@lru_cache(maxsize=1)
def open_references(fingerprint: Fingerprint, root: Location) -> Source:
    """References that were scanned before, if they are still the same."""
    from vstore.builder.sources.kerchunk.source import KerchunkSource

    if fingerprint_of(fingerprint.path) != fingerprint:
        raise SourceError(
            f"The references {fingerprint.path} have changed. Run `vstore build` again."
        )
    return KerchunkSource(fingerprint.path, root)
