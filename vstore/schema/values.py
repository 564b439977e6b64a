"""Small values that every part of the format uses."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, Self

import msgspec
import numpy as np
import xxhash
from imagecodecs import zstd_decode, zstd_encode
from msgspec import Struct
from numpy.typing import NDArray

type Array = NDArray[Any]
type Attrs = dict[str, Any]


class Ints(Struct, frozen=True, array_like=True):
    """An int64 array, held as compressed differences along its first axis.

    Time stamps and chunk offsets grow steadily, so millions of them take little memory.
    """

    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def pack(cls, values: Array) -> Self:
        deltas = np.array(values, "<i8")
        deltas[1:] -= values[:-1]
        return cls(deltas.shape, bytes(zstd_encode(deltas.T.tobytes(), level=1)))

    def unpack(self) -> Array:
        if 0 in self.shape:
            return np.zeros(self.shape, np.int64)
        deltas = np.frombuffer(zstd_decode(self.data), "<i8").reshape(self.shape[::-1]).T
        return np.cumsum(deltas, axis=0)


class Floats(Struct, frozen=True, array_like=True):
    """A compressed array of floats."""

    dtype: str
    shape: tuple[int, ...]
    data: bytes

    @classmethod
    def pack(cls, values: Array) -> Self:
        return cls(values.dtype.str, values.shape, bytes(zstd_encode(values.tobytes(), level=3)))

    def unpack(self) -> Array:
        return np.frombuffer(zstd_decode(self.data), self.dtype).reshape(self.shape)


class Fingerprint(Struct, frozen=True, array_like=True):
    """What identifies one source file. `path` is relative to the source root."""

    path: str
    size: int
    mtime_ns: int = 0
    ctime_ns: int = 0
    etag: str = ""
    digest: str = ""

    def looks_like(self, other: "Fingerprint") -> bool:
        """Whether the storage reports no change. If it does, only the digest can tell."""
        # Azure's listings leave out the quotes that its other answers have.
        mine = (self.size, self.mtime_ns, self.ctime_ns, self.etag.strip('"'))
        return mine == (other.size, other.mtime_ns, other.ctime_ns, other.etag.strip('"'))


class Member(Struct, frozen=True, array_like=True):
    """A file inside a plain tar: a byte range of it. `digest` is '' where the tar has none."""

    name: str
    offset: int
    size: int
    digest: str = ""


def signature(*parts: object) -> int:
    """A 63-bit hash of plain values and structs that is the same in every process."""
    return xxhash.xxh3_64_intdigest(msgspec.msgpack.encode(parts)) >> 1


def plain_attribute(value: Any) -> Any:
    """An attribute as strict JSON can hold it. Icechunk rejects NaN and infinity."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple):
        return [plain_attribute(item) for item in value]
    if isinstance(value, dict):
        return {key: plain_attribute(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return decode_text(value)
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def decode_text(raw: bytes) -> str:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw.decode("latin-1")


def boxes(shape: Sequence[int], limit: int) -> Iterator[tuple[slice, ...]]:
    """Cover a grid, in C order, with boxes of at most `limit` cells."""
    sides: list[int] = []
    for size in reversed(shape):
        sides.insert(0, max(1, min(size, limit)))
        limit //= sides[0]
    yield from itertools.product(
        *(
            [slice(start, min(start + side, size)) for start in range(0, size, side)]
            for size, side in zip(shape, sides, strict=True)
        )
    )


def join_path(*parts: str) -> str:
    return "/".join(part for part in parts if part)


def lineage(group: str) -> list[str]:
    """The group and its ancestors, nearest first; the root is ''."""
    parts = group.split("/") if group else []
    return ["/".join(parts[:depth]) for depth in range(len(parts), -1, -1)]
