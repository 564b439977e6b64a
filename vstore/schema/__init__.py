"""All that a store persists, as plain values: no I/O, and no import of Icechunk or zarr."""
