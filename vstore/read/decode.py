"""From a chunk's compressed bytes to its stored values, with as few passes as the codecs allow."""

import struct
import threading
from collections.abc import Buffer, Sequence

import numpy as np
from imagecodecs import deflate_decode
from numcodecs import blosc

from vstore.codecs.fields import decode_field
from vstore.schema import codecs
from vstore.schema.layout import STRING, Layout
from vstore.schema.values import Array

_FRAME_HEADER = struct.Struct("<BBBBiiiii")
_FRAME_FLAGS = 0x01 | 0x10 | 0x20  # Byte shuffle, one unsplit stream, LZ4.
_PAYLOAD_AT = 64
_SMALLEST_FRAME, _LARGEST_FRAME = 1 << 14, 1 << 29

_DECODING_ERRORS = (RuntimeError, ValueError, OSError, EOFError, SystemError)

_scratch = threading.local()


class CorruptChunkError(Exception):
    """The chunk at `index` of a batch cannot be decoded."""

    def __init__(self, index: int, cause: Exception) -> None:
        super().__init__(str(cause))
        self.index = index


def scratch(name: str, size: int) -> Array:
    """Bytes that are this thread's own until it asks under the same name again."""
    buffer: Array | None = getattr(_scratch, name, None)
    if buffer is None or len(buffer) < size:
        buffer = np.empty(size, "u1")
        setattr(_scratch, name, buffer)
    return buffer[:size]


def _expand(names: Sequence[str], itemsize: int, data: Buffer, out: Array) -> None:
    """Undo the codecs into `out`, which the result must fill exactly."""
    if names == ("zlib",):
        size = len(deflate_decode(data, out=out))
    else:
        decoded = np.frombuffer(codecs.decode_bytes(names, itemsize, data), "u1")
        if (size := len(decoded)) == len(out):
            out[:] = decoded
    if size != len(out):
        raise ValueError(f"it holds {size} bytes, not {len(out)}")


def _expand_shuffled(names: Sequence[str], itemsize: int, data: Buffer, out: Array) -> None:
    """Blosc's SIMD un-shuffle is four times as fast as NumPy's, but has no entry of its own.

    So the bytes are expanded into a Blosc frame of one block that is stored uncompressed.
    """
    size, header = len(out), _FRAME_HEADER.size
    frame = scratch("frame", _PAYLOAD_AT + size)[_PAYLOAD_AT - header :]
    _expand(names, itemsize, data, frame[header:])
    fields = (2, 1, _FRAME_FLAGS, itemsize, size, size, size + header, header - 4, size)
    _FRAME_HEADER.pack_into(frame.data, 0, *fields)
    blosc.decompress(frame, out)


def _inflate_tiny(chunks: Sequence[Buffer | None], out: Array) -> None:
    """Fill the rows of `out`. For a tiny chunk, new bytes cost less than handing over a buffer."""
    size, parts = out.shape[1], list[Buffer]()
    try:
        for data in chunks:
            part = bytes(size) if data is None else deflate_decode(data, out=size)
            if len(part) != size:
                raise ValueError(f"it holds {len(part)} bytes, not {size}")
            parts.append(part)
    except _DECODING_ERRORS as error:
        raise CorruptChunkError(len(parts), error) from None
    out.reshape(-1).data[:] = b"".join(parts)


def _decode_each(
    layout: Layout,
    names: Sequence[str],
    is_shuffled: bool,
    chunks: Sequence[Buffer | None],
    out: Array | list[Array],
) -> None:
    itemsize, shape = np.dtype(layout.dtype).itemsize, layout.chunk_shape
    is_field, is_text = layout.field_codec is not None, layout.dtype == STRING
    expand = _expand_shuffled if is_shuffled else _expand
    for index, (data, target) in enumerate(zip(chunks, out, strict=True)):
        try:
            if data is None:
                continue
            if is_text:
                target[...] = codecs.decode_chunk(layout, data).reshape(target.shape)
            elif is_field:
                decode_field(layout.codecs, data, target.reshape(shape))
            else:
                expand(names, itemsize, data, target.reshape(-1).view("u1"))
        except _DECODING_ERRORS as error:
            raise CorruptChunkError(index, error) from None


def decode_into(
    layout: Layout, blank: object, chunks: Sequence[Buffer | None], out: Array | list[Array]
) -> None:
    """Decode chunks into C-contiguous arrays of their size, which may be the rows of one array."""
    itemsize, names = np.dtype(layout.dtype).itemsize, layout.byte_codecs
    is_plain = not layout.field_codec and layout.dtype != STRING
    is_shuffled = is_plain and names[:1] == ("shuffle",)
    names = names[1:] if is_shuffled else names
    is_shuffled &= itemsize > 1
    if decodes_singly(layout) or not is_plain:
        _decode_each(layout, names, is_shuffled, chunks, out)
    else:
        assert isinstance(out, np.ndarray)
        lines = out.reshape(len(out), -1).view("u1")
        planes = scratch("planes", out.nbytes).reshape(lines.shape) if is_shuffled else lines
        if names == ("zlib",) and layout.chunk_bytes < _SMALLEST_FRAME:
            _inflate_tiny(chunks, planes)
        else:
            _decode_each(layout, names, False, chunks, planes)
        for byte in range(itemsize if is_shuffled else 0):
            lines[:, byte::itemsize] = planes.reshape(len(out), itemsize, -1)[:, byte]
    shape, is_transposed = layout.chunk_shape, layout.is_transposed
    for index, data in enumerate(chunks):
        if data is None:
            out[index][...] = blank
        elif is_transposed:
            out[index].reshape(shape)[...] = out[index].reshape(shape[::-1]).T


def decodes_singly(layout: Layout) -> bool:
    """Whether `decode_into` takes a list. Small chunks are un-shuffled together, in one array."""
    return layout.dtype != STRING and _SMALLEST_FRAME <= layout.chunk_bytes <= _LARGEST_FRAME
