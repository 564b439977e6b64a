"""Listing, identifying and reading source files, wherever they lie. Nothing here writes."""

from vstore.storage.files.bucket import BucketSource
from vstore.storage.files.local import LocalSource
from vstore.storage.files.source import ByteSource, Range
from vstore.storage.location import Location

__all__ = ["ByteSource", "Range", "byte_source"]


def byte_source(root: Location) -> ByteSource:
    """The files below `root`. Making the object costs nothing and opens no connection."""
    if root.is_web:
        from vstore.storage.files.web import WebSource

        return WebSource(root)
    return LocalSource(root) if root.is_local else BucketSource(root)
