"""GeoTIFF, whose tags tifffile reads. What every build calls here does without the extra `tiff`."""

from vstore.builder.sources.tiff.selection import (
    SIDECAR_SUFFIXES,
    can_be_sources,
    check_sidecars,
    reason_to_pass_over,
    sidecars_of,
)

__all__ = [
    "SIDECAR_SUFFIXES",
    "can_be_sources",
    "check_sidecars",
    "reason_to_pass_over",
    "sidecars_of",
]
