"""The byte codecs that a layout may name, and the Zarr 3 metadata that describes an array."""

import json
from collections.abc import Buffer, Sequence
from functools import cache
from typing import Any

import numpy as np

from vstore.schema.layout import STRING, Coding, Layout, xarray_fill_attribute
from vstore.schema.values import Array, Attrs, plain_attribute

CODECS = ("shuffle", "zlib", "gzip", "zstd", "blosc", "bz2", "fletcher32")


def numcodecs_config(name: str, itemsize: int) -> Attrs:
    """Levels matter only for the chunks that vstore writes: any level decodes alike."""
    settings: dict[str, Attrs] = {
        "shuffle": {"elementsize": itemsize},
        "blosc": {"cname": "zstd", "clevel": 3, "shuffle": 1, "blocksize": 0},
        "fletcher32": {},
    }
    return {"id": name, **settings.get(name, {"level": 4})}


@cache
def codec(name: str, itemsize: int) -> Any:
    import numcodecs

    config = numcodecs_config(name, itemsize)
    if name == "blosc":
        config["typesize"] = itemsize
    return numcodecs.get_codec(config)


def _text_codec() -> Any:
    import numcodecs

    return numcodecs.VLenUTF8()


def encode_chunk(layout: Layout, chunk: Array) -> bytes:
    """The bytes of one whole chunk, given in storage order."""
    flat = np.array(chunk, layout.dtype, order="C").reshape(-1)
    data = _text_codec().encode(flat) if layout.dtype == STRING else flat.view("u1")
    for name in layout.codecs:
        data = codec(name, flat.itemsize).encode(data)
    return bytes(data)


def decode_bytes(codecs: Sequence[str], itemsize: int, data: Buffer) -> Buffer:
    for name in reversed(codecs):
        data = codec(name, itemsize).decode(data)
    return data


def decode_chunk(layout: Layout, data: Buffer) -> Array:
    """One whole chunk in storage order, by the general path."""
    data = decode_bytes(layout.codecs, np.dtype(layout.dtype).itemsize, data)
    flat = (
        _text_codec().decode(data) if layout.dtype == STRING else np.frombuffer(data, layout.dtype)
    )
    return np.reshape(flat, layout.chunk_shape)


def _zarr_codec(name: str, itemsize: int) -> Attrs:
    config = numcodecs_config(name, itemsize)
    del config["id"]
    if name == "blosc":
        config |= {"shuffle": "shuffle", "typesize": itemsize}
    elif name == "zstd":
        config["checksum"] = False
    elif name != "gzip":
        name = f"numcodecs.{name}"
    return {"name": name, "configuration": config}


def array_document(
    layout: Layout, coding: Coding, shape: Sequence[int], dims: Sequence[str], attrs: Attrs
) -> bytes:
    """An array's `zarr.json`. `shape` and `dims` are in storage order, time included."""
    dtype = np.dtype(layout.dtype)
    data_type: str | Attrs = dtype.name
    serializer: Attrs = {"name": "bytes"}
    fill = plain_attribute(coding.blank(layout.dtype))
    if layout.dtype == STRING:
        data_type, serializer = "string", {"name": "vlen-utf8", "configuration": {}}
    elif dtype.kind == "S":
        length = {"length_bytes": dtype.itemsize}
        data_type = {"name": "null_terminated_bytes", "configuration": length}
    else:
        serializer["configuration"] = {"endian": "big" if dtype.str[0] == ">" else "little"}
    coded = coding.packing_attributes(layout.dtype) | coding.time_attributes()
    if "_FillValue" in coded:
        coded["_FillValue"] = xarray_fill_attribute(coded["_FillValue"])
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": layout.chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        "codecs": [serializer, *(_zarr_codec(name, dtype.itemsize) for name in layout.codecs)],
        "attributes": attrs | plain_attribute(coded),
        "dimension_names": list(dims),
    }
    return json.dumps(document, allow_nan=False).encode()


def group_document(attrs: Attrs) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attrs}).encode()
