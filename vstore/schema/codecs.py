"""The codecs of a layout, and the Zarr 3 metadata that describes an array."""

import json
from collections.abc import Buffer, Iterable, Sequence
from functools import cache
from typing import Any, Self

import numpy as np

from vstore.schema.layout import CODECS as CODECS
from vstore.schema.layout import (
    FIELD_CODECS,
    STRING,
    TRANSPOSE,
    Codecs,
    Coding,
    FieldCodec,
    Layout,
    xarray_fill_attribute,
)
from vstore.schema.values import Array, Attrs, plain_attribute


def field_codec_names(layouts: Iterable[Layout]) -> list[str]:
    """The codecs of these layouts that a reader gets only by installing vstore."""
    return sorted({layout.field_codec.name for layout in layouts if layout.field_codec})


def from_zarr(documents: Iterable[Attrs]) -> Codecs:
    """A layout's codecs from those in a `zarr.json`. Byte order is the dtype's matter."""
    found: list[str | FieldCodec] = []
    for document in documents:
        name = document["name"].removeprefix("numcodecs.")
        if name in FIELD_CODECS:
            found.append(FieldCodec.of(name, **document.get("configuration", {})))
        elif name in CODECS and document.get("configuration", {}).get("location") != "start":
            found.append(name)
        elif name != "bytes":
            raise ValueError(f"the codec {name!r} is none of vstore's")
    return tuple(found)


def numcodecs_config(name: str, itemsize: int) -> Attrs:
    """Levels matter only for the chunks that vstore writes: any level decodes alike."""
    settings: dict[str, Attrs] = {
        "shuffle": {"elementsize": itemsize},
        "blosc": {"cname": "zstd", "clevel": 3, "shuffle": 1, "blocksize": 0},
        "lz4": {"acceleration": 1},
        "fletcher32": {},
        "crc32c": {},
    }
    return {"id": name, **settings.get(name, {"level": 4})}


class _Crc32c:
    """numcodecs has this checksum only beside a package that depends on its version.

    The methods are those of its codecs, which Zarr 2's metadata is made from.
    """

    codec_id = "crc32c"

    @classmethod
    def from_config(cls, config: Attrs) -> Self:
        return cls()

    def get_config(self) -> Attrs:
        return {"id": self.codec_id}

    def _checksum(self, data: bytes) -> bytes:
        import google_crc32c

        return int(google_crc32c.value(data)).to_bytes(4, "little")

    def encode(self, data: Buffer) -> bytes:
        return bytes(data) + self._checksum(bytes(data))

    def decode(self, data: Buffer) -> bytes:
        view = memoryview(data).cast("B")
        if self._checksum(content := bytes(view[:-4])) != view[-4:]:
            raise RuntimeError("its CRC32C does not match")
        return content


@cache
def codec(name: str, itemsize: int) -> Any:
    import numcodecs

    if name == "crc32c":
        return _Crc32c()
    return numcodecs.get_codec(numcodecs_config(name, itemsize))


def _text_codec() -> Any:
    import numcodecs

    return numcodecs.VLenUTF8()


def encode_chunk(layout: Layout, chunk: Array) -> bytes:
    """The bytes of one whole chunk, given in storage order."""
    if layout.field_codec:
        raise ValueError(f"{layout.field_codec.name} cannot encode")
    flat = np.array(chunk.T if layout.is_transposed else chunk, layout.dtype, order="C").reshape(-1)
    # Blosc shuffles by the item size of the array that it is given.
    data = _text_codec().encode(flat) if layout.dtype == STRING else flat
    for name in layout.byte_codecs:
        data = codec(name, flat.itemsize).encode(data)
    return bytes(data)


def decode_bytes(codecs: Sequence[str], itemsize: int, data: Buffer) -> Buffer:
    for name in reversed(codecs):
        data = codec(name, itemsize).decode(data)
    return data


def decode_chunk(layout: Layout, data: Buffer) -> Array:
    """One whole chunk in storage order, for a layout without a field codec."""
    data = decode_bytes(layout.byte_codecs, np.dtype(layout.dtype).itemsize, data)
    flat = (
        _text_codec().decode(data) if layout.dtype == STRING else np.frombuffer(data, layout.dtype)
    )
    return np.reshape(flat, layout.chunk_shape, order="F" if layout.is_transposed else "C")


def _zarr_codec(name: str, itemsize: int) -> Attrs:
    config = numcodecs_config(name, itemsize)
    del config["id"]
    if name == "blosc":
        config |= {"shuffle": "shuffle", "typesize": itemsize}
    elif name == "zstd":
        config["checksum"] = False
    elif name == "crc32c":
        return {"name": name}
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
    elif field := layout.field_codec:
        serializer = {"name": field.name, "configuration": dict(field.settings)}
    elif dtype.kind == "S":
        length = {"length_bytes": dtype.itemsize}
        data_type = {"name": "null_terminated_bytes", "configuration": length}
    else:
        serializer["configuration"] = {"endian": "big" if dtype.str[0] == ">" else "little"}
    coded = coding.packing_attributes(layout.dtype) | coding.time_attributes()
    if "_FillValue" in coded:
        coded["_FillValue"] = xarray_fill_attribute(coded["_FillValue"])
    byte_codecs = [_zarr_codec(name, dtype.itemsize) for name in layout.byte_codecs]
    transpose = {"name": TRANSPOSE, "configuration": {"order": [*reversed(range(len(shape)))]}}
    document = {
        "zarr_format": 3,
        "node_type": "array",
        "shape": list(shape),
        "data_type": data_type,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": layout.chunk_shape}},
        "chunk_key_encoding": {"name": "default", "configuration": {"separator": "/"}},
        "fill_value": fill,
        "codecs": [*[transpose] * layout.is_transposed, serializer, *byte_codecs],
        "attributes": attrs | plain_attribute(coded),
        "dimension_names": list(dims),
    }
    return json.dumps(document, allow_nan=False).encode()


def group_document(attrs: Attrs) -> bytes:
    return json.dumps({"zarr_format": 3, "node_type": "group", "attributes": attrs}).encode()
