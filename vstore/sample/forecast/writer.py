"""`Writer`: batches of predictions, stitched and written anchor by anchor."""

import os
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from vstore.errors import StoreError, UsageError, counted, log
from vstore.sample.forecast.canvas import Blend, Canvas
from vstore.sample.forecast.files import checked_path, growing_file, staged
from vstore.sample.forecast.items import as_numpy, checked_values
from vstore.sample.forecast.layout import Layout
from vstore.sample.sets.concat import SampleSet, joins_of
from vstore.sample.sets.join import Join
from vstore.schema.values import Array
from vstore.storage.location import PathLike


def _anchors_of(samples: SampleSet) -> Array:
    """For each index, its anchor and the number of its join."""
    is_drawn = samples.spec.weight_by if isinstance(samples, Join) else samples.weights
    if is_drawn:
        raise UsageError(
            "Weighted samples leave anchors out and repeat others. Write samples.tiles(), or "
            "replace(weight_by=None); after concat, replace(weights=None)."
        )
    if isinstance(samples, Join):
        return np.column_stack([samples.anchors(), np.zeros(len(samples), np.int64)])
    parts, before = [], 0
    for part in samples.parts:
        parts.append(_anchors_of(part) + np.array([0, before]))
        before += len(joins_of(part))
    joined = np.concatenate(parts)
    return joined if samples.order is None else joined[samples.order.unpack()]


def _discard(stack: ExitStack, owner: int) -> None:
    """A forked worker leaves its parent's file alone."""
    if os.getpid() == owner:
        stack.__exit__(GeneratorExit, GeneratorExit(), None)


@dataclass
class _UnderWay:
    """An anchor of which some items have come."""

    count: int = 0
    blends: dict[tuple[int, ...], Blend] = field(default_factory=dict)
    """By the places of their members."""


class Writer:
    """Writes one stream's values for many batches, as `Samples.writer` describes it.

    Examples
    --------
    >>> import tempfile
    >>> newest = vstore.Reader("radklim.icechunk").samples(1, 1).without("target")[-2:]
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     writer = newest.writer("target", f"{folder}/persistence.nc")
    ...     for batch in vstore.Loader(newest, 8, shuffle=False):
    ...         writer.add(batch, batch["input"])
    ...     writer.close()
    """

    def __init__(self, samples: SampleSet, name: str, path: PathLike, overwrite: bool) -> None:
        self._joins, self._name = joins_of(samples), name
        archives = (stream.archive for join in self._joins for stream in join.streams.values())
        origins = [archive.snapshot.address for archive in archives]
        self._path = checked_path(path, overwrite, origins)
        self._anchor_of, self._join_of = _anchors_of(samples).T
        self._anchors, self._counts = np.unique(self._anchor_of, return_counts=True)
        self._layout = Layout(self._joins[0], name, self._anchors)
        self._canvases = [self._layout.canvas, *map(self._canvas_of_part, self._joins[1:])]
        self._is_added = np.zeros(len(samples), bool)
        self._under_way: dict[int, _UnderWay] = {}
        self._written: list[int] = []
        self._stack, self._is_whole = ExitStack(), False
        self._discard = weakref.finalize(self, _discard, self._stack, os.getpid())
        with self._writing():
            empty = self._layout.empty()
            self._chunks = self._layout.chunks(empty)
            hidden = self._stack.enter_context(staged(self._path, overwrite, origins))
            self._file = self._stack.enter_context(growing_file(hidden, empty, self._chunks))

    def _canvas_of_part(self, join: Join) -> Canvas:
        layout = Layout(join, self._name, self._anchors)
        own = self._join_of == self._joins.index(join)
        shares_anchors = np.isin(self._anchor_of[own], self._anchor_of[~own]).any()
        if shares_anchors or not layout.empty().identical(self._layout.empty()):
            raise UsageError(
                "The parts of these samples share anchors, or differ in their cells or steps. "
                "Write each part to a file of its own."
            )
        return layout.canvas

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """After a failure amid writing, the file is never finished."""
        try:
            yield
        except BaseException as error:
            self._discard()
            if isinstance(error, OSError):
                raise StoreError(f"Cannot write {self._path}: {error.strerror or error}.") from None
            raise

    def add(self, batch: Mapping[str, Any], values: Any) -> None:
        """Take the values for a batch. An anchor is written once all of its items have come.

        Parameters
        ----------
        batch
            As a Loader of these samples gave it. Its `index`, `corner`, times and members say
            where the values belong.
        values
            An array or a tensor in the stream's shape and normalisation, with the batch first.

        Examples
        --------
        >>> import tempfile
        >>> newest = vstore.Reader("radklim.icechunk").samples(1, 1).without("target")[-1:]
        >>> (batch,) = vstore.Loader(newest, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     with newest.writer("target", f"{folder}/persistence.zarr") as writer:
        ...         writer.add(batch, batch["input"])
        """
        if not self._discard.alive:
            raise UsageError(f"The writer of {self._path} is closed.")
        indices = self._checked_indices(batch)
        values = checked_values(self._joins[0], self._name, values, len(indices))
        parts, joins = [], self._join_of[indices]
        for number in np.unique(joins).tolist():
            join, rows = self._joins[number], np.flatnonzero(joins == number)
            anchors, corners = self._anchor_of[indices[rows]], _column(batch, "corner")[rows]
            members = _members(join, batch, rows)
            _require_own_times(join, batch, rows, anchors, members)
            parts.append((number, rows, anchors, self._canvases[number].boxes(corners), members))
        self._is_added[indices] = True
        with self._writing():
            for number, rows, anchors, boxes, members in parts:
                stream, canvas = self._joins[number].streams[self._name], self._canvases[number]
                for at, anchor in enumerate(anchors.tolist()):
                    work = self._under_way.setdefault(anchor, _UnderWay())
                    key = tuple(int(members[own.stream][at]) for own in self._layout.members)
                    if key not in work.blends:
                        work.blends[key] = canvas.blank()
                    canvas.paint(work.blends[key], stream.denormalize(values[rows[at]]), boxes, at)
                    work.count += 1
                    if work.count == self._count_of(anchor):
                        self._write(anchor, self._under_way.pop(anchor))

    def _count_of(self, anchor: int) -> int:
        return int(self._counts[np.searchsorted(self._anchors, anchor)])

    def _checked_indices(self, batch: Mapping[str, Any]) -> Array:
        indices = _column(batch, "index")
        if indices.ndim != 1 or ((indices < 0) | (indices >= len(self._is_added))).any():
            raise UsageError(_FOREIGN)
        if self._is_added[indices].any() or len(np.unique(indices)) < len(indices):
            raise UsageError("An item of this batch was added before. A file takes each item once.")
        return indices

    def _write(self, anchor: int, work: _UnderWay) -> None:
        row, has_steps = len(self._written), self._joins[0].streams[self._name].has_steps
        self._file.resize(row + 1)
        for name, numbers in self._layout.times_of(anchor).items():
            self._file[name][row] = numbers
        for members, blend in work.blends.items():
            for name, own in self._layout.fields.variables.items():
                values = own.pick(blend.mean)
                steps = [slice(None)] * has_steps
                self._file[name][row, *steps, *members] = values if has_steps else values[0]
        self._written.append(anchor)

    def _sort(self) -> None:
        """Put the anchors of a shuffled pass in order, by swapping two at a time."""
        row_of = {anchor: row for row, anchor in enumerate(self._written)}
        for row, anchor in enumerate(sorted(self._written)):
            if (other := row_of[anchor]) != row:
                for array in map(self._file.__getitem__, self._chunks):
                    array[row], array[other] = array[other], array[row]
                self._written[other], row_of[self._written[row]] = self._written[row], other

    def close(self) -> None:
        """Finish the file and give it its name. The end of a `with` block does this.

        Examples
        --------
        >>> import os, tempfile
        >>> one = vstore.Reader("radklim.icechunk").samples(1)[:1]
        >>> (batch,) = vstore.Loader(one, 1)
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     writer = one.writer("input", f"{folder}/rain.nc")
        ...     writer.add(batch, batch["input"])
        ...     writer.close()
        ...     os.listdir(folder)
        ['rain.nc']
        """
        if not self._discard.alive:
            if not self._is_whole:
                raise UsageError(f"{self._path} was not written, since its writer failed before.")
            return
        with self._writing():
            if self._under_way:
                anchor, work = min(self._under_way.items())
                raise UsageError(
                    f"{self._path} was not written: {counted(len(self._under_way), 'anchor')} got "
                    f"only some items, such as {self._joins[0].axis.in_microseconds.format(anchor)}"
                    f" with {work.count} of {self._count_of(anchor)}. Add every batch of a Loader "
                    "of tiles() with shuffle=False and no drop_last; give NaN for tiles to skip."
                )
            if not self._written:
                log.warning("No batch was added, so %s holds no anchor.", self._path)
            self._sort()
            self._stack.close()
        self._is_whole = True
        self._discard.detach()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self.close()
        else:
            self._discard()


_FOREIGN = "This batch is not of the writer's samples. Make the Loader and the writer of the same."


def _column(batch: Mapping[str, Any], key: str) -> Array:
    if not isinstance(batch, Mapping) or key not in batch:
        raise UsageError(
            f"The batch has no {key!r}, which says where its values belong. Give add(batch, "
            "values) the whole dictionary that a Loader served; a map must keep that key."
        )
    column = as_numpy(batch[key])
    if column.dtype.kind not in "iu" and column.size:
        raise UsageError(f"The {key!r} of the batch must stay whole numbers, as it was served.")
    return column.astype(np.int64)


def _members(join: Join, batch: Mapping[str, Any], rows: Array) -> dict[str, Array]:
    """Random members depend on the epoch, so their places come from the batch."""
    places = {}
    for name, stream in join.read.items():
        if stream.member_labels:
            is_member = _column(batch, f"{name}_member")[rows, None] == stream.member_numbers
            if not is_member.any(axis=1).all():
                raise UsageError(_FOREIGN)
            places[name] = is_member.argmax(axis=1)
    return places


def _require_own_times(
    join: Join, batch: Mapping[str, Any], rows: Array, anchors: Array, members: Mapping[str, Array]
) -> None:
    """The indices of other samples, such as another slice, would give the values wrong times."""
    for name, stream in join.read.items():
        if stream.has_steps and f"{name}_times" in batch:
            corners = np.tile(np.array(stream.grid.box[0], np.int64), (len(rows), 1))
            plan = stream.plan(anchors, corners, join.placement.sizes(name), members.get(name))
            if not np.array_equal(plan.times, _column(batch, f"{name}_times")[rows]):
                raise UsageError(_FOREIGN)
            return
