"""Zarr 2 and 3 as a source: every chunk or shard is a source file of its own."""

MARKERS = ("zarr.json", ".zgroup", ".zarray")
"""A folder with one of these files is a Zarr store."""
