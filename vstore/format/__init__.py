"""The store format as plain values: no I/O, and no import of Icechunk or zarr."""
