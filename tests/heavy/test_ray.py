"""A real local Ray, with usage statistics and the dashboard off."""

import os

import numpy as np
import pytest
from support.files import axes, cube, rain_file
from support.oracle import same, truth

# With this, Ray takes 127.0.0.1 as the node's address instead of looking for an outside one.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray

import vstore
from vstore.ray import read_windows


@pytest.fixture(scope="module", autouse=True)
def local_ray(tmp_path_factory):
    # Even with usage statistics off, Ray asks the clouds' metadata addresses which one it is on,
    # unless this file in the home folder tells it.
    home = tmp_path_factory.mktemp("home")
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HOME", str(home))
        ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=200 * 2**20)
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
    yield
    ray.shutdown()


def test_one_row_per_window(source, built):
    windows, expected = vstore.Reader(built).windows("12h", "3h"), truth(source)
    dataset = read_windows(windows, override_num_blocks=5)
    assert (dataset.count(), dataset.size_bytes()) == (21, 21 * 12 * 120 * 4)
    rows = sorted(dataset.take_all(), key=lambda row: row["start"])
    assert dataset.materialize().num_blocks() == 5
    for index, row in enumerate(rows):
        assert np.datetime64(row["start"], "ns") == expected.time[3 * index]
        assert np.timedelta64(row["end"] - row["start"]) == np.timedelta64(12, "h")
        same(row["RR"], expected[3 * index : 3 * index + 12])


def test_a_limit_reads_no_further(source, built):
    windows, expected = vstore.Reader(built).windows(2), truth(source)
    assert read_windows(windows).limit(5).count() == 5
    (source / "rain_002.nc").unlink()
    # Ray hands a limit to the source only through a map.
    rows = read_windows(windows, override_num_blocks=1).map(lambda row: row).limit(3).take_all()
    same([row["RR"] for row in rows], [expected[first : first + 2] for first in range(3)])


def test_windows_of_differing_length(source, store):
    rain_file(source, 0, steps=20), rain_file(source, 1)
    vstore.build(source, store)
    windows = vstore.Reader(store).windows("12h", "12h", gaps="keep")
    rows = sorted(
        read_windows(windows, override_num_blocks=1).take_all(), key=lambda row: row["start"]
    )
    same(np.concatenate([row["RR"] for row in rows]), truth(source))


def test_other_calendars(source, store):
    cube(
        source / "a.nc",
        [0, 1],
        extra=axes([0.0, 1], units="days since 2000-02-29", calendar="360_day"),
    )
    vstore.build(source, store)
    (row,) = read_windows(vstore.Reader(store).windows(2)).take_all()
    assert (row["start"], row["end"]) == ("2000-02-29T00:00:00", "2000-03-01T00:00:00")
