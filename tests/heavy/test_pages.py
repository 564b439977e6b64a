"""An update opens and writes only what it touches."""

from unittest.mock import patch

import icechunk
import numpy as np
import pytest
from support.arrivals import write_grib, write_netcdf
from support.files import CUBE, HOURS, Var, axes, cube, deflated, noise, rain_file, write
from support.oracle import assert_exact
from support.paging import assert_as_fresh, catalog_of, opened_records, small_pages
from support.runs import LEAD, START, assert_runs, places

import vstore
from vstore.builder.plan import paged, planner
from vstore.builder.write import origins, writer
from vstore.builder.write.chunks import ReadyPage
from vstore.schema import catalog, layout
from vstore.storage import commits
from vstore.storage.commits import Draft
from vstore.storage.location import Location


@pytest.fixture
def paged_store(source, store):
    with small_pages(2):
        for day in range(7):
            rain_file(source, day, steps=2)
        vstore.build(source, store, jobs=1)
        yield store


def names(*days):
    return {f"rain_{day:03}.nc" for day in days}


def changed_chunks(store, array):
    repo = icechunk.Repository.open(icechunk.local_filesystem_storage(str(store)))
    now, before, *_ = (snapshot.id for snapshot in repo.ancestry(branch="main"))
    changes = repo.diff(from_snapshot_id=before, to_snapshot_id=now)
    assert f"/{array}" not in {*changes.new_arrays, *changes.deleted_arrays}
    return {tuple(place) for place in changes.updated_chunks.get(f"/{array}", ())}


def test_an_update_opens_the_first_page_and_those_that_it_touches(source, paged_store):
    with opened_records() as opened:
        assert not vstore.build(source, paged_store).committed
    assert not opened
    rain_file(source, 7, steps=2)
    with opened_records() as opened:
        vstore.build(source, paged_store, jobs=1)
    assert opened == names(0, 1, 6)
    assert changed_chunks(paged_store, "RR") == {(14, 0, 0), (15, 0, 0)}
    rain_file(source, 4, steps=2, version=1)
    (source / "rain_007.nc").unlink()
    with opened_records() as opened:
        vstore.build(source, paged_store, jobs=1, prune=True)
    assert opened == names(0, 1, 4, 5, 6, 7)
    assert {row for row, *_ in changed_chunks(paged_store, "RR")} == {8, 9, 14, 15}
    assert_exact(paged_store, source)
    assert_as_fresh(paged_store, source)


def test_excluding_files_opens_only_their_pages(source, paged_store):
    (source / "bad.nc").touch()
    with opened_records() as opened:
        vstore.build(source, paged_store, jobs=1, exclude=["bad.nc", "rain_006.nc"])
    assert opened == names(0, 1, 6)
    assert_as_fresh(paged_store, source)


def test_a_store_of_many_pages_takes_fewer_checkpoints(source, tmp_path, monkeypatch):
    rain_file(source, 0, steps=12)
    monkeypatch.setattr(catalog, "CHUNKS_PER_PAGE", 1)
    monkeypatch.setattr(commits, "CHECKPOINT_CHUNKS", 1)
    counts = []
    for pages in (100, 3):
        monkeypatch.setattr(commits, "_PAGES_PER_CHECKPOINT", pages)
        spy = patch.object(Draft, "checkpoint", autospec=True, side_effect=Draft.checkpoint)
        with spy as checkpoint:
            vstore.build(source, tmp_path / str(pages), jobs=1)
        counts.append(checkpoint.call_count)
    assert counts[0] >= 12 > counts[1] > 0
    assert_exact(tmp_path / "3", source)


def test_a_huge_archive_refuses_a_file_without_opening_all_pages(source, paged_store, monkeypatch):
    monkeypatch.setattr(paged, "MOST_RECORDS_IN_A_REFUSAL", 3)
    rain_file(source, 7, steps=2, shape=(5, 5))
    with pytest.raises(vstore.BuildError, match="Grids differ") as caught:
        vstore.build(source, paged_store, jobs=1)
    assert {problem.file for problem in caught.value.problems} == names(7)


@pytest.mark.parametrize("misfits", ["copy", "segment"])
def test_an_odd_file_does_not_make_later_updates_open_all_pages(source, store, misfits):
    with small_pages(1):
        for day in range(6):
            rain_file(source, day, steps=2, compress=day != 2)
        vstore.build(source, store, jobs=1, misfits=misfits)
        rain_file(source, 6, steps=2)
        with opened_records() as opened:
            vstore.build(source, store, jobs=1)
    assert opened <= names(0, 2, 3)
    assert_exact(store, source)
    assert_as_fresh(store, source)


def test_the_commoner_compression_wins_although_the_basis_has_one_file_of_each(source, store):
    with small_pages(1):
        for day in range(3):
            rain_file(source, day, steps=2, chunks=(1, 12, 10) if day < 2 else (1, 6, 5))
        vstore.build(source, store, jobs=1)
        assert catalog_of(store).arrays["RR"].layout.chunks == (12, 10)
        for day in (3, 4, 5):
            rain_file(source, day, steps=2, chunks=(1, 6, 5))
        vstore.build(source, store, jobs=1)
    assert catalog_of(store).outline
    assert catalog_of(store).arrays["RR"].layout.chunks == (6, 5)
    assert_exact(store, source)


def test_a_number_for_each_step_does_not_make_updates_open_all_pages(source, store):
    def add(day, steps=4):
        extra = {"quality": Var(("time",), noise(day, steps))}
        cube(source / f"{day}.nc", 4 * day + np.arange(steps), extra=extra, unlimited=None)

    with small_pages():
        for day in range(3):
            add(day)
        vstore.build(source, store, jobs=1)
        add(3)
        with opened_records() as opened:
            vstore.build(source, store, jobs=1)
        assert opened == {"0.nc"}
        assert catalog_of(store).arrays["quality"].layout.time_chunk == 4
        add(4, steps=2)
        vstore.build(source, store, jobs=1)
    assert catalog_of(store).arrays["quality"].layout.time_chunk == 2
    assert_exact(store, source)


def test_a_page_from_a_worker_blanks_its_part_of_a_shared_chunk(source, store, monkeypatch):
    """It brings the chunks in which it has values, and none for those in which it had some."""
    pages_of, root = writer.pages_of, Location.parse(source)

    def as_sent(array, steps):
        for number, page in pages_of(array, steps):
            yield number, ReadyPage.of(page, root) if array.is_in_stretches else page

    monkeypatch.setattr(writer, "pages_of", as_sent)
    monkeypatch.setattr(layout, "_NATIVE_STEPS", 3)

    def add(hour, has_label=True):
        label = Var(("time",), np.array([f"hour {hour}"], object))
        cube(source / f"{hour}.nc", [hour], extra={"label": label if has_label else None})

    with small_pages(2):
        for hour in range(6):
            add(hour, hour != 5)
        vstore.build(source, store, jobs=1)
        add(2, has_label=False)
        vstore.build(source, store, jobs=1)
    assert_exact(store, source)


def respelled(source, day, is_odd):
    """The odd files mean the same, in other words and with a grid of less precision."""
    time, ends = ("valid_time", "nv") if is_odd else ("time", "ends")
    calendar = "proleptic_gregorian" if is_odd else "standard"
    grid = (np.arange(5) * 0.1 + 5).astype("f4" if is_odd else "f8")
    mapping = {
        "grid_mapping_name": "latitude_longitude",
        "towgs84": "0 0" if is_odd else "0.0, 0.0",
    }
    variables = {
        time: Var((time,), [24.0 * day], {"units": HOURS, "calendar": calendar, "bounds": "span"}),
        "span": Var((time, ends), [[24.0 * day - 1, 24.0 * day]]),
        "x": Var(("x",), grid),
        "crs": Var((), 0, mapping),
        "rain": Var((time, "x"), noise(day, (1, 5)), {"grid_mapping": "crs"}, deflated(1, 5)),
    }
    write(source / f"{day}.nc", variables, unlimited=time)


def test_the_spelling_of_most_files_wins_without_opening_all_pages(source, store):
    with small_pages():
        for day in range(5):
            respelled(source, day, day > 1)
        vstore.build(source, store, jobs=1)
        assert vstore.open_dataset(store).span.dims == ("valid_time", "nv")
        assert_as_fresh(store, source)
        respelled(source, 5, False)
        vstore.build(source, store, jobs=1)
        respelled(source, 6, False)
        with opened_records() as opened:
            vstore.build(source, store, jobs=1)
    assert opened == {"0.nc", "2.nc"}
    dataset = vstore.open_dataset(store)
    assert (dataset.span.dims, dataset.x.dtype) == (("time", "ends"), "f8")
    assert dataset.crs.attrs["towgs84"] == "0.0, 0.0"
    assert_as_fresh(store, source)


def test_an_update_leaves_the_origins_of_earlier_periods(source, store, monkeypatch):
    monkeypatch.setattr(origins, "STEPS_PER_ORIGIN_PAGE", 4)
    with small_pages(1):
        for day in range(5):
            rain_file(source, day, steps=2)
        vstore.build(source, store, jobs=1)
        before = catalog_of(store).origins["RR"]
        rain_file(source, 5, steps=2)
        vstore.build(source, store, jobs=1)
    now = catalog_of(store)
    assert now.groups[""].variables["RR"].held.unpack().tolist() == [[0, 12]]
    written = {slot for (slot,) in changed_chunks(store, catalog.INDEX)}
    assert now.origins["RR"][:2] == before[:2]
    assert written & {*now.origins["RR"]} == {now.origins["RR"][2]}
    assert_as_fresh(store, source)


def titled(source, name, day, **attrs):
    rain = Var(CUBE, noise(day, (1, 4, 5)), attrs, deflated(1, 4, 5))
    write(source / f"{name}.nc", axes([float(day)], (4, 5)) | {"rain": rain})


def test_an_attribute_returns_when_the_files_that_disputed_it_are_replaced(source, store):
    with small_pages(2):
        for day, attrs in enumerate([{"note": "a"}, {"note": "b"}, {"note": "c"}]):
            titled(source, day, day, **attrs)
        vstore.build(source, store, jobs=1)
        for day in (0, 1):
            titled(source, day, day)
        vstore.build(source, store, jobs=1)
    assert vstore.open_dataset(store).rain.attrs["note"] == "c"


def test_a_page_that_decides_more_once_old_files_are_pruned_is_planned_again(
    source, store, monkeypatch
):
    """The first file by path gives the long name, and here that rule does not show its premises."""
    monkeypatch.setattr(planner, "attribute_premises", lambda texts: None)
    with small_pages(2):
        for day, (name, title) in enumerate(zip("acb", ["old", "old", "new"], strict=True)):
            titled(source, name, day, long_name=title)
        vstore.build(source, store, jobs=1)
        (source / "a.nc").unlink()
        vstore.build(source, store, jobs=1, prune=True)
    assert vstore.open_dataset(store).rain.attrs["long_name"] == "new"
    assert_exact(store, source)


def test_the_long_name_changes_when_the_file_that_gave_it_is_renamed(source, store):
    with small_pages(2):
        for day, (name, title) in enumerate(zip("acb", ["old", "old", "new"], strict=True)):
            titled(source, name, day, long_name=title)
        vstore.build(source, store, jobs=1)
        (source / "a.nc").rename(source / "d.nc")
        vstore.build(source, store, jobs=1, prune=True)
    assert vstore.open_dataset(store).rain.attrs["long_name"] == "new"


def test_new_leads_and_members_leave_the_references_of_other_runs(source, store, monkeypatch):
    monkeypatch.setattr(catalog, "CHUNKS_PER_PAGE", 12)
    held = set()

    def add(run, leads, members):
        own = places([run], leads, members)
        style = {"scalars": False, "order": (0, 1, 2), "chunk": 1, "packed": False}
        write_netcdf(source / f"{run:02}.nc", [("t", *place) for place in sorted(own)], **style)
        held.update(own)

    def update():
        vstore.build(source, store, forecasts=True, jobs=1)
        assert_runs(store, {"t": held})

    with small_pages():
        for run in (0, 6, 12):
            add(run, [0, 6], [0, 1])
        update()
        before = [page.slot for page in catalog_of(store).arrays["t"].pages]
        add(18, [0, 6, 12], [0, 1])
        with opened_records() as opened:
            update()
        assert opened == {"00.nc"}
        assert {row for row, *_ in changed_chunks(store, "t")} == {3}
        assert [page.slot for page in catalog_of(store).arrays["t"].pages][:-1] == before
        add(18, [0, 6, 12], [0, 1, 2])
        update()
        assert {row for row, *_ in changed_chunks(store, "t")} == {3}
        # Leads rise, so those after a new one move to other chunks. Those before it stay.
        add(24, [0, 3], [0, 1])
        update()
        assert {lead for row, lead, *_ in changed_chunks(store, "t") if row < 4} == {1, 2, 3}
        assert catalog_of(store).outline
    assert_as_fresh(store, source)


def test_a_longer_first_run_makes_the_others_lack_a_lead_and_not_hold_zeros(source, store):
    """The first page has every lead, so only another shows that integers now need a fill value."""

    def add(run, leads):
        counts = Var(
            ("step", "y", "x"), noise(run, (len(leads), 4, 5), "i2"), {}, deflated(1, 4, 5)
        )
        stamps = {"time": Var((), run, {"units": HOURS, **START})}
        steps = {"step": Var(("step",), leads, {"units": "hours", **LEAD})}
        write(source / f"{run:02}.nc", stamps | steps | {"n": counts})

    with small_pages():
        for run in (6, 12, 18):
            add(run, [0, 6])
        vstore.build(source, store, forecasts=True, jobs=1)
        add(6, [0, 6, 12])
        vstore.build(source, store, jobs=1)
    assert vstore.open_dataset(store).n[1:, 2].isnull().all()
    assert {row for row, *_ in changed_chunks(store, "n")} == {0}
    assert_as_fresh(store, source)


def test_referenced_files_are_copied_once_most_have_another_fill_value(source, store, monkeypatch):
    monkeypatch.setattr(catalog, "CHUNKS_PER_PAGE", 1)
    for days, fill in (([0], 9.0), ([1, 2], -99.0)):
        for day in days:
            values = np.where(noise(day, (1, 4, 5)) > 0, np.float32(fill), np.float32(day))
            own = Var(CUBE, values, {"_FillValue": fill}, deflated(1, 4, 5))
            cube(source / f"{day}.nc", [day], extra={"v": own})
        vstore.build(source, store, jobs=1)
    assert catalog_of(store).arrays["v"].coding.fills == (-99.0,)
    assert_exact(store, source)


def test_a_run_that_arrives_in_parts_leaves_the_pages_of_a_store_with_misfits(source, store):
    def add(run, leads):
        own = [("t", run, lead, 0) for lead in leads]
        style = {"scalars": False, "order": (0, 1, 2), "chunk": 1, "packed": run == 6}
        write_netcdf(source / f"{run:02}-{leads[0]}.nc", own, **style)

    with small_pages():
        for run in (0, 6, 12, 18):
            add(run, [0, 3])
        vstore.build(source, store, forecasts=True, jobs=1)
        with opened_records() as opened:
            for lead in (0, 3):
                add(24, [lead])
                vstore.build(source, store, jobs=1)
    assert opened == {"00-0.nc", "06-0.nc", "24-0.nc"}
    assert_as_fresh(store, source)


def test_a_new_grib_member_leaves_the_pages_of_other_runs(source, store):
    pytest.importorskip("eccodes")
    with small_pages():
        for run in (0, 6, 12):
            write_grib(source / f"{run:02}.grib", [("t", run, 0, member) for member in (0, 1)])
        vstore.build(source, store, forecasts=True, jobs=1)
        write_grib(source / "18.grib", [("t", 18, 0, member) for member in (0, 1, 2)])
        with opened_records() as opened:
            vstore.build(source, store, jobs=1)
    assert opened == {"00.grib"}
    assert_as_fresh(store, source)
