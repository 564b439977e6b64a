"""What a scan fetches from a bucket."""

import netCDF4
import numpy as np
import pytest
from support.files import HOURS, Var, cube, deflated, noise

from vstore.builder.sources.formats import open_source
from vstore.builder.sources.source import read_whole
from vstore.builder.sources.view import View
from vstore.errors import OutageError


class Remote:
    """A file within a larger object, with the bytes of each round of requests."""

    def __init__(self, path, rounds_until_outage=None):
        self.content, self.limit = bytes(700) + path.read_bytes(), rounds_until_outage
        self.rounds, self.requests = [], 0
        whole = View.of_remote(len(self.content), self.fetch)
        self.view = whole.part(700, whole.size)

    def fetch(self, spans):
        if len(self.rounds) == self.limit:
            raise OutageError("the bucket is down")
        self.requests += len(spans)
        self.rounds.append(sum(length for _, length in spans))
        return [self.content[offset : offset + length] for offset, length in spans]


def step_by_step(path, format):
    """As a model writes: each step's time and bounds lie between the fields."""
    with netCDF4.Dataset(path, "w", format=format) as file:
        for dim, size in {"time": None, "ends": 2, "x": 8000}.items():
            file.createDimension(dim, size)
        file.createVariable("time", "f8", ("time",)).units = HOURS
        file.createVariable("bounds", "f8", ("time", "ends"))
        file.createVariable("v", "f4", ("time", "x"))
        for step in range(96):
            file["time"][step], file["bounds"][step] = step, [step, step + 1]
            file["v"][step] = noise(step, 8000)
            file.sync()
    return path


def scan(remote):
    with open_source(remote.view) as source:
        source.chunks([source.variables["v"]])
        return [read_whole(source, source.variables[name]) for name in ("time", "bounds")]


@pytest.mark.parametrize("format", ["NETCDF4", "NETCDF3_CLASSIC"])
def test_times_between_the_fields_cost_few_bytes_and_rounds(format, tmp_path):
    remote = Remote(step_by_step(tmp_path / "a.nc", format))
    time, bounds = scan(remote)
    np.testing.assert_array_equal(bounds, np.c_[np.arange(96), time + 1])
    assert sum(remote.rounds) < 0.05 * len(remote.content)
    assert len(remote.rounds) < 12
    assert remote.requests < 96 + 12
    for rounds in range(len(remote.rounds)):
        with pytest.raises(OutageError):
            scan(Remote(tmp_path / "a.nc", rounds))


@pytest.mark.parametrize("create", [deflated(200, 200), {}])
def test_large_grids_are_told_apart_and_deflated_ones_not_downloaded(create, tmp_path):
    lat, digests = noise("lat", (400, 400), "f8"), []
    for number in range(3):
        lat[3, 3] = number // 2
        extra = {"lat": Var(("y", "x"), lat, create=create)}
        remote = Remote(cube(tmp_path / "a.nc", [number], shape=(400, 400), extra=extra))
        with open_source(remote.view) as source:
            digests.append(source.chunks([source.variables["lat"]])["lat"].stored_digest())
        assert (sum(remote.rounds) < lat.nbytes / 10) == bool(create)
    assert digests[0] == digests[1] != digests[2]
