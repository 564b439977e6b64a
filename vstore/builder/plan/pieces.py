"""The unit of a plan: a box of one file's variable, and where it lands in an array."""

import math
from collections.abc import Sequence

from msgspec import Struct
from msgspec.structs import replace

from vstore.schema.layout import Layout
from vstore.schema.records import FileRecord, VariableRecord

type Holder = tuple[FileRecord, VariableRecord]
type Stretch = tuple[int, int, int]
"""The first index in the file, the first in the array, and their number."""


class Span(Struct, frozen=True, array_like=True, gc=False):
    """A stretch along a dimension on which files are joined besides time."""

    dim: str
    first: int
    start: int
    count: int


class Form(Struct, frozen=True, gc=False):
    """The dimensions of an array, which leave time out, and where time goes."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    time_axis: int | None


class Piece(Struct, frozen=True, gc=False):
    """`count` steps of one file from `first` on, which land at `start`.

    A variable without time has the same values at each of its file's steps. Along the dimensions
    of `spans` the piece is only a part of the file and of the array; along a dimension that only
    one of them has, it has length one. `form` and `layout` are those of an array that suits it.
    """

    file: FileRecord
    variable: VariableRecord
    first: int
    start: int
    count: int
    layout: Layout | None
    form: Form
    spans: tuple[Span, ...] = ()

    @property
    def stop(self) -> int:
        return self.start + self.count

    @property
    def share_of_file(self) -> float:
        """How much of each of its steps in the file it takes."""
        dims, shape = self.variable.dims, self.variable.shape
        return math.prod(s.count / shape[dims.index(s.dim)] for s in self.spans if s.dim in dims)

    def part(self, start: int, stop: int) -> "Piece":
        start, stop = max(start, self.start), min(stop, self.stop)
        if stop - start == self.count:
            return self
        return replace(self, first=self.first + start - self.start, start=start, count=stop - start)

    def light(self) -> "Piece":
        """Without the parts of its records that a job does not need."""
        file = replace(self.file, times={}, groups={})
        return replace(self, file=file, variable=replace(self.variable, table=None, axes=()))

    def box(self, dims: Sequence[str], shape: Sequence[int]) -> list[slice]:
        """What it fills of each step of an array."""
        parts = {span.dim: slice(span.start, span.start + span.count) for span in self.spans}
        return [parts.get(dim, slice(0, size)) for dim, size in zip(dims, shape, strict=True)]

    def take(
        self, dims: Sequence[str], space: Sequence[slice]
    ) -> tuple[tuple[str, ...], list[slice]]:
        """The file's dimensions in the array's order, and what `space` is along them."""
        spans, own = {span.dim: span for span in self.spans}, self.variable.dims
        names, parts = [], []
        for dim, part in zip(dims, space, strict=True):
            if dim in own:
                shift = spans[dim].first - spans[dim].start if dim in spans else 0
                names.append(dim)
                parts.append(slice(part.start + shift, part.stop + shift))
        for span in self.spans:
            if span.dim in own and span.dim not in dims:
                names.append(span.dim)
                parts.append(slice(span.first, span.first + 1))
        return tuple(names), parts


def whole_static(holder: Holder) -> Piece:
    """All of a variable that its file holds without time."""
    file, variable = holder
    return Piece(
        file, variable, 0, 0, 1, variable.layout, Form(variable.dims, variable.shape, None)
    )
