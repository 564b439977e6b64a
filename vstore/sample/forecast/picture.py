"""A sample as a figure: a row of maps for each channel of each stream."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from vstore.read.geography import cut
from vstore.sample.forecast import maps
from vstore.sample.forecast.items import box_of, stamps_of
from vstore.sample.sets.assembly import Piece
from vstore.sample.sets.join import Join
from vstore.sample.streams import offsets
from vstore.schema.values import Array

_MOST_STEPS, _MOST_CHANNELS = 6, 4
_INCHES = 2.2


class _Row(NamedTuple):
    stream: str
    label: str
    titles: list[str]
    values: list[Array]
    """For each step that is shown."""
    places: maps.Places | None
    """None if the stream's cells make no map."""


def _places(join: Join, piece: Piece, name: str, near: float | None) -> maps.Places | None:
    stream = join.streams[name]
    dims, cells = stream.grid.dims, box_of(join, name, piece.boxes[name].corners[0].tolist())
    coords, factor = stream.coordinates(cells), stream.spec.coarsen or 1
    if dims and (grid := stream.grid.places()):
        degrees = [cut(own, dims, cells).astype("f8") for own in (grid.lat, grid.lon)]
        if factor > 1:
            degrees[1] = np.unwrap(np.unwrap(degrees[1], period=360, axis=0), period=360)
            split = [n for size in degrees[0].shape for n in (size // factor, factor)]
            degrees = [own.reshape(split).mean(axis=(1, 3)) for own in degrees]
        return maps.Places.of(degrees[0], degrees[1], near)
    if len(dims) != 2:
        return None
    up, across = (
        coords[dim].values
        if dim in coords and coords[dim].values.dtype.kind in "iuf"
        else np.arange(*cells[dim], factor)
        for dim in dims
    )
    return maps.Places.unlocated(up, across, (dims[1], dims[0]))


def _spread(count: int, most: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, most).round().astype(int)).tolist()  # type: ignore[no-any-return]


def _rows(join: Join, piece: Piece) -> Iterator[_Row]:
    near = None
    for name, stream in join.read.items():
        places = _places(join, piece, name, near)
        if near is None and places and places.is_located:
            near = places.middle[0]
        corners, sizes = piece.boxes[name].corners, join.placement.sizes(name)
        (served,) = stream.read(piece.anchors, corners, sizes, piece.members.get(name))
        steps = _spread(len(served), _MOST_STEPS)
        values = stream.denormalize(served[steps])
        # Rounding in the normalisation must not turn dry cells into the lightest rain.
        noise = 1e-6 * np.abs(stream.denormalize(np.zeros_like(served[0])))
        values[np.abs(values) <= noise] = 0
        titles = [name]
        if stream.has_steps:
            leads = (stamps_of(piece, join, name) - piece.anchors[0])[steps].tolist()
            titles = [f"{name} {'+' * (lead > 0)}{offsets.describe(lead)}" for lead in leads]
        for at in _spread(len(stream.channels), _MOST_CHANNELS):
            units = stream.attrs(stream.channel_info[at]).get("units")
            label = stream.channels[at] + (f" [{units}]" if units else "")
            yield _Row(name, label, titles, [maps.thinned(own) for own in values[:, at]], places)


def plot_sample(join: Join, piece: Piece) -> Any:
    rows = list(_rows(join, piece))
    located = [row.places for row in rows if row.places and row.places.is_located]
    widest = max(located, key=lambda own: np.nan_to_num(np.ptp(own.north)), default=None)
    columns, height = max(len(row.values) for row in rows), widest.height if widest else 1
    figure = maps.new_figure(_INCHES * columns + 1.6, (_INCHES * height + 0.5) * len(rows) + 0.5)
    grid = figure.subplots(len(rows), columns, squeeze=False)
    colours = {
        label: maps.colours_for(
            np.concatenate([own.ravel() for r in rows if r.label == label for own in r.values])
        )
        for label in {row.label for row in rows}
    }
    # Among streams on other cells, a rim shows where the first one lies.
    shared, is_mixed = None, len({own.north.shape for own in located}) > 1
    for row, panels in zip(rows, grid, strict=True):
        drawn = None
        for panel in panels[len(row.values) :]:
            panel.set_axis_off()
        for at, (panel, title) in enumerate(zip(panels, row.titles, strict=False)):
            panel.set_title(maps.literal(title), fontsize=10)
            if row.places is None:
                panel.plot(row.values[at], marker=".")
                panel.set(xlabel="cell", ylabel="" if at else maps.literal(row.label))
                continue
            if row.places.is_located and shared is not None:
                panel.sharex(shared)
                panel.sharey(shared)
            elif row.places.is_located:
                shared = panel
            drawn = maps.draw_map(panel, row.places, row.values[at], colours[row.label])
            if row.places.is_located:
                panel.set(box_aspect=height, ylabel="" if at else "latitude")
                panel.xaxis.label.set_visible(row is rows[-1])
                panel.tick_params(labelleft=not at)
                if located[0].is_mesh and is_mixed:
                    maps.outline(panel, located[0])
        if drawn is not None:
            maps.add_colour_bar(figure, drawn, panels, row.label)
    notes = [join.axis.in_microseconds.format(piece.anchors[0]).replace("T", " ")]
    for name, stream in join.read.items():
        if len(stream.channels) > _MOST_CHANNELS:
            notes.append(f"{name}: {_MOST_CHANNELS} of {len(stream.channels)} channels")
    figure.suptitle(maps.literal(f"{'; '.join(notes)} (grey: missing)"), fontsize=11, wrap=True)
    return figure
