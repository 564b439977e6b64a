"""The view of one source that scanning, copying and comparing share."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Protocol

import numpy as np
import xxhash

from vstore.builder.sources.view import View
from vstore.schema.catalog import MISSING
from vstore.schema.layout import Codecs
from vstore.schema.records import GribRecord, UnfitFileError, unreadable
from vstore.schema.values import Array, Attrs, Fingerprint, boxes

SLAB_BYTES = 1 << 25
MAX_CHUNKS = 20_000_000

_NO_NODE_NAMES = frozenset({".", "..", "zarr.json"})
_HASHED_AT_ONCE = 1 << 17
_ENDING_IN_A_CHECKSUM = ("zlib", "gzip", "fletcher32")
_END_BYTES = 1 << 10


@dataclass
class FileVariable:
    """A variable as the file declares it. `dtype` is None for a type that Zarr cannot hold."""

    group: str
    name: str
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any] | None
    attrs: Attrs
    refusal: str = ""
    """Why its values cannot be read exactly. Only choosing it is an error."""
    aliases: tuple[str, ...] = ()
    """Other names by which it can be chosen."""
    has_default_fill: bool = True
    """Whether NetCDF's default fill value means missing. In other formats it is a number."""
    grib: GribRecord | None = None

    def __post_init__(self) -> None:
        if "/" in self.name or not _NO_NODE_NAMES.isdisjoint(self.path.split("/")):
            self.refusal = "Zarr allows no array of this name"

    @property
    def path(self) -> str:
        return f"{self.group}/{self.name}" if self.group else self.name

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize if self.dtype is not None else 1

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def is_number(self) -> bool:
        return self.dtype is not None and self.dtype.kind in "iuf"

    def text(self, attribute: str) -> str:
        value = self.attrs.get(attribute)
        return value.strip() if isinstance(value, str) else ""


@dataclass(frozen=True)
class Chunks:
    """Where a variable's bytes are: `table` is its chunk grid, with the lines of a `Page`."""

    stored_bytes: int
    shape: tuple[int, ...] = ()
    codecs: Codecs = ()
    table: Array | None = None
    obstacle: str = ""
    stored_digest: Callable[[], str | None] = lambda: None
    """Gives a hash of the chunks as they are stored, if that is cheaper than decoding them."""


class Source(Protocol):
    groups: dict[str, Attrs]
    variables: dict[str, FileVariable]
    record_dims: set[str]
    targets: tuple[Fingerprint, ...]

    def read(self, path: str, region: Sequence[slice]) -> Array:
        """Stored values, neither masked nor scaled."""

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        """The chunk references of numeric variables, by path."""


def empty_table(variable: FileVariable, chunks: Sequence[int]) -> Array:
    grid = [-(-size // chunk) for size, chunk in zip(variable.shape, chunks, strict=True)]
    if math.prod(grid) > MAX_CHUNKS:
        raise unreadable(f"its header claims {math.prod(grid):,} chunks", variable.path)
    table = np.zeros((*grid, 3), np.int64)
    table[..., 0] = MISSING
    return table


def require_readable(variables: Iterable[FileVariable]) -> None:
    """Refuse, by name, the chosen variables that their format cannot give exactly."""
    if refused := [variable for variable in variables if variable.refusal]:
        first, others = refused[0], ", ".join(variable.path for variable in refused[1:])
        raise UnfitFileError(
            "Variables cannot be read exactly",
            f"{first.refusal}; also refused: {others}" if others else first.refusal,
            "Choose other variables with --variables, or leave the files out with --exclude.",
            first.path,
        )


def within_view(view: View, variable: FileVariable, chunks: Chunks) -> Chunks:
    """The chunks of a file, refused if it ends before they do, and able to hash themselves."""
    if chunks.table is None:
        return chunks
    lines = chunks.table.reshape(-1, 3)
    end = int((lines[:, 1] + lines[:, 2]).max(initial=0))
    if end > view.size:
        found = f"truncated: its data ends at byte {end:,} of {view.size:,}"
        raise unreadable(found, variable.path)
    return replace(chunks, stored_digest=partial(_digest, view, lines.copy(), chunks.codecs))


def _digest(view: View, lines: Array, codecs: Codecs) -> str | None:
    """In a bucket, a chunk that ends in a checksum of its content is known by its size and end."""
    if (lines[:, 0] < 0).any():
        return None
    by_checksum = view.is_remote and bool(codecs) and codecs[-1] in _ENDING_IN_A_CHECKSUM
    at_once = SLAB_BYTES if view.is_remote else _HASHED_AT_ONCE
    spans = [
        (at, min(at_once, end - at))
        for start, end in zip(lines[:, 1].tolist(), lines[:, 1:].sum(axis=1).tolist(), strict=True)
        for at in range(max(start, end - _END_BYTES) if by_checksum else start, end, at_once)
    ]
    view.expect(spans)
    digest = xxhash.xxh3_128(lines[:, 2].tobytes())
    for span in spans:
        digest.update(view.buffer(*span))
    return digest.hexdigest()


def slabs(source: Source, variable: FileVariable) -> Iterator[Array]:
    """All stored values, in C order and bounded memory."""
    for box in boxes(variable.shape, SLAB_BYTES // variable.itemsize):
        yield source.read(variable.path, box)


def read_whole(source: Source, variable: FileVariable) -> Array:
    return source.read(variable.path, [slice(0, size) for size in variable.shape])
