"""GeoTIFF, whose tags tifffile reads. It needs the extra `tiff`."""
