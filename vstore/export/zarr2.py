"""Zarr 2 metadata, for Kerchunk references and for NCZarr.

VirtualiZarr's Kerchunk writer does not serve: it gives every array a fill value, and in Zarr 2
xarray masks that, so the zeros of an integer variable without one would read as missing.
"""

import json
from collections.abc import Sequence

import numpy as np

from vstore.schema.catalog import ArrayEntry, Catalog
from vstore.schema.codecs import numcodecs_config
from vstore.schema.layout import STRING
from vstore.schema.values import Attrs, join_path, plain_attribute


def chunk_key(entry: ArrayEntry, path: str, row: int, column: int) -> str:
    key = f"{path}/{'.'.join(map(str, entry.position(row, column))) or 0}"
    return f"{key}.0" if _is_padded_text(entry.layout.dtype) else key


def _is_padded_text(dtype: str) -> bool:
    """Such text, which only copies hold, is declared as characters: netCDF-C 4.9 crashes on it."""
    return dtype.startswith("|S") and dtype != "|S1"


def _array_documents(entry: ArrayEntry, dims: Sequence[str], attrs: Attrs) -> tuple[Attrs, Attrs]:
    layout, coding = entry.layout, entry.coding
    dtype = np.dtype(layout.dtype)
    codecs = [numcodecs_config(name, dtype.itemsize) for name in layout.byte_codecs]
    compressor = codecs.pop() if codecs else None
    if layout.dtype == STRING:
        codecs.insert(0, {"id": "vlen-utf8"})
    is_masked = bool(coding.fills) or dtype.kind == "f"
    coded = coding.packing_attributes(layout.dtype) | coding.time_attributes()
    coded.pop("_FillValue", None)
    array = {
        "zarr_format": 2,
        "shape": layout.with_time(entry.steps, entry.shape),
        "chunks": layout.chunk_shape,
        "dtype": dtype.str,
        "order": "C",
        "fill_value": coding.blank(layout.dtype) if is_masked else None,
        "filters": codecs or None,
        "compressor": compressor,
    }
    return plain_attribute(array), plain_attribute(attrs | coded | {"_ARRAY_DIMENSIONS": dims})


def documents(catalog: Catalog) -> dict[str, Attrs]:
    """By key, for a catalog without segments."""
    found: dict[str, Attrs] = {}
    for path, group in catalog.groups.items():
        found[join_path(path, ".zgroup")] = {"zarr_format": 2}
        found[join_path(path, ".zattrs")] = group.attrs
        for name, variable in group.variables.items():
            key = join_path(path, name)
            dims = variable.with_time(group.axis.dim if group.axis else "", variable.dims)
            array, attrs = _array_documents(catalog.arrays[key], dims, variable.attrs)
            found[f"{key}/.zarray"], found[f"{key}/.zattrs"] = array, attrs
    return found


def for_nczarr(found: dict[str, Attrs]) -> dict[str, Attrs]:
    """The documents as netCDF-C needs them, for a copy."""
    adapted = dict(found)
    for key in (key for key in found if key.endswith(".zarray")):
        attrs_key = key.replace(".zarray", ".zattrs")
        array, attrs = dict(found[key]), dict(found[attrs_key])
        # netCDF-C drops, or crashes on, an array without dimensions. This is its own form for one.
        if not array["shape"]:
            array["shape"] = array["chunks"] = [1]
            attrs["_ARRAY_DIMENSIONS"] = ["_scalar_"]
        if _is_padded_text(array["dtype"]):
            length = np.dtype(array["dtype"]).itemsize
            array |= {part: [*array[part], length] for part in ("shape", "chunks")} | {
                "dtype": "|S1"
            }
            attrs["_ARRAY_DIMENSIONS"] = [
                *attrs["_ARRAY_DIMENSIONS"],
                f"{key.split('/')[-2]}_length",
            ]
        # It does not take the array's fill value for the attribute.
        if isinstance(array["fill_value"], int | float):
            attrs["_FillValue"] = array["fill_value"]
        adapted[key], adapted[attrs_key] = array, attrs
    return adapted


def encoded(document: Attrs) -> bytes:
    return json.dumps(document, allow_nan=False, ensure_ascii=False).encode()
