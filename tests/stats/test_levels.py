"""Statistics of forecasts, ensembles and levels in any place, and what `vstore stats` shows."""

import errno
import json

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose
from support.files import CUBE, Var, cube, rain_file
from support.marked import forecast, marked, stamps, store_of
from support.oracle import same
from support.processes import cli, cli_json

import vstore
from vstore.stats import reading


def assert_by_level(stats, arrays):
    """`arrays` end in the levels."""
    values = np.concatenate([a.values.reshape(-1, a.shape[-1]) for a in arrays]).astype("f8")
    for found, axis in ((stats, None), (stats.levels, 0)):
        assert_allclose(found.mean, values.mean(axis), rtol=1e-12)
        assert_allclose(found.std, values.std(axis), rtol=1e-10)
        same([found.min, found.max], [values.min(axis), values.max(axis)])
    same(stats.levels.count, [len(values)] * values.shape[1])


def test_forecasts_by_level_over_all_leads_and_members_as_they_arrive(tmp_path):
    runs = [forecast(0, [6, 12], 0), forecast(0, [6, 12], 1), forecast(12, [6], 1)]
    store = store_of(tmp_path, *runs, forecasts=True)
    cli("stats", store)
    assert_by_level(vstore.Reader(store).stats()["a"], [run.a for run in runs])
    later = [forecast(12, [0, 12], 1), forecast(12, [6], 2)]
    shown = cli("stats", store_of(tmp_path, *later)).stdout
    reader = vstore.Reader(store, normalize=(None, stamps(12)))
    assert_by_level(reader.stats()["a"], [run.a for run in runs + later])
    assert_by_level(reader.stats(stamps(12))["a"], [run.a for run in [runs[2], *later]])
    assert "\n  a_850: mean " in shown
    assert "\n  a_500: mean -" in shown
    first = reader.read(end=stamps(12))
    levels = first.to_xarray().a.transpose(..., "level").values.reshape(-1, 2)
    assert_allclose([np.nanmean(levels, 0), np.nanstd(levels, 0)], [[0, 0], [1, 1]], atol=1e-5)
    physical = vstore.Reader(store).read(end=stamps(12))["a"]
    assert_allclose(reader.denormalize("a", first["a"]), physical, rtol=1e-5)


@pytest.mark.parametrize("most_cells", [1, 1 << 24])
def test_levels_anywhere_and_members_pooled(most_cells, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "_BOX_CELLS", most_cells)
    monkeypatch.setattr("vstore.stats.moments._BAND_CELLS", 6 + most_cells)
    monkeypatch.setattr("vstore.stats.moments._LONG_ROW", 2 + most_cells)
    field = marked(range(3)).a * xr.DataArray([1, 5], {"band": [1, 2]})
    field = field + xr.DataArray([0, 10, 30], {"member": [1, 2, 3]})
    orders = {
        "between": ("time", "lat", "band", "lon", "member"),
        "after": ("member", "lon", "lat", "time", "band"),
    }
    file = xr.Dataset({name: field.transpose(*dims) for name, dims in orders.items()})
    store = store_of(tmp_path, file)
    listed = cli_json("stats", store, "--weathergen", tmp_path / "listed.json")
    assert listed["level_names"] == {name: [f"{name}_1", f"{name}_2"] for name in orders}
    for stats in vstore.Reader(store).stats().values():
        assert_by_level(stats, [field.transpose(..., "band")])
    channels = json.loads((tmp_path / "listed.json").read_text())
    means = dict(zip(channels["channels"], channels["mean"], strict=True))
    assert means["between_2_3"] == means["after_1_2"] == pytest.approx(field[..., 1, :].mean())


def test_grib_variables_that_have_only_some_of_the_levels(source, store, tmp_path):
    pytest.importorskip("eccodes")
    from support import grib

    fields = [("t", 850), ("t", 500), ("t", 300), ("z", 500), ("z", 300)]
    for run in (0, 6, 12):
        held = fields[1:] if run == 12 else fields
        messages = (grib.message(grib.cells(run + at), n, run=run, level=at) for n, at in held)
        grib.write(source / f"{run}.grib", *messages)
    vstore.build(source, store)
    shown = cli("stats", store, "--weathergen", tmp_path / "listed.json").stdout
    listed, reader = json.loads((tmp_path / "listed.json").read_text()), vstore.Reader(store)
    assert "z_500: " in shown
    assert "z_850" not in shown
    means = dict(zip(listed["channels"], listed["mean"], strict=True))
    expected = {
        f"{name}_{at}": np.mean(
            [grib.cells(at + run) for run in (0, 6, 12)[: 2 if at == 850 else 3]]
        )
        for name, at in fields
    }
    assert means == pytest.approx(expected)
    points = reader.points()
    assert (list(points.channels), len(points.data)) == (listed["channels"], 2 * 24)
    assert (len(reader.windows(1)), len(vstore.Reader(store, "z").windows(1))) == (2, 3)


def test_values_outside_a_declared_range_are_noted(source, store):
    def field(last, dtype, **attrs):
        return Var(CUBE, np.resize([0, 1, last], (2, 4, 5)).astype(dtype), attrs)

    packed = {"scale_factor": np.float32(0.1), "add_offset": np.float32(273)}
    within = {
        "undeclared": field(1e9, "f4"),
        "at_the_limit": field(1.1, "f4", valid_max=1.1),
        "packed": field(100, "i2", valid_range=np.array([0, 100], "i2"), **packed),
        "physical": field(100, "i2", valid_range=np.array([270, 290], "f4"), **packed),
        "reversed": field(100, "i2", valid_min=np.int16(0), scale_factor=-0.5),
        "unsigned": field(-6, "i1", _Unsigned="true", valid_range=np.array([0, -6], "i1")),
        "filled": field(999, "f4", valid_max=5.0, _FillValue=999.0),
        "garbled": field(9, "f4", valid_range="0 to 5"),
    }
    outside = {
        "high": field(999, "f4", valid_range=[0.0, 100.0]),
        "low": field(-1, "i4", valid_min=0),
        "packed_high": field(101, "i2", valid_range=np.array([0, 100], "i2"), **packed),
        "unsigned_high": field(-5, "i1", _Unsigned="true", valid_range=np.array([0, -6], "i1")),
    }
    cube(source / "a.nc", [0, 1], extra=within | outside)
    vstore.build(source, store)
    assert [note.split()[0] for note in cli_json("stats", store)["notes"]] == list(outside)
    shown = cli("stats", store, "--variables", "high").stdout
    assert "high runs from 0 to 999, outside its declared valid range of 0 to 100" in shown


def test_a_read_only_store_shows_the_figures_that_it_has(source, built, monkeypatch):
    stored = cli_json("stats", built)["variables"]

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    # File modes do not bind root.
    with monkeypatch.context() as patch:
        patch.setattr("vstore.storage.lock._acquire", refuse)
        assert cli_json("stats", built)["variables"] == stored
    rain_file(source, 3)
    vstore.build(source, built)
    monkeypatch.setattr("vstore.storage.lock._acquire", refuse)
    report = cli_json("stats", built, "--end", "2010-01-04")
    assert (report["variables"], report["unwritable"]) == (stored, True)
    assert "cannot be added" in cli("stats", built, status=1).stderr
