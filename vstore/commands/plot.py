"""Pictures of a store: a window as a row of maps, or its coverage over time."""

from pathlib import Path
from typing import Any

import numpy as np

from vstore.errors import UsageError, VstoreError, counted, require_extra
from vstore.read.group import GroupReader
from vstore.schema import dates
from vstore.schema.timeaxis import TimeAxis
from vstore.schema.values import Array

_COVERAGE_BINS = 600


def _figure(width: float, height: float) -> Any:
    # A bare Figure needs no display and leaves pyplot's state alone.
    module = require_extra("matplotlib.figure", "plot")
    return module.Figure(figsize=(width, height), layout="constrained")


def _save(figure: Any, out: Path) -> None:
    try:
        figure.savefig(out, dpi=100, format=out.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise VstoreError(f"Cannot write {out}: {getattr(error, 'strerror', error)}") from None


def _rises(group: GroupReader, dim: str) -> bool:
    coordinate = group.variables.get(dim)
    if coordinate is None or coordinate.dims != (dim,) or coordinate.time_axis is not None:
        return True
    values = group.read(dim, [0])[0]
    return bool(values[-1] >= values[0])


def _colours(values: Array) -> dict[str, Any]:
    colors, matplotlib = (
        require_extra("matplotlib.colors", "plot"),
        require_extra("matplotlib", "plot"),
    )
    finite = values[np.isfinite(values)]
    low, high = (finite.min(), finite.max()) if finite.size else (0, 1)
    # Mostly zero and never negative, as rain is: white for none, and room for the light rain.
    is_sparse = low == 0 and high > 0 and (finite == 0).mean() > 0.3
    colormap = matplotlib.colormaps["Blues" if is_sparse else "viridis"].with_extremes(bad="0.8")
    return {"cmap": colormap, "norm": colors.PowerNorm(0.5 if is_sparse else 1, low, high)}


def plot_window(
    group: GroupReader,
    out: Path,
    name: str | None,
    start: str | None,
    end: str | None,
    frames: int,
) -> None:
    """Up to `frames` maps: the first from `start` on, or spread evenly up to `end`."""
    maps = [n for n in group.choose(name) if len(group.variables[n].dims) >= 2]
    if not maps:
        raise UsageError(
            f"{name or 'The store'} has no 2-D field to draw as a map. Try --coverage."
        )
    name, found = maps[0], group.step_range(start, end)
    if not found:
        raise UsageError(f"No step lies between {start} and {end}: that is a gap. Try --coverage.")
    found = found if end else found[:frames]
    steps = np.unique(np.linspace(found[0], found[-1], frames).round().astype(int))
    variable = group.variables[name]
    *levels, down, across = variable.dims
    spans = group.spans([name], dict.fromkeys(levels, slice(0, 1)))
    values = group.read(name, steps, spans).reshape(len(steps), *variable.shape[-2:])
    height = 2.2 * min(2.0, max(0.5, values.shape[1] / values.shape[2]))
    figure = _figure(2.2 * len(steps) + 1, height + 0.8)
    axes = figure.subplots(1, len(steps), squeeze=False)[0]
    origin, colours = "lower" if _rises(group, down) else "upper", _colours(values)
    for panel, step, frame in zip(axes, steps, values, strict=True):
        image = panel.imshow(
            frame, origin=origin, aspect="auto", interpolation="nearest", **colours
        )
        panel.set(xticks=[], yticks=[], xlabel=across)
        panel.set_title(group.axis.format(group.axis.ticks[step]).replace("T", " "), fontsize=10)
    axes[0].set_ylabel(down)
    units = f" [{variable.attrs['units']}]" if variable.attrs.get("units") else ""
    figure.colorbar(image, ax=axes, label=f"{name}{units}", pad=0.01)
    title = variable.attrs.get("long_name") or variable.attrs.get("standard_name") or name
    figure.suptitle(f"{title}{''.join(f', first {dim}' for dim in levels)} (grey: missing)")
    _save(figure, out)


def coverage(axis: TimeAxis) -> tuple[Array, Array]:
    """The edges of bins, in ticks, and the share of the due steps that each holds."""
    bins = min(_COVERAGE_BINS, axis.position_count)
    positions = np.linspace(0, axis.position_count, bins + 1).round().astype(np.int64)
    edges = np.append(axis.ticks_at(positions[:-1]), axis.span[1])
    return edges, np.diff(axis.stamps_before(positions)) / np.diff(positions)


def plot_coverage(group: GroupReader, out: Path) -> None:
    axis = group.axis
    edges, share = coverage(axis)
    figure = _figure(10, 2.8)
    panel = figure.subplots()
    panel.stairs(np.full(len(share), 100), edges, fill=True, color="tab:red", label="missing")
    panel.stairs(100 * share, edges, fill=True, color="tab:blue", label="stored")
    marks = np.unique(axis.ticks_at(np.linspace(0, axis.position_count - 1, 6).astype(np.int64)))
    is_long = int(edges[-1] - edges[0]) * axis.tick_ns > 30 * dates.DAY
    labels = [axis.format(mark).split("T")[0] if is_long else axis.format(mark) for mark in marks]
    panel.set_xticks(marks, labels, fontsize=9)
    lacking = counted(axis.position_count - len(axis), "step")
    title = f"{counted(len(axis), 'step')}; {lacking} missing in {counted(len(axis.gaps()), 'gap')}"
    panel.set(xlim=(edges[0], edges[-1]), ylim=(0, 100), ylabel="% of steps", title=title)
    figure.legend(loc="outside right upper")
    _save(figure, out)
