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


def decode_into(layout: Layout, blank: object, chunks: Sequence[Buffer | None], out: Array) -> None:
    """Decode chunks into the C-contiguous `out`, of shape (chunks, *chunk shape)."""
    itemsize, names = out.itemsize, layout.byte_codecs
    lines = out.reshape(len(chunks), -1)
    expand = _expand
    is_text = layout.dtype == STRING
    target = lines if is_text else lines.view("u1")
    planes = None
    if names[:1] == ("shuffle",) and not layout.field_codec:
        names = names[1:]
        if itemsize > 1 and _SMALLEST_FRAME <= target.shape[1] <= _LARGEST_FRAME:
            expand = _expand_shuffled
        elif itemsize > 1:
            target = planes = scratch("planes", out.nbytes).reshape(target.shape)
    for index, data in enumerate(chunks):
        try:
            if data is None:
                continue
            if is_text:
                out[index, ...] = codecs.decode_chunk(layout, data)
            elif layout.field_codec:
                decode_field(layout.codecs, data, out[index, ...])
            else:
                expand(names, itemsize, data, target[index])
        except (RuntimeError, ValueError, OSError, EOFError, SystemError) as error:
            raise CorruptChunkError(index, error) from None
    if planes is not None:
        interleaved = lines.view("u1").reshape(len(chunks), -1, itemsize)
        for byte, plane in enumerate(planes.reshape(len(chunks), itemsize, -1).swapaxes(0, 1)):
            interleaved[..., byte] = plane
    for index, data in enumerate(chunks):
        if data is None:
            lines[index] = blank
