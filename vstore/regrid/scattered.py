"""Cells in no order: unstructured meshes and stations."""

from functools import cached_property

import numpy as np
from scipy.spatial import Delaunay, KDTree, QhullError

from vstore.read.geography import unit_vectors
from vstore.regrid import sphere
from vstore.regrid.cells import OUTSIDE, Cells, Stencil
from vstore.schema.values import Array

_FEW_CELLS = 3000
"""So few are triangulated whole, since stations may lie far from their neighbours in a triangle."""
_NEIGHBOURS = 24
_SURROUNDING = 6
_LONGEST_SIDE = 2.0
"""In distances to the sixth neighbour. A triangle with a longer side spans a hole or a bay."""
_LEAST_MESH = 300
_MESH_EVENNESS = 1.35
"""The third neighbour's distance over the first's. It is about 2 for places chosen at random."""
_BORDERING = 12
_AXES = np.concatenate([np.eye(3), -np.eye(3)])


class Scattered(Cells):
    """Values are linear on Delaunay's triangles, and a cell is the area that is nearest to it."""

    @cached_property
    def _placed(self) -> Array:
        return np.flatnonzero(np.isfinite(self._all_centres).all(axis=1))

    @cached_property
    def _tree(self) -> KDTree:
        centres = self._all_centres
        centres = centres if len(self._placed) == len(centres) else centres[self._placed]
        return KDTree(centres, 32, balanced_tree=False, compact_nodes=False)

    def centres(self, cells: Array) -> Array:
        return self._all_centres.take(cells, axis=0)

    def _neighbours(self, places: Array, count: int) -> tuple[Array, Array]:
        """Distances and cells, nearest first. There may be fewer than `count`."""
        distances, found = self._tree.query(places, [*range(1, min(count, self._tree.n) + 1)])
        return np.asarray(distances), self._placed[found]

    def closest(self, places: Array) -> tuple[Array, Array]:
        """The distance to the nearest cell, and the cell. Far from all, it is infinite."""
        distances, found = self._tree.query(places, distance_upper_bound=self._far)
        return np.asarray(distances), self._placed.take(found, mode="clip")

    @cached_property
    def _far(self) -> float:
        """Without a limit, the search for a place on the other side of the globe takes long."""
        if len(self._placed) <= _FEW_CELLS:
            return np.inf
        some = self._placed[:: len(self._placed) // _FEW_CELLS]
        return 4 * _LONGEST_SIDE * float(self._distances(some, _SURROUNDING).max())

    def _distances(self, cells: Array, neighbour: int) -> Array:
        distinct, back = np.unique(cells, return_inverse=True)
        distances, _ = self._neighbours(self._all_centres[distinct], neighbour + 1)
        return np.asarray(distances[:, -1][back])

    @cached_property
    def has_areas(self) -> bool:
        """The cells of a mesh lie evenly, and stations do not."""
        if len(self._placed) < _LEAST_MESH:
            return False
        some = self._placed[:: len(self._placed) // _LEAST_MESH]
        is_even = self._distances(some, 3) < _MESH_EVENNESS * self._distances(some, 1)
        return bool(is_even.mean() > 0.5)

    def nearest(self, lat: Array, lon: Array) -> Array:
        distances, cells = self.closest(unit_vectors(lat, lon))
        far = np.flatnonzero(distances > self._distances(cells, 1) / 2 + sphere.SAME_DISTANCE)
        cells[far[~self.linear(lat[far], lon[far]).weights.any(axis=1)]] = OUTSIDE
        return cells

    def linear(self, lat: Array, lon: Array) -> Stencil:
        places = unit_vectors(lat, lon)
        distances, nearest = self.closest(places)
        cells, weights = np.repeat(nearest[:, None], 3, axis=1), np.zeros((len(lat), 3))
        weights[:, 0] = is_same = distances <= sphere.SAME_DISTANCE
        is_between = ~is_same
        if len(self._placed) > _FEW_CELLS:
            is_between &= distances < _LONGEST_SIDE * self._distances(nearest, _SURROUNDING)
        # No plane takes the whole globe, so each side of a cube has its own.
        sides = np.concatenate([places, -places], axis=1).argmax(axis=1)
        for side in np.unique(sides[is_between]):
            own = np.flatnonzero(is_between & (sides == side))
            is_held, triangles = self._triangles(places[own], nearest[own], _AXES[side])
            own = own[is_held]
            cells[own], weights[own] = (
                triangles,
                _barycentric(self._all_centres[triangles], places[own]),
            )
        return Stencil(cells, weights)

    def _triangles(self, places: Array, nearest: Array, axis: Array) -> tuple[Array, Array]:
        """Which places lie in a triangle, and the cells at the corners of those triangles."""
        cells = self._placed
        if len(cells) > _FEW_CELLS:
            cells = np.unique(
                self._neighbours(self._all_centres[np.unique(nearest)], _NEIGHBOURS)[1]
            )
        cells = cells[sphere.dot(self._all_centres[cells], axis) > -0.9]
        # The stereographic projection keeps circles, and so Delaunay's triangles.
        corners, wanted = (
            some[:, axis == 0] / (1 + sphere.dot(some, axis))[:, None]
            for some in (self._all_centres[cells], places)
        )
        try:
            mesh = Delaunay(corners - wanted[0])
        except (QhullError, ValueError):  # Fewer than three cells, or all on one line.
            return np.zeros(len(places), bool), np.zeros((0, 3), np.int64)
        found = mesh.find_simplex(wanted - wanted[0])
        used, back = np.unique(found, return_inverse=True)
        triangles = cells[mesh.simplices[used]]
        centres = self._all_centres[triangles]
        longest = sphere.length(centres - np.roll(centres, 1, axis=1)).max(axis=1)
        allowed = _LONGEST_SIDE * self._distances(triangles, _SURROUNDING).max(axis=1)
        is_held = ((used >= 0) & (longest <= allowed))[back]
        return is_held, triangles[back[is_held]]

    def outlines(self, cells: Array) -> Array:
        centres = self._all_centres[cells]
        distances, others = self._neighbours(centres, _BORDERING + 1)
        axes = sphere.tangents(centres)
        # A cell at the rim has no neighbours on one side, so it is given a square of them.
        size = 2 * distances[:, min(3, distances.shape[1] - 1), None, None] + sphere.SAME_DISTANCE
        square = size * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
        around = np.concatenate([self._all_centres[others] @ axes, square], axis=1)
        corners = _voronoi_corners(around) @ axes.swapaxes(1, 2)
        return sphere.normalized(centres[:, None] + corners)


def _barycentric(corners: Array, places: Array) -> Array:
    sides = corners - places[:, None]
    areas = sphere.dot(np.cross(np.roll(sides, 1, 1), np.roll(sides, 2, 1)), places[:, None])
    weights = np.maximum(areas / areas.sum(axis=1, keepdims=True), 0)
    return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _voronoi_corners(neighbours: Array) -> Array:
    """Walk round the origin along the lines halfway to its (n, k, 2) neighbours."""
    halfway = sphere.dot(neighbours, neighbours) / 2
    halfway[halfway < sphere.SAME_DISTANCE**2 / 8] = np.inf
    each, first = np.arange(len(neighbours)), halfway.argmin(axis=1)
    side, corner = first, neighbours[each, first] / 2
    is_open, corners = np.ones(len(each), bool), list[Array]()
    while is_open.any() and len(corners) < neighbours.shape[1]:
        ahead = sphere.normalized(neighbours[each, side])[:, ::-1] * [-1, 1]
        approach = sphere.dot(neighbours, ahead[:, None])
        room = halfway - sphere.dot(neighbours, corner[:, None])
        ways = np.divide(room, approach, out=np.full_like(room, np.inf), where=approach > 1e-12)
        side = ways.argmin(axis=1)
        corner = corner + ahead * np.where(is_open, ways[each, side], 0)[:, None]
        corners.append(corner)
        is_open &= side != first
    return np.stack(corners, axis=1) if corners else np.zeros((0, 1, 2))
