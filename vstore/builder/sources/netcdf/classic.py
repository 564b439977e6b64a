"""A NetCDF3 file: VirtualiZarr finds its variables and their bytes.

That parser loses the types of attributes, by which packed values are unpacked, and Latin-1 text. So
names and attributes are taken out of the header first. What is left is the same in files of one
layout, and a process has it parsed once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import batched
from typing import Any

import numpy as np

from vstore.builder.sources.source import Chunks, FileVariable, within_view
from vstore.builder.sources.view import View
from vstore.schema.records import UnfitFileError, unreadable
from vstore.schema.values import Array, Attrs, Fingerprint, decode_text

_TYPES = dict(enumerate(["i1", "S1", "i2", "i4", "f4", "f8", "u1", "u2", "u4", "i8", "u8"], 1))
_READ_AHEAD = 1 << 13
_PARSED_TOGETHER = 32
"""The parser hands out its arrays in a time that grows with the square of their number."""
_SKIPPED_GAP = 1 << 12
_JOINED_BYTES = 1 << 22


def _damaged(found: str = "its header cannot be parsed") -> UnfitFileError:
    return unreadable(f"truncated or damaged: {found}")


class _Header:
    """`bare` is the header without attributes, and with numbers for the variables' names."""

    def __init__(self, view: View) -> None:
        self._view, self._data, self._at = view, bytearray(), 0
        self.bare = bytearray()
        version = self._copy(4)[3]
        self._count_bytes = 8 if version == 5 else 4
        if (records := self._copy_count()) > view.size:
            raise _damaged(f"its header claims {records:,} records in {view.size:,} bytes")
        self.dims = [(self._rename(f"d{n}"), self._copy_count()) for n in self._copy_list()]
        self.attrs = self._attributes()
        self.variables: list[tuple[str, Attrs]] = []
        for number in self._copy_list():
            name = self._rename(f"v{number}")
            self._copy(self._copy_count() * self._count_bytes)
            self.variables.append((name, self._attributes()))
            self._copy(4 + self._count_bytes + (4 if version == 1 else 8))  # Type, size and offset.

    def _take(self, count: int) -> bytes:
        end = self._at + count + -count % 4
        if count < 0 or end > self._view.size:
            raise _damaged()
        if end > len(self._data):
            self._data += self._view.read(len(self._data), end - len(self._data) + _READ_AHEAD)
        start, self._at = self._at, end
        return bytes(self._data[start : start + count])

    def _count(self) -> int:
        return int.from_bytes(self._take(self._count_bytes), signed=True)

    def _copy(self, count: int) -> bytes:
        self.bare += (data := self._take(count))
        return data

    def _copy_count(self) -> int:
        return int.from_bytes(self._copy(self._count_bytes), signed=True)

    def _copy_list(self) -> range:
        self._copy(4)
        return range(self._copy_count())

    def _name(self) -> str:
        if not (name := self._take(self._count())):
            raise _damaged()
        return decode_text(name)

    def _rename(self, name: str) -> str:
        self.bare += len(name).to_bytes(self._count_bytes) + name.encode() + bytes(-len(name) % 4)
        return self._name()

    def _attributes(self) -> Attrs:
        self.bare += bytes(4 + self._count_bytes)
        self._take(4)
        attrs: Attrs = {}
        for _ in range(self._count()):
            name, code = self._name(), int.from_bytes(self._take(4))
            if code not in _TYPES:
                raise _damaged()
            dtype = np.dtype(_TYPES[code])
            data = self._take(self._count() * dtype.itemsize)
            if dtype.kind == "S":
                attrs[name] = decode_text(data.replace(b"\0", b""))
            else:
                numbers = np.frombuffer(data, dtype.newbyteorder(">")).astype(dtype)
                attrs[name] = numbers[0] if len(numbers) == 1 else numbers
        return attrs


@lru_cache(maxsize=16)
def _parse(bare: bytes, count: int, size: int) -> list[tuple[FileVariable, Chunks]]:
    from virtualizarr.parsers import NetCDF3Parser

    from vstore.builder.sources import manifests

    # A header may leave the number of records to the file's size.
    view = View(size, lambda offset, length: bare[offset : offset + length].ljust(length, b"\0"))
    names, found = [f"v{number}" for number in range(count)], []
    for batch in batched(names, _PARSED_TOGETHER):
        try:
            arrays = manifests.arrays_of(NetCDF3Parser(None, set(names) - set(batch)), view)
        except (ValueError, IndexError, OverflowError) as error:
            raise _damaged(str(error)) from None
        for name in batch:
            variable = manifests.variable_of("", name, arrays[name])
            found.append((variable, manifests.chunks_of(variable, arrays[name])))
    return found


class ClassicSource:
    def __init__(self, view: View) -> None:
        self._view, header = view, _Header(view)
        self.groups = {"": header.attrs}
        self.variables: dict[str, FileVariable] = {}
        self.record_dims = {name for name, size in header.dims if not size}
        self.targets: tuple[Fingerprint, ...] = ()
        self._chunks: dict[str, Chunks] = {}
        dim_names = {f"d{number}": name for number, (name, _) in enumerate(header.dims)}
        parsed = _parse(bytes(header.bare), len(header.variables), view.size)
        for (name, attrs), (bare, chunks) in zip(header.variables, parsed, strict=True):
            dims = tuple(dim_names[dim] for dim in bare.dims)
            self.variables[name] = variable = replace(bare, name=name, dims=dims, attrs=attrs)
            # Every variable is checked, because a file that ends early is still being written.
            self._chunks[name] = within_view(view, variable, chunks)

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        shared = {variable.path: self._chunks[variable.path] for variable in variables}
        return {path: replace(one, table=np.array(one.table)) for path, one in shared.items()}

    def read(self, path: str, region: Sequence[slice]) -> Array:
        variable, chunks = self.variables[path], self._chunks[path]
        assert chunks.table is not None
        shape = [part.stop - part.start for part in region]
        if 0 in shape:
            return np.zeros(shape, variable.dtype)
        # A chunk is one record or the whole variable. Of each, the covering span is read.
        starts, inner = chunks.table[..., 1].ravel(), list(region)
        if len(starts) > 1:
            starts, inner[0] = starts[region[0]], slice(0, 1)
        strides = [math.prod(chunks.shape[axis + 1 :]) for axis in range(len(shape))]
        first = sum(part.start * stride for part, stride in zip(inner, strides, strict=True))
        last = sum((part.stop - 1) * stride for part, stride in zip(inner, strides, strict=True))
        length = (last - first + 1) * variable.itemsize
        data = b"".join(self._spans((starts + first * variable.itemsize).tolist(), length))
        if len(starts) > 1:
            strides[0] = last - first + 1
        byte_strides = [stride * variable.itemsize for stride in strides]
        return np.ndarray(shape, variable.dtype, data, strides=byte_strides).copy()

    def _spans(self, starts: Sequence[int], length: int) -> Iterator[Any]:
        """Equally spaced ranges; those that lie close together share a read."""
        distance = starts[1] - starts[0] if len(starts) > 1 else length
        together = max(1, _JOINED_BYTES // distance) if distance - length <= _SKIPPED_GAP else 1
        batches = list(batched(starts, together))
        spans = [(batch[0], batch[-1] - batch[0] + length) for batch in batches]
        self._view.expect(spans)
        for batch, span in zip(batches, spans, strict=True):
            data = memoryview(self._view.read(*span))
            yield from (data[start - batch[0] :][:length] for start in batch)
