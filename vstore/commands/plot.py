"""Pictures of a store: a window as a row of maps, or its coverage over time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from vstore.errors import UsageError, VstoreError, counted, unknown_name
from vstore.read.archive import Archive
from vstore.read.channels import Channel, channels_of, labels_of
from vstore.read.geography import coordinate_of, located_grid
from vstore.sample.forecast import maps
from vstore.sample.stamps import held_fields, stamps_of_any
from vstore.schema import dates
from vstore.schema.dimensions import kinds_of
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

_COVERAGE_BINS = 600
_MOST_COVERAGES = 8


def _save(figure: Any, out: Path) -> None:
    try:
        figure.savefig(out, dpi=100, format=out.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise VstoreError(f"Cannot write {out}: {getattr(error, 'strerror', error)}") from None


def _is_map(group: Archive, name: str) -> bool:
    rank = len(group.dimensions(name).grid)
    is_numeric = group.dtype(name).kind in "iufb"
    return is_numeric and (rank == 2 or (rank > 0 and located_grid(group, name) is not None))


def _channels(group: Archive, name: str) -> list[Channel]:
    dimensions = group.dimensions(name)
    shared = {*dimensions.grid, *filter(None, [dimensions.lead])}
    return channels_of(group, name, shared, group.spans([name], None))


def _channel(group: Archive, wanted: str | None) -> Channel:
    """The one of that name, or the first of that variable, or of the first that is a map."""
    timed = [name for name, variable in group.variables.items() if variable.time_axis is not None]
    if wanted is None or wanted in timed:
        names = [name for name in group.choose(wanted) if _is_map(group, name)]
        if not names:
            raise UsageError(
                f"{wanted or 'The store'} has no 2-D field, and no cells with latitudes and "
                "longitudes, to draw as a map. Try --coverage."
            )
        return _channels(group, names[0])[0]
    owners = [name for name in timed if wanted.startswith(f"{name}_") and _is_map(group, name)]
    channels = {channel.name: channel for name in owners for channel in _channels(group, name)}
    if wanted not in channels:
        kind = "channel" if channels else "variable along time"
        raise UsageError(unknown_name(kind, wanted, [*channels] or timed))
    return channels[wanted]


@dataclass(frozen=True)
class Field:
    """One map: a channel at a step and, in a forecast, at a lead."""

    title: str
    values: Array
    """Over the grid, in the variable's order of dimensions."""


def fields_to_draw(
    group: Archive, channel: Channel, start: str | None, end: str | None, frames: int
) -> list[Field]:
    """Up to `frames` that are held: the first from `start` on, or spread evenly up to `end`."""
    name, axis, found = channel.variable, group.axis, group.step_range(start, end)
    dimensions, lead = group.dimensions(name), group.dimensions(name).lead
    spans = group.spans([name], {dim: slice(at, at + 1) for dim, at in channel.place})
    held = held_fields(group, name, spans, lead).reshape(len(axis), -1)
    places = np.argwhere(held[found.start : found.stop])
    if not len(places):
        raise UsageError(
            f"No step of {channel.name} lies between {start or 'the start'} and "
            f"{end or 'the end'}: that is a gap. Try --coverage."
        )
    places = places if end else places[:frames]
    shape = [spans[dim][1] for dim in dimensions.grid]
    fields = []
    for step, at in places[np.unique(np.linspace(0, len(places) - 1, frames).round().astype(int))]:
        title = axis.format(axis.ticks[found[step]]).replace("T", " ")
        if lead:
            spans[lead] = at, at + 1
            ahead = group.snapshot.catalog.groups[group.group].leads[at]
            title += f" +{dates.format_duration(ahead) if ahead else '0h'}"
        values = group.read(name, [found[step]], spans).reshape(shape)
        fields.append(Field(title, maps.thinned(values)))
    return fields


def _places(group: Archive, name: str) -> maps.Places:
    """Latitudes and longitudes, or else the coordinates or the indices of rows and columns."""
    if grid := located_grid(group, name):
        return maps.Places.of(grid.lat, grid.lon)
    (up, across), spans = group.dimensions(name).grid, group.spans([name], None)
    rows, columns = (
        np.arange(*spans[dim]) if (own := coordinate_of(group, dim)) is None else own
        for dim in (up, across)
    )
    places = maps.Places.unlocated(rows, columns, (across, up))
    kinds = kinds_of(group.snapshot.catalog, group.group, group.variables[name])
    if kinds[up] == "x" or kinds[across] == "y":
        return places._replace(east=places.north, north=places.east, labels=(up, across))
    return places


def plot_window(
    group: Archive,
    out: Path,
    name: str | None,
    start: str | None,
    end: str | None,
    frames: int,
) -> None:
    """A row of maps of a variable's first channel, or of the channel of that name."""
    channel = _channel(group, name)
    name, fields = channel.variable, fields_to_draw(group, channel, start, end, frames)
    places, attrs = _places(group, name), group.variables[name].attrs
    figure = maps.new_figure(2.2 * len(fields) + 1.6, 2.2 * places.height + 1.1)
    panels = figure.subplots(1, len(fields), squeeze=False, sharex=True, sharey=True)[0]
    colours = maps.colours_for(np.stack([field.values for field in fields]))
    for panel, field in zip(panels, fields, strict=True):
        drawn = maps.draw_map(panel, places, field.values, colours)
        panel.set_title(field.title, fontsize=10)
        panel.label_outer()
    units = f" [{attrs['units']}]" if attrs.get("units") else ""
    maps.add_colour_bar(figure, drawn, panels, f"{name}{units}")
    title = attrs.get("long_name") or attrs.get("standard_name") or name
    place = "".join(f", {dim} {labels_of(group, name, dim)[at]}" for dim, at in channel.place)
    figure.suptitle(maps.literal(f"{title}{place} (grey: missing)"), wrap=True)
    _save(figure, out)


def coverage(axis: TimeAxis) -> tuple[Array, Array]:
    """The edges of bins, in ticks, and the share of the due steps that each holds."""
    bins = min(_COVERAGE_BINS, axis.position_count)
    positions = np.linspace(0, axis.position_count, bins + 1).round().astype(np.int64)
    edges = np.append(axis.ticks_at(positions[:-1]), axis.span[1])
    return edges, np.diff(axis.stamps_before(positions)) / np.diff(positions)


def coverages(group: Archive) -> dict[TimeAxis, list[str]]:
    """The fields, by the stamps that they have."""
    found: dict[bytes, tuple[TimeAxis, list[str]]] = {}
    for name, variable in group.variables.items():
        if variable.held is not None:
            axis = stamps_of_any(group, [name]).axis
            found.setdefault(axis.ticks.tobytes(), (axis, []))[1].append(name)
    return dict(found.values()) or {group.axis: []}


def _draw_coverage(panel: Any, axis: TimeAxis, names: list[str]) -> None:
    edges, share = coverage(axis)
    panel.stairs(np.full(len(share), 100), edges, fill=True, color="tab:red", label="missing")
    # The outline shows a variable that has too few steps to fill a pixel.
    panel.stairs(100 * share, edges, fill=True, color="tab:blue", linewidth=1, label="stored")
    lacking = counted(axis.position_count - len(axis), "step")
    title = f"{counted(len(axis), 'step')}; {lacking} missing in {counted(len(axis.gaps()), 'gap')}"
    if names:
        others = f" and {len(names) - 3} more" if len(names) > 3 else ""
        title = f"{', '.join(names[:3])}{others}: {title}"
    panel.set(ylim=(0, 100), ylabel="% of steps", title=maps.literal(title))


def plot_coverage(group: Archive, out: Path) -> None:
    """One row for each set of fields that have the same stamps."""
    axis, rows = group.axis, list(coverages(group).items())
    shown = rows[:_MOST_COVERAGES]
    figure = maps.new_figure(10, 1.3 + 1.5 * len(shown))
    panels = figure.subplots(len(shown), squeeze=False, sharex=True)[:, 0]
    for panel, (own, names) in zip(panels, shown, strict=True):
        _draw_coverage(panel, own, names if len(rows) > 1 else [])
    if len(rows) > len(shown):
        figure.suptitle(f"{len(shown)} of {len(rows)} coverages; vstore info lists them all")
    marks = np.unique(axis.ticks_at(np.linspace(0, axis.position_count - 1, 6).astype(np.int64)))
    start, end = int(axis.ticks[0]), axis.span[1]
    is_long = (end - start) * axis.tick_ns > 30 * dates.DAY
    labels = [axis.format(mark).split("T")[0] if is_long else axis.format(mark) for mark in marks]
    panels[-1].set_xticks(marks, labels, fontsize=9)
    # Matplotlib warns of limits that are one float.
    panels[-1].set_xlim(start, max(end, start + dates.SECOND // axis.tick_ns))
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    _save(figure, out)
