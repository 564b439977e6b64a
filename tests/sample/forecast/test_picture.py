"""What `Samples.plot` draws, and where."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support.streams import random_field, reader_of

import vstore
from vstore.sample.forecast import maps

pytest.importorskip("matplotlib")


def test_each_cell_is_drawn_at_its_place_on_shared_axes(tmp_path):
    truth = random_field("v", [0, 1])
    reader = reader_of(tmp_path, truth)
    region = {"lat": slice(1, 4), "lon": slice(-2, 2)}
    near = reader.stream(at=["0h", "1h"], region=region, normalize={"v": (3, 2)})
    wide = reader.stream(region={"lat": slice(0, 6), "lon": slice(0, 8)})
    figure = vstore.samples({"near": near, "wide": wide}).plot(0)
    panels = [panel for panel in figure.axes if panel.get_title()]
    assert [panel.get_title() for panel in panels] == ["near 0h", "near +1h", "wide 0h"]
    assert len({(panel.get_xlim(), panel.get_ylim()) for panel in panels}) == 1
    for panel, step in zip(panels, [0, 1, 0], strict=True):
        (mesh,) = panel.collections
        corners = mesh.get_coordinates()
        middles = (corners[1:, 1:] + corners[:-1, :-1]) / 2
        expected = truth[step].sel(lat=middles[:, 0, 1], lon=middles[0, :, 0] % 360)
        assert_allclose(mesh.get_array(), expected, rtol=1e-5)
        assert (np.diff(middles[0, :, 0]) == 45).all()


def test_light_rain_shows_beside_a_cloudburst():
    colours = maps.colours_for(np.array([0, 0, 0, 0.01, 0.3, 2, 150, np.nan]))
    shown = np.ma.masked_invalid([0, 0.01, 0.3, 2, 150, np.nan])
    shades = colours["cmap"](colours["norm"](shown))[:, :3]
    assert (shades[0] == 1).all()
    assert np.abs(np.diff(shades, axis=0)).max(axis=1).min() > 0.15


def test_a_grid_around_a_pole_is_not_torn():
    y, x = np.mgrid[-3.5:4, -3.5:4]
    assert not maps.Places.of(90 - np.hypot(x, y), np.degrees(np.arctan2(y, x))).is_mesh
