"""What every kind of grid can tell about its cells, which are numbered in C order."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import NamedTuple

import numpy as np

from vstore.read.geography import unit_vectors
from vstore.schema.values import Array

OUTSIDE = -1
"""Stands for a cell where a place lies beyond the grid."""

_DEGREES_A_PIECE = 0.25
_MOST_PIECES = 8


class Stencil(NamedTuple):
    """For each place, a few cells and their weights. Beyond the grid, the weights are zero."""

    cells: Array
    weights: Array


class Cells(ABC):
    def __init__(self, lat: Array, lon: Array) -> None:
        self.shape = lat.shape
        self._lat, self._lon = np.atleast_1d(lat, lon)

    @cached_property
    def has_areas(self) -> bool:
        """Stations are points, and have none."""
        return True

    def places(self, cells: Array) -> tuple[Array, Array]:
        """Latitudes and longitudes in degrees; NaN for a cell without a place."""
        index = np.unravel_index(cells, self._lat.shape)
        return self._lat[index].astype("f8"), self._lon[index].astype("f8")

    def centres(self, cells: Array) -> Array:
        return unit_vectors(*self.places(cells))

    @cached_property
    def _all_centres(self) -> Array:
        return unit_vectors(self._lat, self._lon).reshape(-1, 3)

    def near(self, centre: Array, distance: float) -> Array:
        """At least the cells within a distance of a place, each place once."""
        return np.flatnonzero(np.einsum("ni,i->n", self._all_centres, centre) > 1 - distance**2 / 2)

    @abstractmethod
    def nearest(self, lat: Array, lon: Array) -> Array:
        """The nearest cell of each place, or `OUTSIDE`."""

    @abstractmethod
    def linear(self, lat: Array, lon: Array) -> Stencil:
        """Interpolate between the centres of the cells, and never beyond the outermost."""

    @abstractmethod
    def outlines(self, cells: Array) -> Array:
        """The corners of cells in turn, as (cell, corner, 3). Corners may repeat."""


def box_outlines(south: Array, north: Array, west: Array, east: Array) -> Array:
    """Parallels are no straight lines, so wide boxes get more than four corners."""
    widest = float((east - west).max(initial=0))
    pieces = int(np.clip(np.ceil(widest / _DEGREES_A_PIECE - 1e-6), 1, _MOST_PIECES))
    lon = np.linspace(west, east, pieces + 1, axis=1)
    south, north = (np.broadcast_to(lat[:, None], lon.shape) for lat in (south, north))
    sides = unit_vectors(south, lon), unit_vectors(north, lon[:, ::-1])
    return np.concatenate(sides, axis=1)
