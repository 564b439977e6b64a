"""How one array is laid out in chunks, and what its stored numbers mean."""

import base64
import math
import struct
from collections.abc import Sequence
from typing import Any, Self, cast

import numpy as np
from msgspec import Struct

from vstore.schema.values import Array, Attrs, boxes

STRING = "O"
"""The dtype of variable-length text."""

CODECS = ("shuffle", "zlib", "gzip", "zstd", "blosc", "bz2", "lz4", "fletcher32", "crc32c")
"""From bytes to bytes. Any reader of Zarr knows these."""
TRANSPOSE = "transpose"
"""A chunk's values are in Fortran order."""
FIELD_CODECS = ("vstore.grib", "vstore.odim", "vstore.radolan", "vstore.tiff")
"""From one field in a format of its own to numbers. These need vstore, and store format 2."""

_NATIVE_CHUNK_BYTES = (1 << 18, 1 << 24)
_NATIVE_STEPS = 1 << 13
_CELLS_AT_ONCE = 1 << 17
"""So many stay in the processor's cache from one pass to the next."""


class FieldCodec(Struct, frozen=True):
    """One of `FIELD_CODECS` with its settings, which are pairs so that a layout can be hashed."""

    name: str
    settings: tuple[tuple[str, bool | int | float | str], ...] = ()

    @classmethod
    def of(cls, name: str, /, **settings: bool | int | float | str) -> Self:
        return cls(name, tuple(sorted(settings.items())))


type Codecs = tuple[str | FieldCodec, ...]
"""In the order of encoding. Only the first may be a `FieldCodec` or `TRANSPOSE`."""


class Layout(Struct, frozen=True):
    """The part of an array's metadata that a chunk must match to be referenced in place.

    `dims` and `chunks` leave time out; `time_axis` says where it goes, and is None for a static
    array, which counts as one step. A *row* is all chunks that cover the same steps.
    """

    dtype: str
    dims: tuple[str, ...]
    chunks: tuple[int, ...]
    time_axis: int | None
    time_chunk: int
    codecs: Codecs

    def __post_init__(self) -> None:
        # A store is data: it must not be able to name a codec such as pickle, which runs code.
        unknown = [name for name in self.byte_codecs if name not in CODECS]
        if self.field_codec and self.field_codec.name not in FIELD_CODECS:
            unknown.append(self.field_codec.name)
        if unknown:
            raise ValueError(f"the codec {unknown[0]!r} is none of vstore's")

    @property
    def field_codec(self) -> FieldCodec | None:
        """With one, chunks can be read but not written, and cannot be cut."""
        first = self.codecs[0] if self.codecs else None
        return first if isinstance(first, FieldCodec) else None

    @property
    def is_transposed(self) -> bool:
        return self.codecs[:1] == (TRANSPOSE,)

    @property
    def byte_codecs(self) -> tuple[str, ...]:
        first = 1 if self.field_codec or self.is_transposed else 0
        return cast("tuple[str, ...]", self.codecs[first:])

    def with_time[T](self, time: T, others: Sequence[T]) -> tuple[T, ...]:
        """Per-dimension values in storage order."""
        return insert_at(self.time_axis, time, others)

    def time_first(self, stored: Array, lead: int = 0) -> Array:
        """A view with time moved ahead of the other dimensions, after `lead` leading axes."""
        if self.time_axis is None:
            return np.expand_dims(stored, lead)
        return np.moveaxis(stored, lead + self.time_axis, lead) if self.time_axis else stored

    def storage_order(self, time_first: Array) -> Array:
        """The inverse of `time_first`."""
        if self.time_axis is None:
            return time_first[0, ...]
        return np.moveaxis(time_first, 0, self.time_axis)

    def grid(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The number of chunks along each dimension but time."""
        return tuple(-(-size // chunk) for size, chunk in zip(shape, self.chunks, strict=True))

    def rows(self, steps: int) -> int:
        return -(-steps // self.time_chunk)

    @property
    def chunk_shape(self) -> tuple[int, ...]:
        return self.with_time(self.time_chunk, self.chunks)

    @property
    def chunk_bytes(self) -> int:
        return self.time_chunk * math.prod(self.chunks) * np.dtype(self.dtype).itemsize


class Coding(Struct, frozen=True, omit_defaults=True):
    """How stored numbers become physical values, as CF defines it and xarray computes it."""

    fills: tuple[int | float | str, ...] = ()
    """Stored values that mean missing. Infinities are spelled out, because JSON has none."""
    scale: float | None = None
    offset: float | None = None
    unpacked: str | None = None
    """The float dtype that a packed variable is computed in."""
    time_units: str | None = None
    calendar: str | None = None

    def decoded_dtype(self, stored: str) -> np.dtype[Any]:
        dtype = np.dtype(stored).newbyteorder("=")
        if self.unpacked:
            return np.dtype(self.unpacked)
        return nullable(dtype) if self.fills else dtype

    def fill_values(self, stored: str) -> list[Any]:
        return [np.dtype(stored).type(fill) for fill in self.fills]

    def missing(self, stored: Array) -> Array:
        """Where `stored` holds a fill value."""
        mask = np.zeros(stored.shape, bool)
        for fill in self.fill_values(stored.dtype.str):
            mask |= stored == fill
        return mask

    def decode_into(self, stored: Array, out: Array) -> None:
        """Write the physical values of `stored` to `out`, which may be `stored` itself."""
        fills = list(map(stored.dtype.type, self.fills))
        if stored.dtype == out.dtype and not self.unpacked:
            self._decode_block(stored, out, fills)
            return
        # A fill value may overflow a narrower output before it is masked.
        with np.errstate(over="ignore", invalid="ignore"):
            if out.size <= _CELLS_AT_ONCE:
                self._decode_block(stored, out, fills)
                return
            for box in boxes(out.shape, _CELLS_AT_ONCE):
                part = out[box]
                self._decode_block(part if stored is out else stored[box], part, fills)

    def _decode_block(self, stored: Array, out: Array, fills: list[Any]) -> None:
        if not stored.dtype.isnative:
            # Each pass over the values would otherwise swap their bytes again.
            stored = stored.astype(stored.dtype.newbyteorder("="))
        masks = [stored == fill for fill in fills]
        if self.unpacked:
            # A wider output must still get the rounding of the file's own arithmetic.
            work = out if out.dtype == self.unpacked else np.empty(out.shape, self.unpacked)
            work[...] = stored
            if self.scale is not None:
                work *= self.scale
            if self.offset is not None:
                work += self.offset
            stored = work
        if stored is not out:
            out[...] = stored
        for mask in masks:
            if np.count_nonzero(mask):
                np.copyto(out, out.dtype.type("nan"), where=mask)

    def decode(self, stored: Array) -> Array:
        out = np.empty(stored.shape, self.decoded_dtype(stored.dtype.str))
        self.decode_into(stored, out)
        return out

    def blank(self, stored: str) -> Any:
        """The stored value of a chunk that does not exist."""
        dtype = np.dtype(stored)
        if self.fills:
            return self.fill_values(stored)[0]
        return {"f": np.nan, "S": b"", "O": ""}.get(dtype.kind, 0)

    def packing_attributes(self, stored: str) -> Attrs:
        """The CF attributes for masking and scaling, with the types that they have in a file."""
        attrs: Attrs = {}
        fills = self.fill_values(stored)
        if fills:
            attrs["_FillValue"] = fills[0]
        if fills[1:]:
            attrs["missing_value"] = fills[1] if len(fills) == 2 else np.array(fills[1:])
        for name, value in (("scale_factor", self.scale), ("add_offset", self.offset)):
            if value is not None:
                attrs[name] = np.dtype(self.unpacked).type(value)
        return attrs

    def time_attributes(self) -> Attrs:
        return {"units": self.time_units, "calendar": self.calendar} if self.time_units else {}


def native_layout(
    dtype: np.dtype[np.generic], dims: tuple[str, ...], shape: Sequence[int], time_axis: int | None
) -> Layout:
    """For arrays that hold copies only. It ignores their length, so that they can grow."""
    smallest, largest = _NATIVE_CHUNK_BYTES
    chunks = [max(size, 1) for size in shape]
    while math.prod(chunks) * dtype.itemsize > largest:
        axis = next(i for i, size in enumerate(chunks) if size > 1)
        chunks[axis] = -(-chunks[axis] // 2)
    steps = min(_NATIVE_STEPS, max(1, smallest // (math.prod(chunks) * dtype.itemsize)))
    if dtype.kind == "O":
        name, codec = STRING, "zstd"
    else:
        name, codec = dtype.newbyteorder("<").str, "blosc"
    return Layout(name, dims, tuple(chunks), time_axis, 1 if time_axis is None else steps, (codec,))


def insert_at[T](axis: int | None, value: T, others: Sequence[T]) -> tuple[T, ...]:
    return tuple(others) if axis is None else (*others[:axis], value, *others[axis:])


def axis_order(dims: Sequence[str], wanted: Sequence[str]) -> list[int]:
    """The transposition from `dims` to `wanted`; a name may occur twice."""
    unused: list[str | None] = list(dims)
    order = []
    for dim in wanted:
        order.append(unused.index(dim))
        unused[order[-1]] = None
    return order


def nullable(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that also holds NaN, as xarray promotes it."""
    if dtype.kind in "iub":
        return np.dtype("f4" if dtype.itemsize <= 2 else "f8")
    return dtype


def xarray_fill_attribute(fill: Any) -> int | str:
    """`_FillValue` in the form that xarray expects among Zarr 3 attributes."""
    if isinstance(fill, np.floating):
        return base64.standard_b64encode(struct.pack("<d", fill)).decode()
    return int(fill)
