"""A real local Ray, with usage statistics and the dashboard off."""

import os

import numpy as np
import pytest
from support.chosen import assert_all_served, chosen_samples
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


def test_one_row_per_sample(source, built):
    def label(item):
        return item | {"peak": float(np.nanmax(item["target"])), "kind": "rain"}

    samples = vstore.Reader(built).samples(2, 1, crop={"y": 8, "x": 8}).map(label)[10:30]
    rows, expected = read_windows(samples, override_num_blocks=3).take_all(), truth(source)
    assert sorted(row["index"] for row in rows) == list(range(20))
    for row in rows:
        first, (y, x) = 10 + row["index"], row["corner"]
        frames = expected[first : first + 3, y : y + 8, x : x + 8]
        same(row["input"][:, 0], frames[:2])
        same(row["target_times"].astype("M8[us]"), frames.time[2:])
        assert (row["peak"], row["kind"]) == (float(frames[2].max()), "rain")


def test_what_makes_no_rows_is_refused(built):
    reader = vstore.Reader(built)
    with pytest.raises(vstore.UsageError, match="not Reader"):
        read_windows(reader)
    with pytest.raises(vstore.UsageError, match="map gave tuple"):
        read_windows(reader.samples(2, 1).map(lambda item: (item["input"],))).take_all()


def test_rows_of_chosen_and_concatenated_samples(tmp_path):
    samples = chosen_samples(tmp_path)
    rows = read_windows(samples, override_num_blocks=3).take_all()
    for row in rows:
        row["v"] = samples.denormalize("v", row["v"], part=row["part"])
    assert_all_served(rows)
