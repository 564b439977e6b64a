"""How the fields of a variable are numbered, which of them it holds, and what identifies them."""

import math
from collections.abc import Collection, Mapping
from functools import cached_property

import numpy as np

from vstore.read.archive import Archive, Span
from vstore.schema.values import Array, signature
from vstore.stats.hashing import GOLDEN, distinct_rows, mixed
from vstore.stats.moments import joined


class Fields:
    """A field's number is `step * layers + layer`; a layer is one lead, member and level.

    Summaries list only the layers that a step holds. A new lead, member or level moves the others
    in the array, but leaves that list as it is.
    """

    def __init__(self, archive: Archive, name: str, grid: Collection[str] | None = None) -> None:
        """`grid` replaces the dimensions that the variable itself has as its grid."""
        self.archive, self.name, self.variable = archive, name, archive.variables[name]
        self.dimensions = archive.dimensions(name)
        self.sizes = dict(zip(self.variable.dims, self.variable.shape, strict=True))
        grid = self.dimensions.grid if grid is None else grid
        self.grid = tuple(dim for dim in self.variable.dims if dim in grid)
        joint = self.variable.presence.dims if self.variable.presence else ()
        self._joint = [dim for dim in joint if dim not in self.grid]
        self._inner = [dim for dim in self.variable.dims if dim not in (*joint, *self.grid)]
        self.layer_dims = (*self._joint, *self._inner)
        self.layer_shape = self.shape_of(self.layer_dims)
        self.layers = math.prod(self.layer_shape)
        self._inner_layers = math.prod(self.shape_of(tuple(self._inner)))

    def shape_of(self, dims: tuple[str, ...]) -> tuple[int, ...]:
        return tuple(self.sizes[dim] for dim in dims)

    def layers_within(self, spans: Mapping[str, Span]) -> Array:
        cut = tuple(slice(*spans.get(dim, (0, None))) for dim in self.layer_dims)
        return np.arange(self.layers).reshape(self.layer_shape)[cut].ravel()

    def stride(self, dim: str) -> int:
        """By how much the number of a field grows with its index along a dimension of layers."""
        return math.prod(self.layer_shape[self.layer_dims.index(dim) + 1 :])

    def of_steps(self, steps: Array) -> Array:
        """The numbers of all fields, held or not, as (step, layer)."""
        return np.asarray(steps[:, None] * self.layers + np.arange(self.layers))

    def keys(self) -> tuple[Array, Array]:
        """The steps that hold anything, and for each a key that changes when its values may."""
        archive, presence = self.archive, self.variable.presence
        # Along a grid, the place of a file's cells matters, and only those origins tell it.
        is_grid_joint = presence is not None and len(self._joint) < len(presence.dims)
        lines = archive.snapshot.origins(archive.group, self.name, former=is_grid_joint)
        starts, counts, signatures = lines.T
        offsets = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        meaning = signature(self.grid, self.shape_of(self.grid), self._inner, self._inner_layers)
        seeds = np.repeat(signatures ^ meaning, counts).view("u8")
        return np.repeat(starts, counts) + offsets, mixed(seeds + offsets.view("u8") * GOLDEN)

    @cached_property
    def _patterns(self) -> tuple[Array, Array]:
        """For each step the number of its pattern; for each pattern and joint place its rank."""
        presence = self.variable.presence
        assert presence is not None
        on_grid = tuple(at for at, dim in enumerate(presence.dims, 1) if dim in self.grid)
        held = presence.unpack().any(axis=on_grid).reshape(presence.shape[0], -1)
        numbers = distinct_rows(np.packbits(held, axis=1), {})
        patterns = held[np.unique(numbers, return_index=True)[1]]
        return numbers, np.where(patterns, np.cumsum(patterns, axis=1, dtype="i4") - 1, -1)

    def ranks(self, steps: Array, layers: Array) -> Array:
        """The place of each layer among those that its step holds; negative if it is not held."""
        if self.variable.presence is None:
            return np.broadcast_to(layers, np.broadcast_shapes(steps.shape, layers.shape))
        numbers, ranks = self._patterns
        joint, inner = np.divmod(layers, self._inner_layers)
        return np.asarray(ranks[numbers[steps], joint] * self._inner_layers + inner)

    def held(self, steps: Array) -> Array:
        """As (step, layer), for steps that hold anything."""
        return self.ranks(steps[:, None], np.arange(self.layers)) >= 0

    def counts(self, steps: Array) -> Array:
        """The number of fields at each of some steps that hold anything."""
        if self.variable.presence is None:
            return np.full(len(steps), self.layers)
        numbers, ranks = self._patterns
        return np.asarray((ranks.max(axis=1) + 1)[numbers[steps]] * self._inner_layers, np.int64)

    def _by_level(self, values: Array) -> Array:
        """From (step, layer, any) to (step, lead and member, level, any)."""
        levels = self.dimensions.levels
        axes = [self.layer_dims.index(dim) + 1 for dim in levels]
        spread = values.reshape(len(values), *self.layer_shape, values.shape[-1])
        moved = np.moveaxis(spread, axes, range(-1 - len(axes), -1))
        return moved.reshape(len(values), -1, math.prod(self.shape_of(levels)), values.shape[-1])

    def held_levels(self, steps: Array) -> Array:
        """As (step, level)."""
        return np.asarray(self._by_level(self.held(steps)[..., None]).any(axis=(1, 3)))

    def pooled(self, moments: Array) -> Array:
        """From (step, layer, moment) to (level, moment)."""
        by_level = self._by_level(moments)
        return joined(by_level.reshape(-1, *by_level.shape[2:]))

    def block_signature(self, steps: Array, keys: Array) -> int:
        if self.variable.presence is None:
            return signature(keys.tobytes(), self.dimensions.levels)
        levels = self.held_levels(steps)
        return signature(keys.tobytes(), np.packbits(levels[:, levels.any(axis=0)]).tobytes())
