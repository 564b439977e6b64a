"""Summaries are the same however files and chunks cut the data, and outlive an update."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from support.marked import forecast, marked, stamps, store_of
from support.processes import cli, cli_json

import vstore
from vstore.builder import record_pages
from vstore.read.archive import Archive
from vstore.stats import compute, reading
from vstore.stats.stored import stored_summaries
from vstore.storage.commits import Draft
from vstore.storage.location import Location


def summaries_of(store, name="a"):
    return stored_summaries(Archive.open(store), name)


def steps_read(store, *names, **options):
    return compute.update_stats(Location.parse(store), names, 1, None, **options)


def assert_stats_of(store, values, *period):
    stats, values = vstore.Reader(store).stats(*period)["a"], np.asarray(values, "f8")
    assert_allclose([stats.mean, stats.std], [np.nanmean(values), np.nanstd(values)], rtol=1e-10)


@pytest.fixture
def short_blocks(monkeypatch):
    monkeypatch.setattr(compute, "_BLOCK_FIELDS", 4)
    monkeypatch.setattr(compute, "PAGE_BYTES", 100)


def test_blocks_do_not_follow_the_files(tmp_path, short_blocks):
    store = store_of(tmp_path, *(marked([hour]) for hour in range(2, 7)), jobs=1)
    assert steps_read(store) == 5
    for hours in ([7], [8, 9, 10], [0], [4.5]):
        assert steps_read(store_of(tmp_path, marked(hours), jobs=1)) == len(hours)
    assert [block.count for block in summaries_of(store).blocks] == [4, 2, 4, 1]
    hours = np.array([0, 2, 3, 4, 4.5, *range(5, 11)])
    for first, stop in [(0, 11), (3, 9), (4, 5)]:
        within = marked(hours[(first <= hours) & (hours < stop)])
        assert_stats_of(store, within.a, stamps(first), stamps(stop))


def test_an_interrupted_run_goes_on_from_its_last_block(tmp_path, short_blocks, monkeypatch):
    store = store_of(tmp_path, marked(range(3, 6)))
    cli("stats", store)
    store_of(tmp_path, marked([0]), marked(range(6, 14)))

    def stop(draft):
        checkpoint(draft)
        raise KeyboardInterrupt

    checkpoint = Draft.checkpoint
    with monkeypatch.context() as patch:
        patch.setattr(Draft, "needs_checkpoint", True)
        patch.setattr(Draft, "checkpoint", stop)
        with pytest.raises(KeyboardInterrupt):
            steps_read(store)
    assert steps_read(store) == 8
    assert_stats_of(store, marked([0, *range(3, 14)]).a)


@pytest.mark.parametrize("chunks", [(1, 45, 170), (5, 7, 33), (12, 45, 1)])
def test_each_chunk_is_read_once_and_gives_the_same_summaries(chunks, tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    values = np.where(rng.random((12, 45, 170)) < 0.02, rng.random((12, 45, 170)), -1).astype("f4")
    values[:, :20, 30:77], values[3, 40], values[7, 2, 2], values[9] = (
        np.nan,
        np.nan,
        np.inf,
        np.nan,
    )
    data = xr.Dataset({"a": (("time", "y", "x"), values)}, {"time": stamps(range(12))})
    data.a.encoding = {"chunksizes": chunks, "zlib": True}
    store, read, boxes = store_of(tmp_path, data), Archive.read, []

    def noted(archive, name, steps, spans):
        sides = [(steps[0], steps[-1] + 1), spans["y"], spans["x"]]
        boxes.append(
            tuple(slice(a // n, -(-b // n)) for (a, b), n in zip(sides, chunks, strict=True))
        )
        return read(archive, name, steps, spans)

    monkeypatch.setattr(Archive, "read", noted)
    monkeypatch.setattr(reading, "_BOX_CELLS", 3000)
    monkeypatch.setattr(reading, "_TASK_CELLS", 30_000)
    cli("stats", store)
    reads = np.zeros(-(-np.array(values.shape) // chunks))
    for box in boxes:
        reads[box] += 1
    assert (reads == 1).all()
    stored, is_missing = summaries_of(store), ~np.isfinite(values)
    found = stored.summaries(np.arange(12))
    assert len(found.by_mask["masks"]) == 4
    assert_array_equal(found.column("masks"), np.packbits(is_missing.reshape(12, -1), axis=1))

    def in_groups(cells, size):
        padded = np.pad(cells, [(0, 0), (0, 3), (0, 6)])
        return padded.reshape(12, 48 // size, size, 176 // size, size).sum(axis=(2, 4))

    positive = np.where(is_missing | (values < 0), 0, values)
    assert_array_equal(found.column("missing"), in_groups(is_missing, 16))
    assert_allclose(found.column("amounts"), in_groups(positive, 16), rtol=1e-5)
    flags = stored.tiling.patch_flags(found.column("wet")).reshape(12, 3, 11, 8, 8)
    assert_array_equal(flags.swapaxes(2, 3).reshape(12, 24, 88), in_groups(positive, 2) > 0)
    assert_stats_of(store, np.where(is_missing, np.nan, values))


def at_levels(run, levels):
    return run.assign_coords(level=("level", levels, {"units": "hPa"}))


@pytest.mark.parametrize(
    ("leads", "member", "levels"),
    [([0, 9, 18], 2, [850, 500]), ([6, 12], 1, [850, 500]), ([6, 12], 2, [1000, 700])],
)
@pytest.mark.parametrize("page", [1, 512])
def test_a_new_lead_member_or_level_leaves_other_runs_as_they_are(
    leads, member, levels, page, tmp_path, monkeypatch
):
    monkeypatch.setattr(record_pages, "RECORDS_PER_PAGE", page)
    runs = [at_levels(forecast(start, [6, 12], 2), [850, 500]) for start in (0, 12)]
    store = store_of(tmp_path, *runs, forecasts=True, stack=["level"])
    assert steps_read(store) == 2
    runs.append(at_levels(forecast(24, leads, member), levels))
    assert_stats_of(store_of(tmp_path, runs[-1]), [runs[0].a, runs[1].a], None, stamps(24))
    assert steps_read(store) == 1
    reader = vstore.Reader(store)
    by_level = reader.stats()["a"].levels
    for level, mean in zip(vstore.open_dataset(store).level.values, by_level.mean, strict=True):
        own = [run.a.sel(level=level).values.ravel() for run in runs if level in run.level]
        assert mean == pytest.approx(np.concatenate(own).mean(dtype="f8"))


def test_a_run_that_gains_a_member_is_read_again(tmp_path):
    runs = [forecast(0, [6], 1), forecast(12, [6], 1)]
    store = store_of(tmp_path, *runs, forecasts=True)
    cli("stats", store)
    runs.append(forecast(0, [6], 0))
    assert steps_read(store_of(tmp_path, runs[-1])) == 1
    assert_stats_of(store, [run.a for run in runs])


@pytest.mark.parametrize(("version", "name"), [("v1", "v"), ("v2", "t"), ("v2", "RW")])
def test_summaries_of_releases_serve_until_they_are_refreshed(version, name, tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "formats" / version, tmp_path / "copy")
    cli("relocate", store := tmp_path / "copy" / "store", tmp_path / "copy" / "source")

    def served():
        reader = vstore.Reader(store)
        stream, stats = reader.stream(name), reader.stats()[name]
        crop = dict.fromkeys(vstore.open_dataset(store)[name].dims[-2:], 2)
        samples = vstore.samples({"x": stream}, crop=crop, min_valid=1, crops_per_window=30)
        assert all(np.isfinite(item["x"]).all() for item in samples.replace(weight_by=name)[::9])
        return [stats.mean, stats.std, *np.ravel([item["corner"] for item in samples[::5]])]

    before = served()
    assert steps_read(store, name) == 0
    assert cli_json("stats", store, "--variables", name, "--refresh")["computed_steps"] > 0
    assert not len(summaries_of(store, name).released.keys)
    assert_allclose(served(), before)
    assert steps_read(store, name, refresh=True) == 0


@pytest.mark.parametrize("is_forecast", [False, True])
def test_pages_keep_summaries_until_their_source_changes(is_forecast, tmp_path, monkeypatch):
    monkeypatch.setattr(record_pages, "RECORDS_PER_PAGE", 2)
    files = [forecast(hour, [6], 0) if is_forecast else marked([hour]) for hour in range(9)]
    store = store_of(tmp_path, *files[1:4], *files[5:8], forecasts=is_forecast, jobs=1)
    assert steps_read(store) == 6
    for hour in (8, 0, 4):
        assert steps_read(store_of(tmp_path, files[hour], jobs=1)) == 1
    files[2].a.values[...] += 50
    files[2].to_netcdf(tmp_path / "source" / "001.nc")
    (tmp_path / "source" / "002.nc").unlink()
    del files[3]
    store_of(tmp_path, jobs=1, prune=True)
    with pytest.raises(vstore.VstoreError, match="new or changed steps"):
        vstore.Reader(store).stats()
    assert steps_read(store) == 1
    assert_stats_of(store, [file.a for file in files])
