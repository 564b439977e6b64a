"""Forecasts with PyTorch, in CDO, and from the example's checkpoint."""

import os
import re
import sys

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose
from support.files import ROOT
from support.forecasts import assert_true, write
from support.processes import cli, run
from support.streams import EAST, NORTH, random_field, reader_of

import vstore
import vstore.torch

CDO = os.environ.get("CDO", "cdo")
HOURS = [*range(5)]
LAT, LON = np.mgrid[40:44.0, 5:11.0]
GRIDS = {
    "lonlat": random_field("v", HOURS).assign_coords(height=((), 2.0, {"positive": "up"})),
    "curvilinear": random_field("v", HOURS, y=4, x=6).assign_coords(
        lat=(("y", "x"), LAT + LON / 9, NORTH), lon=(("y", "x"), LON, EAST)
    ),
    "unstructured": random_field("v", HOURS, station=3).assign_coords(
        lat=("station", [10.0, 20, -30], NORTH),
        lon=("station", [50.0, 5, 100], EAST),
        name=("station", ["a", "b", "c"]),
    ),
}


@pytest.mark.parametrize("kind", GRIDS)
def test_cdo_finds_each_value_at_its_place(tmp_path, kind):
    truth, path = GRIDS[kind], tmp_path / "f.nc"
    stream = reader_of(tmp_path, truth).stream("v", at=["1h", "2h"])
    write(vstore.samples({"s": stream}, start="2010-01-01")[:1], "s", path)
    assert f"gridtype  = {kind}" in run([CDO, "-s", "griddes", path]).stdout
    table = run([CDO, "-s", "outputtab,lat,lon,value", path]).stdout.splitlines()
    expected = truth[1:3].to_dataframe().reset_index()[["lat", "lon", "v"]]
    assert_allclose(np.loadtxt(table), expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_tensors_from_forked_workers(tmp_path):
    truth = random_field("v", HOURS)
    stream = reader_of(tmp_path, truth).stream(at=["1h"], normalize={"v": (5, 2)})
    tiles = vstore.samples({"s": stream}, crop={"lat": 4, "lon": 5}).tiles(overlap=1)
    loader = torch.utils.data.DataLoader(
        vstore.torch.MapDataset(tiles), 3, num_workers=1, persistent_workers=True
    )
    with tiles.writer("s", tmp_path / "f.nc") as writer:
        for batch in loader:
            writer.add(batch, batch["s"].requires_grad_().bfloat16())
    assert_true(xr.load_dataset(tmp_path / "f.nc").v, truth, rtol=2e-2)
    assert_true(tiles.to_xarray("s", torch.from_numpy(tiles[3]["s"]), 3).v, truth)


def test_the_example_nowcaster_beats_persistence(tmp_path):
    cli("demo", tmp_path)
    script = ROOT / "scripts" / "train_nowcaster.py"
    output = run([sys.executable, script, tmp_path / "radklim.icechunk"]).stdout
    losses = [float(line.split()[-1]) for line in output.splitlines() if line.startswith("epoch")]
    assert losses[-1] < 0.7 * losses[0]
    scores = np.array(re.findall(r"model (\S+), persistence (\S+)", output), float)
    assert (scores[:, 0] < 0.7 * scores[:, 1]).tolist() == [True] * 3
    rain = xr.load_dataset(tmp_path / "nowcaster" / "forecast.nc").RR
    newest = xr.load_dataset(tmp_path / "archive/2010/01/rain_20100110.nc").RR[-1]
    assert rain.time[-1] == newest.time
    assert (rain[-1].isnull().values == newest.isnull().values).all()
