"""A source whose chunks are addressed as the container that holds it has them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from vstore.builder.sources.source import Chunks, FileVariable, Source
from vstore.builder.sources.view import Span
from vstore.schema.layout import FieldCodec
from vstore.schema.values import Array


class PlacedSource:
    """Its bytes are `size` at `offset` of a file; with a `codec`, they are packed.

    All of them are then its one chunk, unless `fields` gives a part by the end of each GRIB field.
    """

    def __init__(
        self,
        inner: Source,
        offset: int,
        size: int,
        codec: str | None,
        fields: Mapping[int, Span] | None = None,
    ) -> None:
        self._fields = fields
        self._inner, self._offset, self._size, self._codec = inner, offset, size, codec
        self.groups, self.variables = inner.groups, inner.variables
        self.record_dims, self.targets = inner.record_dims, inner.targets

    def read(self, path: str, region: Sequence[slice]) -> Array:
        return self._inner.read(path, region)

    def chunks(self, variables: Sequence[FileVariable]) -> dict[str, Chunks]:
        return {path: self._placed(found) for path, found in self._inner.chunks(variables).items()}

    def _placed(self, found: Chunks) -> Chunks:
        if found.table is None or not (is_stored := found.table[..., 0] >= 0).any():
            return found
        table = found.table.copy()
        if self._codec is None:
            table[is_stored] += 0, self._offset, 0
            return replace(found, table=table)
        if self._fields is None:
            table[is_stored] = 0, self._offset, self._size
            codecs = (*found.codecs, self._codec)
            return replace(found, table=table, codecs=codecs, stored_bytes=self._size)
        (field,) = found.codecs
        assert isinstance(field, FieldCodec)
        stops = table[is_stored][:, 1:].sum(axis=1).tolist()
        spans = (self._fields[stop] for stop in stops)
        table[is_stored] = [(0, self._offset + offset, length) for offset, length in spans]
        codec = FieldCodec.of(field.name, **dict(field.settings), packed=self._codec)
        share = self._size * len(stops) // len(self._fields)
        return replace(found, table=table, codecs=(codec,), stored_bytes=share)
