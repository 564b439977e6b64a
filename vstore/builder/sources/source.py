"""The view of one source that scanning, copying and comparing share."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import xxhash

from vstore.builder.sources.view import View
from vstore.schema.catalog import MISSING
from vstore.schema.records import UnfitFileError, unreadable
from vstore.schema.values import Array, Attrs, Fingerprint, boxes, join_path

MAGIC = (b"CDF\x01", b"CDF\x02", b"CDF\x05", b"\x89HDF\r\n\x1a\n")
SLAB_BYTES = 1 << 25
MAX_CHUNKS = 20_000_000

_HASHED_AT_ONCE = 1 << 18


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

    @property
    def path(self) -> str:
        return join_path(self.group, self.name)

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
    codecs: tuple[str, ...] = ()
    table: Array | None = None
    obstacle: str = ""


class Source(Protocol):
    groups: dict[str, Attrs]
    variables: dict[str, FileVariable]
    record_dims: set[str]
    targets: tuple[Fingerprint, ...]

    def read(self, path: str, region: Sequence[slice]) -> Array:
        """Stored values, neither masked nor scaled."""

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        """The chunk references of numeric variables, by path."""

    def stored_digest(self, table: Array) -> str | None:
        """A hash of the chunks' bytes as they are stored, if that is cheap to have."""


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


def require_within(view: View, variable: FileVariable, table: Array) -> None:
    end = int((table[..., 1] + table[..., 2]).max(initial=0))
    if end > view.size:
        found = f"truncated: its data ends at byte {end:,} of {view.size:,}"
        raise unreadable(found, variable.path)


def digest_of_chunks(view: View, table: Array) -> str | None:
    if (table[..., 0] < 0).any():
        return None
    digest = xxhash.xxh3_128()
    for _, offset, length in table.reshape(-1, 3).tolist():
        for at in range(offset, offset + length, _HASHED_AT_ONCE):
            digest.update(view.read(at, min(_HASHED_AT_ONCE, offset + length - at)))
    return digest.hexdigest()


def slabs(source: Source, variable: FileVariable) -> Iterator[Array]:
    """All stored values, in C order and bounded memory."""
    for box in boxes(variable.shape, SLAB_BYTES // variable.itemsize):
        yield source.read(variable.path, box)


def read_whole(source: Source, variable: FileVariable) -> Array:
    return source.read(variable.path, [slice(0, size) for size in variable.shape])
