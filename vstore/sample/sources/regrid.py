"""The nodes that change the grid: onto another one, or to means of neighbouring cells."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from typing import TYPE_CHECKING

import numpy as np

from vstore.sample.sources.base import Plan, Query, Source
from vstore.schema.values import Array

if TYPE_CHECKING:
    from vstore.regrid.regridder import Method, Regridder
    from vstore.regrid.weights import Weights

type _Box = tuple[tuple[int, ...], tuple[int, ...]]
"""Corner and sizes."""
type _Average = Callable[[Array, Array], None]

_SAME_ANGLE = 1e-6
"""As a share of a turn. Means in float32 differ by less."""


class Regrid(Source):
    """Reads the box of its child's grid that each item needs, and interpolates it."""

    def __init__(
        self,
        child: Source,
        source_shape: tuple[int, ...],
        regridder: "Regridder",
        method: "Method",
        turn: float | None,
    ) -> None:
        """`turn` is the full circle, if the values are angles."""
        self.children, self.channel_count, self.dtype = [child], child.channel_count, child.dtype
        self._source_shape, self._regridder, self._method = source_shape, regridder, method
        self._turn = None if method == "nearest" else turn
        self._latest: tuple[_Box, Weights] | None = None

    def _weights(self, box: _Box) -> "Weights":
        """Without a crop, every item has the same box."""
        latest = self._latest
        if latest is None or latest[0] != box:
            latest = self._latest = box, self._regridder.weights(self._method, *box)
        return latest[1]

    def plan(self, query: Query) -> Plan:
        corners, box_of_item = np.unique(query.corners, axis=0, return_inverse=True)
        box_of_item = box_of_item.ravel()
        weights = [self._weights((tuple(corner), query.sizes)) for corner in corners.tolist()]
        # A request has boxes of one shape. Smaller ones grow, and not across an edge of the grid.
        starts, shapes = np.array([(own.starts, own.shape) for own in weights]).swapaxes(0, 1)
        shape, lengths = shapes.max(axis=0), np.array(self._source_shape)
        starts = np.where(starts + shapes <= lengths, np.minimum(starts, lengths - shape), starts)
        needed = replace(query, corners=starts[box_of_item], sizes=tuple(shape.tolist()))

        def interpolate(values: Array, out: Array) -> None:
            items = enumerate(box_of_item.tolist()) if len(weights) > 1 else [(slice(None), 0)]
            for item, box in items:
                weights[box].apply(values[item], out[item], tuple(starts[box].tolist()))

        (child,) = self.children
        average = _for_angles(interpolate, self._turn)
        return child.plan(needed).then(average, child.shape(needed), self.dtype)


class Coarsen(Source):
    """Plain means of `factor` x `factor` cells. The query is in the cells of the fine grid."""

    def __init__(self, child: Source, factor: int, turn: float | None) -> None:
        self.children, self.channel_count, self.dtype = [child], child.channel_count, child.dtype
        self._factor, self._turn = factor, turn

    def served_sizes(self, sizes: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(size // self._factor for size in sizes)

    def plan(self, query: Query) -> Plan:
        (child,) = self.children
        average = _for_angles(self._average, self._turn)
        return child.plan(query).then(average, child.shape(query), self.dtype)

    def _average(self, values: Array, out: Array) -> None:
        # Adding strided views is several times as fast as a mean over two short axes.
        factor = self._factor
        rows = reduce(np.add, (values[..., at::factor, :] for at in range(factor)))
        np.divide(
            reduce(np.add, (rows[..., at::factor] for at in range(factor))), factor**2, out=out
        )


def _for_angles(average: _Average, turn: float | None) -> _Average:
    """Makes the mean of 359 and 1 degrees 0, and that of 179 and -179 degrees -180."""
    if turn is None:
        return average

    def centred(angles: Array) -> Array:
        return np.asarray((angles + turn / 2) % turn - turn / 2)

    def around_the_seam(values: Array, out: Array) -> None:
        cosine, from_zero, around_zero = np.empty((3, *out.shape), values.dtype)
        average(values, out)
        average(np.cos(values * (2 * np.pi / turn)), cosine)
        average(values % turn, from_zero)
        average(centred(values), around_zero)
        # One of the two ranges has its seam on the far side of the circle.
        angles = np.where(cosine > 0, around_zero % turn, centred(from_zero))
        np.copyto(out, angles, where=np.abs(centred(angles - out)) > _SAME_ANGLE * turn)

    return around_the_seam
