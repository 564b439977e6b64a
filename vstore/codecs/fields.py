"""Decoding by a field codec's name.

The codec `vstore.NAME` is the module `vstore.codecs.NAME`, with one function
`decode_into(data, out, **settings)`. That fills all of the C-contiguous `out`, which has the
chunk's shape and dtype, or raises ValueError.
"""

import zlib
from collections.abc import Buffer

from imagecodecs import deflate_decode, gzip_decode

from vstore.codecs import grib, odim, radolan, tiff
from vstore.schema.codecs import decode_bytes
from vstore.schema.layout import Codecs, FieldCodec
from vstore.schema.values import Array

_WIDEST_CELL = 8
# Imported now: a child that is forked while another thread imports a module would wait for ever.
_MODULES = {
    "vstore.grib": grib,
    "vstore.odim": odim,
    "vstore.radolan": radolan,
    "vstore.tiff": tiff,
}


def _expanded(names: list[str], data: Buffer, out: Array) -> Buffer:
    """libdeflate is twice as fast as zlib, but must be told how much room may be needed."""
    if names == ["gzip"]:
        return gzip_decode(data)
    if names == ["zlib"]:
        return deflate_decode(data, out=out.size * _WIDEST_CELL)
    return decode_bytes(names, out.itemsize, data)


def decode_field(codecs: Codecs, data: Buffer, out: Array) -> None:
    """Decode one chunk whose first codec is a `FieldCodec`. Damaged bytes raise ValueError."""
    field, *others = codecs
    assert isinstance(field, FieldCodec)
    try:
        data = _expanded([str(name) for name in others], data, out)
    except (OSError, EOFError, RuntimeError, zlib.error) as error:
        raise ValueError(str(error)) from None
    _MODULES[field.name].decode_into(data, out, **dict(field.settings))
