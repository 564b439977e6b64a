"""Zarr 2 metadata, for Kerchunk references and for NCZarr.

VirtualiZarr's Kerchunk writer does not serve: it gives every array a fill value, and in Zarr 2
xarray masks that, so the zeros of an integer variable without one would read as missing.
"""

import json
from typing import Any

import numpy as np

from vstore.schema.catalog import ArrayEntry, Catalog
from vstore.schema.codecs import codec
from vstore.schema.layout import STRING
from vstore.schema.values import Attrs, join_path, plain_attribute


def chunk_key(entry: ArrayEntry, path: str, row: int, column: int) -> str:
    key = f"{path}/{'.'.join(map(str, entry.position(row, column))) or 0}"
    return f"{key}.0" if _is_padded_text(entry.layout.dtype) else key


def _is_padded_text(dtype: str) -> bool:
    """Such text, which only copies hold, is declared as characters: netCDF-C 4.9 crashes on it."""
    return dtype.startswith("|S") and dtype != "|S1"


def _array_arguments(entry: ArrayEntry, dims: tuple[str, ...], attrs: Attrs) -> Attrs:
    """Those of `zarr.create_array`."""
    import numcodecs

    layout, coding = entry.layout, entry.coding
    dtype = np.dtype(layout.dtype)
    filters = [codec(name, dtype.itemsize) for name in layout.byte_codecs]
    compressor = filters.pop() if filters else None
    if layout.dtype == STRING:
        filters.insert(0, numcodecs.VLenUTF8())
    is_masked = bool(coding.fills) or dtype.kind == "f"
    coded = coding.packing_attributes(layout.dtype) | coding.time_attributes()
    coded.pop("_FillValue", None)
    return {
        "shape": layout.with_time(entry.steps, entry.shape),
        "chunks": layout.chunk_shape,
        "dtype": "str" if layout.dtype == STRING else layout.dtype,
        "fill_value": coding.blank(layout.dtype) if is_masked else None,
        "filters": filters or None,
        "compressors": compressor,
        "order": "F" if layout.is_transposed else "C",
        "attributes": plain_attribute(attrs | coded | {"_ARRAY_DIMENSIONS": dims}),
    }


def _adapt_to_nczarr(name: str, array: Attrs) -> None:
    attrs = array["attributes"]

    def add_dimension(dim: str, length: int) -> None:
        array["shape"] += (length,)
        array["chunks"] += (length,)
        attrs["_ARRAY_DIMENSIONS"].append(dim)

    # netCDF-C drops, or crashes on, an array without dimensions. This is its own form for one.
    if not array["shape"]:
        add_dimension("_scalar_", 1)
    if _is_padded_text(array["dtype"]):
        add_dimension(f"{name}_length", np.dtype(array["dtype"]).itemsize)
        array["dtype"] = "|S1"
    # It does not take the array's fill value for the attribute.
    if array["fill_value"] is not None and np.isfinite(array["fill_value"]):
        attrs["_FillValue"] = plain_attribute(array["fill_value"])


def documents(catalog: Catalog, *, is_copy: bool = False) -> dict[str, bytes]:
    """By key, for a catalog without segments. A copy's suit netCDF-C, and are consolidated."""
    import zarr

    found: dict[str, Any] = {}
    for path, group in sorted(catalog.groups.items()):
        node = zarr.create_group(found, path=path, zarr_format=2, attributes=group.attrs)
        for name, variable in group.variables.items():
            dims = variable.with_time(group.axis.dim if group.axis else "", variable.dims)
            array = _array_arguments(catalog.arrays[join_path(path, name)], dims, variable.attrs)
            if is_copy:
                _adapt_to_nczarr(name, array)
            node.create_array(name, **array)
    if is_copy:
        zarr.consolidate_metadata(found, zarr_format=2)
    # netCDF-C does not know JSON's escapes for letters beyond ASCII.
    return {
        key: json.dumps(json.loads(document.to_bytes()), ensure_ascii=False).encode()
        for key, document in found.items()
    }
