"""`info`, `verify`, `relocate` and `expire` on forecasts, GRIB, radar composites and tars."""

import gzip
import shutil
import tarfile
from datetime import datetime, timedelta

import numpy as np
import pytest
from support import grib, radar
from support.files import Var, cube, noise, rain_file
from support.oracle import same
from support.processes import cli, cli_json

import vstore

NOON = datetime(2020, 1, 1, 12)


def ensemble_run(folder, n):
    """Each writes its n-th file, and returns the values of that step."""
    values = np.array([[grib.cells([n, lead, member]) for member in (3, 7)] for lead in range(3)])
    messages = (
        grib.message(values[lead, at], run=12 * n, lead=12 * lead, member=member)
        for lead in range(3)
        for at, member in enumerate((3, 7))
    )
    grib.write(folder / f"{n}.grib2", *messages)
    return values


def gzipped_radolan(folder, n):
    cells = noise(n, (900, 900), "u2") // 100
    content = radar.radolan(cells, NOON + timedelta(hours=n), exponent=0)
    (folder / f"{n}.gz").write_bytes(gzip.compress(content, 1))
    return cells


def odim(folder, n):
    cells = noise(n, (4, 5), "u1") + 1
    layers = {"dataset1/data1": (cells, {"quantity": "DBZH", **radar.BYTE_CODES})}
    radar.odim(folder / f"{n}.h5", layers, NOON + timedelta(hours=n))
    return cells / 2 - 32


def tar_of_netcdf(folder, n):
    with tarfile.open(folder / f"{n}.tar", "w") as tar:
        tar.add(cube(folder.parent / f"{n}.nc", [n]), f"{n}.nc")
    return noise((f"{n}.nc", [float(n)]), (4, 5))


@pytest.mark.parametrize(
    ("write", "codecs"),
    [
        (ensemble_run, ["vstore.grib"]),
        (gzipped_radolan, ["vstore.radolan"]),
        (odim, []),
        (tar_of_netcdf, []),
    ],
)
def test_a_life_of_updates_moves_and_expiry(write, codecs, source, store, tmp_path):
    expected = []
    for n in range(2):
        expected.append(write(source, n))
        vstore.build(source, store, forecasts=write is ensemble_run)
    assert cli_json("info", store)["codecs"] == codecs
    assert ("needs vstore installed" in cli("info", store, "--window", "2").stdout) == bool(codecs)

    moved = shutil.copytree(source, tmp_path / "moved")
    shutil.rmtree(source)
    assert len(cli_json("verify", store, status=1)["missing"]) == 2
    assert cli_json("relocate", store, moved)["files"] == 2
    assert len(cli_json("expire", store, "--older-than", "0s")["expired"]) == 2
    expected.append(write(moved, 2))
    verdict = cli_json("verify", store)
    assert (len(verdict["new"]), verdict["touched"]) == (1, [])

    assert vstore.build(moved, store).scanned == 1
    reader = vstore.Reader(store)
    same(reader.read()[reader.variables[0]], expected)


def test_info_lists_leads_and_members(source, store):
    ensemble_run(source, 0)
    vstore.build(source, store, forecasts=True)
    text = cli("info", store).stdout
    assert "Leads      3 along step: 0h, 12h, 24h" in text
    assert "Members    2 along number: 3, 7" in text


def test_info_needs_no_source_file(source, store):
    members = {
        "ens": Var(("ens",), np.arange(1, 21), {"standard_name": "realization"}),
        "v": Var(("time", "ens", "y", "x"), noise(0, (1, 20, 4, 5))),
    }
    cube(source / "a.nc", [0], extra=members)
    vstore.build(source, store)
    shutil.rmtree(source)
    assert "Members    20 along ens: 1, 2, 3, 4, ..., 19, 20" in cli("info", store).stdout
    assert cli_json("info", store)["leads"] == []


def test_info_gives_cadences_and_coverage(source, store):
    rain_file(source, 0, shape=(4, 5))
    cube(source / "later.nc", 24 + np.arange(12) / 6, extra={"y": None, "x": None})
    vstore.build(source, store)
    info = cli_json("info", store)
    assert [one["cadence"] for one in info["times"][0]["cadences"]] == ["1h", "10min"]
    steps = {v["name"]: v["coverage"]["steps"] for v in info["variables"] if not v["is_side"]}
    assert steps == {"RR": 24, "v": 12}
    text = cli("info", store).stdout
    assert "every 10min from 2010-01-02T00:00 to 2010-01-02T01:50" in text
    assert "covers only 2010-01-01T00:00 to 2010-01-01T23:00" in text
