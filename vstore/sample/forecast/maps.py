"""Maps on latitudes and longitudes, and their colours. `vstore plot` draws with these too."""

import math
import textwrap
from typing import Any, NamedTuple

import numpy as np

from vstore.errors import printable, require_extra
from vstore.schema.values import Array

_MOST_CELLS_A_SIDE = 600
_MOST_DOTS = 100_000
_MISSING = "0.8"


def literal(text: object) -> str:
    """Matplotlib takes what stands between dollar signs for a formula."""
    return printable(text).replace("$", r"\$")


def new_figure(width: float, height: float) -> Any:
    # A bare Figure needs no display and leaves pyplot's state alone.
    module = require_extra("matplotlib.figure", "plot")
    return module.Figure(figsize=(width, height), layout="constrained")


def thinned(values: Array) -> Array:
    """About as many of a field's cells as a panel can show. Without rows, they become a list."""
    if values.ndim == 2:
        stride = -(-max(values.shape) // _MOST_CELLS_A_SIDE)
        return values[::stride, ::stride].astype("f8")
    return values.ravel()[:: -(-values.size // _MOST_DOTS)].astype("f8")


class Places(NamedTuple):
    """Where thinned cells are drawn."""

    east: Array
    north: Array
    labels: tuple[str, str] = "longitude", "latitude"
    is_mesh: bool = True
    """Whether the cells form rows and columns without a tear. Others are drawn as dots."""
    is_located: bool = True

    @classmethod
    def of(cls, lat: Array, lon: Array, near: float | None = None) -> "Places":
        """Longitudes run on across the seam, and lie within half a turn of `near`."""
        lat, lon = thinned(lat), thinned(lon)
        is_placed = np.isfinite(lat + lon)
        is_mesh = lat.ndim == 2 and min(lat.shape) > 1 and bool(is_placed.all())
        if is_mesh:
            turned = np.unwrap(np.unwrap(lon, period=360, axis=0), period=360, axis=1)
            # Around a pole, no longitudes are continuous.
            is_mesh = bool(np.abs(np.diff(turned, axis=0)).max() < 180)
            lon = turned if is_mesh else lon
        if not is_placed.any():
            return cls(lon, lat, is_mesh=False)
        if not is_mesh:
            ordered = np.unique(lon[is_placed] % 360)
            west = ordered[np.diff(ordered, prepend=ordered[-1] - 360).argmax()]
            lon = lon - 360 * np.floor((lon - west) / 360 + 1e-9)
        middle = (np.nanmin(lon) + np.nanmax(lon)) / 2
        turns = round((middle - (1 if near is None else near)) / 360)
        return cls(lon - 360 * turns, lat, is_mesh=is_mesh)

    @classmethod
    def unlocated(cls, up: Array, across: Array, labels: tuple[str, str]) -> "Places":
        """From the numbers along the rows and the columns."""
        north, east = np.broadcast_arrays(up[:, None], across)
        return cls(thinned(east), thinned(north), labels, min(east.shape) > 1, is_located=False)

    @property
    def middle(self) -> tuple[float, float]:
        east, north = (np.ma.masked_invalid(own) for own in (self.east, self.north))
        if not (east.count() and north.count()):
            return 0, 0
        return float(east.min() + east.max()) / 2, float(north.min() + north.max()) / 2

    @property
    def stretch(self) -> float:
        """How much longer a unit northwards is than one eastwards."""
        return 1 / max(math.cos(math.radians(self.middle[1])), 0.3) if self.is_located else 1

    @property
    def height(self) -> float:
        """Of a panel that is 1 wide."""
        east, north = (np.ma.masked_invalid(own) for own in (self.east, self.north))
        width, height = (float(np.ma.ptp(own)) if own.count() else 0 for own in (east, north))
        return min(1.6, max(0.5, height * self.stretch / width)) if width and height else 1


def _edges(middles: Array) -> Array:
    padded = np.pad(middles, 1, "reflect", reflect_type="odd")
    return np.asarray(padded[1:, 1:] + padded[1:, :-1] + padded[:-1, 1:] + padded[:-1, :-1]) / 4


def outline(panel: Any, places: Places) -> None:
    """Draw the rim of a mesh."""
    east, north = (
        np.concatenate([own[0], own[:, -1], own[-1, ::-1], own[::-1, 0]])
        for own in map(_edges, (places.east, places.north))
    )
    panel.plot(east, north, color="tab:red", linewidth=0.7, scalex=False, scaley=False)


def draw_map(panel: Any, places: Places, values: Array, colours: dict[str, Any]) -> Any:
    """For thinned values. Returns what a colour bar takes."""
    panel.set(xlabel=literal(places.labels[0]), ylabel=literal(places.labels[1]))
    panel.tick_params(labelsize=8)
    panel.locator_params(nbins=5)
    if places.is_located:
        for axis, label in ((panel.xaxis, _longitude), (panel.yaxis, _latitude)):
            axis.set_major_formatter(label)
    values = np.ma.masked_invalid(values)
    if places.is_mesh:
        north = _edges(places.north)
        north = north.clip(-90, 90) if places.is_located else north
        return panel.pcolormesh(_edges(places.east), north, values, rasterized=True, **colours)
    # The rim shows a dot that is white, as a dry station's is.
    size = float(np.clip(20_000 / values.size, 1, 60))
    rim = {"linewidths": 0.4 if size > 20 else 0, "edgecolors": "0.4"}
    east, north = places.east.ravel(), places.north.ravel()
    return panel.scatter(east, north, size, values.ravel(), plotnonfinite=True, **rim, **colours)


def _longitude(degrees: float, _: object) -> str:
    east = round((degrees + 180) % 360 - 180, 6)
    return f"{abs(east):g}°{'' if east in (0, -180) else 'E' if east > 0 else 'W'}"


def _latitude(degrees: float, _: object) -> str:
    north = round(degrees, 6)
    return f"{abs(north):g}°{'' if not north else 'N' if north > 0 else 'S'}"


def colours_for(values: Array) -> dict[str, Any]:
    """Keywords for `draw_map`. What is missing is grey.

    Rain is never negative, and mostly far below its peak. Such a field gets white for none, and
    classes of 1, 2, 5, 10 and so on, of which the lowest is still a clear colour.
    """
    matplotlib, colors = (require_extra(f"matplotlib{own}", "plot") for own in ("", ".colors"))
    finite = values[np.isfinite(values)]
    finite = finite if finite.size else np.zeros(1)
    low, high = float(finite.min()), float(finite.max())
    # Unpacking leaves amounts a little below zero.
    is_amount = low >= -1e-4 * high
    if not is_amount or ((finite <= 0).mean() < 0.05 and np.median(finite) > high / 20):
        colormap = matplotlib.colormaps["viridis"].with_extremes(bad=_MISSING)
        return {"cmap": colormap, "norm": colors.Normalize(low, high)}
    least = float(finite[finite > 0].min()) if high > 0 else 0.1
    high = max(high, least)
    classes = np.outer(10.0 ** (math.floor(math.log10(high)) + np.arange(-3, 2)), [1, 2, 5]).ravel()
    classes = classes[(classes > 1.2 * least) & (classes > high / 2000)]
    bounds = [least, *classes[: np.searchsorted(classes, high, "right") + 1]]
    shades = matplotlib.colormaps["YlGnBu"](np.linspace(0.25, 1, len(bounds) - 1))
    colormap = colors.ListedColormap(shades).with_extremes(bad=_MISSING, under="white")
    return {"cmap": colormap, "norm": colors.BoundaryNorm(bounds, len(shades))}


def add_colour_bar(figure: Any, drawn: Any, panels: Any, label: str) -> None:
    has_classes = hasattr(drawn.norm, "boundaries")
    options = {"extend": "min", "format": "%.4g"} if has_classes else {}
    bar = figure.colorbar(drawn, ax=panels, pad=0.01, shrink=0.85, **options)
    bar.set_label(literal(textwrap.fill(label, 28, max_lines=3)), fontsize=9)
    bar.ax.tick_params(labelsize=8)
