"""The folder of a disk cache."""

from typing import NamedTuple


class DiskSettings(NamedTuple):
    path: str
    limit: int | None
    """In bytes; by default half of the space that the cache could have."""
    opened: float
    """When the job opened its reader, which its workers inherit."""
