"""What `build` and `info` say of cadences, coverage and scanning."""

import numpy as np
from support.marked import forecast, marked, store_of
from support.processes import cli, cli_json

import vstore


def test_cadences_and_coverage(tmp_path):
    hours = np.array([*range(10), *(10 + np.arange(13) / 6)])
    files = marked(hours), marked(hours, "b"), marked([2, 3, 4, 7, 8], "c")
    store = store_of(tmp_path, *files)
    report = vstore.build(tmp_path / "source", store)
    for text in (str(report), cli("info", store).stdout):
        assert "23 steps (1h and 10min)" in text
        assert "every 1h from 2010-01-01T00:00 to 2010-01-01T10:00" in text
        assert "every 10min from 2010-01-01T10:00 to 2010-01-01T12:00" in text
        assert text.count("covers only") == 1
        assert "covers only 2010-01-01T02:00 to 2010-01-01T08:00, 5 steps (1h)" in text
        assert "1 gap, with 2 missing steps; the first between 2010-01-01T04:00 and" in text
    listed = cli_json("info", store)
    assert [one["cadence"] for one in listed["times"][0]["cadences"]] == ["1h", "10min"]
    coverages = {v["name"]: v["coverage"] for v in listed["variables"] if v["coverage"]}
    assert {name: own["steps"] for name, own in coverages.items()} == {"c": 5}


def test_lacking_fields_and_scanned_files(tmp_path):
    (tmp_path / "source").mkdir()
    forecast(0, [0, 6, 12], 0).to_netcdf(tmp_path / "source/a.nc")
    forecast(0, [0, 6, 12], 1).to_netcdf(tmp_path / "source/b.nc")
    forecast(12, [0], 0).to_netcdf(tmp_path / "source/c.nc")
    source, store = tmp_path / "source", tmp_path / "forecasts"
    report = vstore.build(source, store, forecasts=True)
    assert report.scanned == 3
    assert "5 fields lacking" in str(report)
    forecast(12, [0, 6, 12], 1).to_netcdf(source / "d.nc")
    report = vstore.build(source, store)
    assert (report.scanned, report.files) == (1, 4)
    assert "2 fields lacking" in str(report)
    assert vstore.build(source, store).scanned == 0
