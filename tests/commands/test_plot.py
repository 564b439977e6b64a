"""What the pictures show."""

import numpy as np
import pytest
import xarray as xr
from support.marked import forecast, marked, stamps, store_of
from support.oracle import same
from support.processes import cli

from vstore.commands import plot

pytest.importorskip("matplotlib")


@pytest.fixture
def drawn(monkeypatch):
    """Runs `vstore plot`, and gives its figure's panels."""
    figures = []
    monkeypatch.setattr(plot, "_save", lambda figure, _: figures.append(figure))

    def draw(*arguments):
        cli("plot", *arguments)
        return [panel for panel in figures[-1].axes if panel.get_label() != "<colorbar>"]

    return draw


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    levels = xr.DataArray([0, 100], {"level": [850, 500]})
    turned = (marked([0, 1, 4, 5], "t") + levels).transpose("time", "lon", "level", "lat")
    turned.t.attrs["long_name"] = r"costs $\nonsense{ and $"
    cells = marked(range(6), "flow", {"reach": ("reach", range(3))}).assign_coords(
        north=("reach", [50.0, 51, 52], {"units": "degrees_north"}),
        east=("reach", [5.0, 7, 9], {"units": "degrees_east"}),
    )
    cells["total"] = cells.flow.sum("reach")
    return store_of(tmp_path_factory.mktemp("mixed"), marked(range(6)), turned, cells)


def image(panel):
    """The values by where they are drawn: rows from south to north, columns from west to east."""
    (mesh,) = panel.collections
    corners, values = mesh.get_coordinates(), mesh.get_array().filled(np.nan)
    east, north = np.moveaxis(corners[1:, 1:] + corners[:-1, :-1], -1, 0)
    return values.ravel()[np.lexsort([east.ravel(), north.ravel()])].reshape(
        len(np.unique(north)), -1
    )


def test_north_is_up_and_only_held_steps_are_drawn(mixed, drawn):
    panels = drawn(mixed, "--variable", "t_500", "--frames", 3)
    assert [panel.get_title()[-5:] for panel in panels] == ["00:00", "01:00", "04:00"]
    same(image(panels[2]), marked([4]).a[0].sortby("lat").astype("f8") + 100)
    assert (panels[0].get_xlabel(), panels[0].get_ylabel()) == ("longitude", "latitude")
    assert "level 500" in panels[0].figure.get_suptitle()


def test_frames_are_spread_up_to_the_end(mixed, drawn):
    panels = drawn(mixed, "--start", stamps(1), "--end", stamps(6), "--frames", 3)
    assert [image(panel)[-1, 0] for panel in panels] == [1, 3, 5]


def test_cells_without_rows_are_dots(mixed, drawn):
    (dots,) = drawn(mixed, "--variable", "flow", "--frames", 1)[0].collections
    same(dots.get_offsets(), [[5, 50], [7, 51], [9, 52]])
    same(dots.get_array(), np.array([0, 0.001, 0.002], "f4"))


def test_a_forecast_is_drawn_lead_by_lead(tmp_path, drawn):
    runs = forecast(0, [0, 6, 12], 0), forecast(0, [0, 12], 1), forecast(12, [6], 1)
    panels = drawn(store_of(tmp_path, *runs, forecasts=True), "--variable", "a_1_850")
    assert [panel.get_title()[11:] for panel in panels] == ["00:00 +0h", "00:00 +12h", "12:00 +6h"]
    assert [image(panel)[-1, 0] for panel in panels] == [0.25, 12.25, 1206.25]


def test_coverage_has_a_row_for_each_set_of_stamps(mixed, drawn):
    whole, holed = drawn(mixed, "--coverage")
    assert whole.get_title() == "a, flow, total: 6 steps; 0 steps missing in 0 gaps"
    assert holed.get_title() == "t: 4 steps; 2 steps missing in 1 gap"
    same(holed.patches[1].get_data().values, [100, 100, 0, 0, 100, 100])


def test_an_attribute_is_no_formula(mixed, tmp_path):
    cli("plot", mixed, "--variable", "t", "--frames", 1, "-o", tmp_path / "t.png")
    assert (tmp_path / "t.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--variable", "t_700"], "t_500, t_850"),
        (["--variable", "total"], "no 2-D field"),
        (["--variable", "t", "--start", stamps(2), "--end", stamps(4)], "that is a gap"),
    ],
)
def test_what_cannot_be_drawn(arguments, words, mixed):
    assert words in cli("plot", mixed, *arguments, status=2).stderr
